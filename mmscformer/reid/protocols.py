"""Who is searched for, and among which pictures."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from .layouts import Shot

TRIALS = 10


@dataclass(frozen=True)
class Protocol:
    """Every test picture of one modality is a query. The gallery is of the other.

    Attributes:
        infrared_queries: Or else visible ones.
        cameras: The gallery's.
        drops: From the queries' cameras (a column), the gallery's (a row) and where the people
            are the same, to the pairs that are left out of the ranking.
    """

    infrared_queries: bool
    cameras: Sequence[int]
    drops: Callable[[Tensor, Tensor, Tensor], Tensor]

    def queries(self, shots: Sequence[Shot]) -> list[int]:
        return [i for i, shot in enumerate(shots) if shot.infrared == self.infrared_queries]

    def galleries(self, shots: Sequence[Shot]) -> list[list[int]]:
        """For each trial, one picture of each person and camera, as the sets' own scripts draw."""
        folders: dict[tuple[int, int], list[int]] = {}
        for index, shot in sorted(enumerate(shots), key=lambda pair: pair[1].path):
            if shot.infrared != self.infrared_queries and shot.camera in self.cameras:
                folders.setdefault((shot.identity, shot.camera), []).append(index)
        generators = map(random.Random, range(TRIALS))
        return [[rng.choice(folders[key]) for key in sorted(folders)] for rng in generators]


def _same_room(query: Tensor, gallery: Tensor, is_same: Tensor) -> Tensor:
    return (query == 3) & (gallery == 2)


def _same_person_and_camera(query: Tensor, gallery: Tensor, is_same: Tensor) -> Tensor:
    return is_same & (query == gallery)


PROTOCOLS = {
    "sysu_all": Protocol(True, (1, 2, 4, 5), _same_room),
    "sysu_indoor": Protocol(True, (1, 2), _same_room),
    "llcm_vis_to_ir": Protocol(False, range(1, 10), _same_person_and_camera),
    "llcm_ir_to_vis": Protocol(True, range(1, 10), _same_person_and_camera),
}
