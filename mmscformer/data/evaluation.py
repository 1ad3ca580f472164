"""The interface of the report's evaluators, and their per-class and per-image results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from .predictions import Prediction


class ImageErrors(NamedTuple):
    severity: float  # Ranks the images in the report. It is 0 for an image without errors.
    description: str  # Describes the errors.
    figures: Mapping[str, object]  # The same, for report.json.
    missed: Sequence[Sequence[float]] = ()  # The [x, y, width, height] of objects not found.
    false: Sequence[Sequence[float]] = ()  # Those of detections that match no object.


@dataclass(frozen=True)
class EvalResult:
    """The result of a task's ``Evaluator``. Undefined metrics are NaN.

    Attributes:
        unit: What is counted: objects, pixels or images.
        method: Describes how predictions were compared with the ground truth.
        overall: The headline scores.
        scores: Per-class metrics such as AP or IoU, by name. The first is the main one.
        confusion: Rows are the true classes, and columns the predicted ones. A detector has a last
            row for the background, and a last column for the objects that it missed.
        image_errors: The errors in each image.
        threshold: A detector's score threshold with the best F1. ``confusion`` is counted at it.
        curves: A detector's thresholds, and its precision, recall and F1 at each.
    """

    unit: str
    method: str
    overall: dict[str, float]
    scores: dict[str, np.ndarray]
    confusion: np.ndarray
    image_errors: list[ImageErrors]
    threshold: float | None = None
    curves: dict[str, np.ndarray] | None = None

    @property
    def counts(self) -> np.ndarray:
        return self._without_background(self.confusion.sum(axis=1))

    @property
    def precision(self) -> np.ndarray:
        return self._without_background(
            safe_divide(self.confusion.diagonal(), self.confusion.sum(axis=0))
        )

    @property
    def recall(self) -> np.ndarray:
        return self._without_background(
            safe_divide(self.confusion.diagonal(), self.confusion.sum(axis=1))
        )

    @property
    def weakest_first(self) -> list[int]:
        """The labels in ascending order of their main score, then recall, then precision."""
        return np.lexsort([self.precision, self.recall, next(iter(self.scores.values()))]).tolist()

    @property
    def worst_first(self) -> list[tuple[int, ImageErrors]]:
        """Each image's index and errors."""
        return sorted(enumerate(self.image_errors), key=lambda item: -item[1].severity)

    def _without_background(self, values: np.ndarray) -> np.ndarray:
        return values if self.threshold is None else values[:-1]


class Evaluator(Protocol):
    """Compares predictions with the ground truth of the images at ``paths``, in that order."""

    paths: list[str]

    def add(self, prediction: Prediction) -> None: ...

    def evaluate(self) -> EvalResult: ...

    def draw_truth(self, index: int, image: np.ndarray) -> Image.Image: ...


def safe_divide(part: np.ndarray | np.integer, whole: np.ndarray | np.integer) -> np.ndarray:
    """Return ``part / whole``, with NaN where ``whole`` is 0."""
    return np.where(whole > 0, part / np.maximum(whole, 1), np.nan)


def nan_mean(values: np.ndarray) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else np.nan
