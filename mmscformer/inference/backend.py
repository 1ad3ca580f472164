"""What a Predictor asks of whatever runs its model."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..results.prediction import Prediction

WHITE_OPTION = "+test_dataloader.dataset.white"


class Backend(Protocol):
    model: Any
    task: str  # detector, segmentor or classifier.
    classes: list[str]
    white: int
    is_on_gpu: bool
    streams: int  # How many threads may be at the model at once.
    score_threshold: float  # As it was asked for, with 'best' looked up.

    def predict(
        self, pictures: Sequence[np.ndarray], score_threshold: float, top_k: int
    ) -> list[Prediction]:
        """On BGR pictures. Each comes out as it would alone."""


def by_shape(shapes: Sequence[tuple[int, ...]]) -> list[list[int]]:
    """The places that can share a batch. Padding would change what our backbones see."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for place, shape in enumerate(shapes):
        groups.setdefault(shape, []).append(place)
    return list(groups.values())
