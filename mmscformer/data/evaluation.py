"""How a model did on its validation data, class by class and image by image."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from .predictions import Prediction


class ImageErrors(NamedTuple):
    badness: float  # 0 for an image without one.
    words: str


@dataclass(frozen=True)
class EvalResult:
    """What a task's Judge found. A figure is NaN where it is undefined.

    Attributes:
        unit: What is counted: objects, pixels or images.
        method: How they were compared, in words.
        overall: The headline scores.
        scores: Each class's AP or IoU, by the figure's name; the first is the main one.
        confusion: Rows are the true classes, and columns the predicted ones. A detector has a last
            row for the background, and a last column for the objects that it missed.
        mistakes: One for each image.
        threshold: A detector's score threshold with the best F1, at which ``confusion`` holds.
        curves: A detector's thresholds, and its precision, recall and F1 at each.
    """

    unit: str
    method: str
    overall: dict[str, float]
    scores: dict[str, np.ndarray]
    confusion: np.ndarray
    mistakes: list[ImageErrors]
    threshold: float | None = None
    curves: dict[str, np.ndarray] | None = None

    @property
    def counts(self) -> np.ndarray:
        return self._of_classes(self.confusion.sum(axis=1))

    @property
    def precision(self) -> np.ndarray:
        return self._of_classes(share(self.confusion.diagonal(), self.confusion.sum(axis=0)))

    @property
    def recall(self) -> np.ndarray:
        return self._of_classes(share(self.confusion.diagonal(), self.confusion.sum(axis=1)))

    @property
    def weakest_first(self) -> list[int]:
        """The labels by their main score, then by recall, then by precision."""
        return np.lexsort([self.precision, self.recall, next(iter(self.scores.values()))]).tolist()

    def _of_classes(self, values: np.ndarray) -> np.ndarray:
        return values if self.threshold is None else values[:-1]


class Evaluator(Protocol):
    """Compares predictions with the ground truth of the images at ``paths``, in that order."""

    paths: list[str]

    def add(self, prediction: Prediction) -> None: ...

    def evaluate(self) -> EvalResult: ...

    def draw_truth(self, index: int, image: np.ndarray) -> Image.Image: ...


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.where(whole > 0, part / np.maximum(whole, 1), np.nan)


def nan_mean(values: np.ndarray) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else np.nan
