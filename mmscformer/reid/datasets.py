"""SYSU-MM01 and LLCM as they are published, and their test protocols."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS
from torch import Tensor

from ..data.bit_depth import WHITE_16_BIT
from ..data.transforms import replace_image_loader
from ..data.tree import find_images
from ..errors import DataError
from ..text import format_list

TRIALS = 10


class Shot(NamedTuple):
    """One image of a person. ``camera`` is 0 where a list does not give it."""

    path: str
    identity: int
    camera: int
    infrared: bool


class Layout:
    """Reads a dataset's folder. Every error message shows the expected layout."""

    title: str
    tree: str
    marker: str  # A subfolder that identifies the dataset's root.

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()

    def training(self) -> list[Shot]:
        raise NotImplementedError

    def testing(self) -> list[Shot]:
        raise NotImplementedError

    def _error(self, problem: str) -> DataError:
        nested = sorted(self.root.glob(f"*/{self.marker}"))
        hint = (
            f"Try --data-root {nested[0].parent}" if nested else "Give its folder as --data-root."
        )
        return DataError(
            f"{problem}\n{self.title}, which its authors give out on request, is laid out as:\n"
            f"  {self.root}/\n{self.tree}\n{hint}"
        )

    def _read_text(self, name: str) -> str:
        path = self.root / name
        if not path.is_file():
            raise self._error(f"There is no file {path}.")
        data = path.read_bytes()
        is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig", "surrogateescape")

    def _read_identities(self, name: str) -> set[int]:
        words = re.findall(r"[^\s,]+", self._read_text(name))
        bad = [repr(word[:20]) for word in words if not word.isdecimal()]
        if bad or not words:
            raise self._error(
                f"{self.root / name} must hold comma-separated numbers, not {format_list(bad)}."
            )
        return set(map(int, words))

    def _scan_folders(self, cameras: Mapping[str, bool], identities: Iterable[int]) -> list[Shot]:
        """List these people's images. ``cameras`` maps each folder to whether it is infrared."""
        missing = [name for name in cameras if not (self.root / name).is_dir()]
        if missing:
            raise self._error(f"{self.root} lacks {format_list(missing, 6)}.")
        shots = [
            Shot(str(path), identity, int(name[-1]), infrared)
            for identity in sorted(identities)
            for name, infrared in cameras.items()
            for path in find_images(self.root / name / f"{identity:04d}")
        ]
        absent = sorted(set(identities) - {shot.identity for shot in shots})
        if absent:
            names = format_list(f"{identity:04d}" for identity in absent)
            raise self._error(f"No camera has a folder with images of the listed people {names}.")
        return shots


class SysuLayout(Layout):
    title = "SYSU-MM01"
    marker = "exp"
    tree = "    cam1 ... cam6/<4-digit id>/*.jpg\n    exp/train_id.txt, val_id.txt, test_id.txt"
    _CAMERAS = {f"cam{number}": number in (3, 6) for number in range(1, 7)}

    def training(self) -> list[Shot]:
        identities = self._read_identities("exp/train_id.txt") | self._read_identities(
            "exp/val_id.txt"
        )
        shared = sorted(identities & self._read_identities("exp/test_id.txt"))
        if shared:
            names = format_list(map(str, shared))
            raise self._error(f"exp/ lists {names} for both training and testing.")
        return self._scan_folders(self._CAMERAS, identities)

    def testing(self) -> list[Shot]:
        return self._scan_folders(self._CAMERAS, self._read_identities("exp/test_id.txt"))


class LlcmLayout(Layout):
    title = "LLCM"
    marker = "idx"
    tree = (
        "    idx/train_vis.txt, train_nir.txt (a path, a space and a label on each line)\n"
        "    idx/test_id.txt\n"
        "    test_vis/cam1 ... cam9/<4-digit id>/*.jpg\n"
        "    test_nir/cam1, cam2, cam4 ... cam9/<4-digit id>/*.jpg"
    )
    _CAMERAS = {f"test_vis/cam{number}": False for number in range(1, 10)} | {
        f"test_nir/cam{number}": True for number in range(1, 10) if number != 3
    }

    def training(self) -> list[Shot]:
        return [
            *self._read_list("idx/train_vis.txt", False),
            *self._read_list("idx/train_nir.txt", True),
        ]

    def _read_list(self, name: str, infrared: bool) -> Iterator[Shot]:
        for number, line in enumerate(self._read_text(name).splitlines(), 1):
            if not line.strip():
                continue
            location = f"{self.root / name}, line {number}"
            match = re.fullmatch(r"\s*(.*\S)\s+(\d+)\s*", line)
            if not match:
                raise self._error(f"{location}: expected a path and a label, not {line[:80]!r}.")
            path = self.root / match[1].replace("\\", "/")
            if not path.is_file():
                raise self._error(f"{location}: there is no file {path}.")
            yield Shot(str(path), int(match[2]), 0, infrared)

    def testing(self) -> list[Shot]:
        return self._scan_folders(self._CAMERAS, self._read_identities("idx/test_id.txt"))


@dataclass(frozen=True)
class Protocol:
    """A test protocol. Every image of one modality is a query, and the gallery is from the other.

    Attributes:
        infrared_queries: Whether the queries are the infrared images, or the visible ones.
        cameras: The cameras that the gallery is drawn from.
        drops: Returns a (Q, G) mask of the pairs to leave out of the ranking. It takes the query
            cameras (Q, 1), the gallery cameras (G,) and a (Q, G) mask of matching identities.
    """

    infrared_queries: bool
    cameras: Sequence[int]
    drops: Callable[[Tensor, Tensor, Tensor], Tensor]

    def queries(self, shots: Sequence[Shot]) -> list[int]:
        return [i for i, shot in enumerate(shots) if shot.infrared == self.infrared_queries]

    def galleries(self, shots: Sequence[Shot]) -> list[list[int]]:
        """Draw one image per person and camera for each trial, as the official scripts do."""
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


class _RetrievalDataset(BaseDataset):
    """With ``test_mode``, it holds every test image, and the metric draws the galleries."""

    layout: type[Layout]

    def __init__(self, data_root: str, pipeline: Sequence[Any] = (), **kwargs: Any) -> None:
        steps = replace_image_loader(pipeline, False, WHITE_16_BIT)
        super().__init__(data_root=data_root, pipeline=steps, **kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        layout = self.layout(self.data_root)
        if self.test_mode:
            return [{"img_path": shot.path, "shot": tuple(shot)} for shot in layout.testing()]
        shots = layout.training()
        visible = {shot.identity for shot in shots if not shot.infrared}
        infrared = {shot.identity for shot in shots if shot.infrared}
        if visible != infrared:
            names = format_list(map(str, sorted(visible ^ infrared)))
            raise DataError(
                f"In {layout.root}, the training people {names} lack either visible or infrared "
                "images. Restore those, or take the people off the lists."
            )
        labels = {identity: label for label, identity in enumerate(sorted(visible))}
        self._metainfo["classes"] = [f"{identity:04d}" for identity in labels]
        return [
            {"img_path": s.path, "shot": tuple(s), "gt_label": labels[s.identity]} for s in shots
        ]


@DATASETS.register_module()
class SYSUMM01(_RetrievalDataset):
    layout = SysuLayout


@DATASETS.register_module()
class LLCM(_RetrievalDataset):
    layout = LlcmLayout
