"""Scores a classifier image by image, for the report."""

from collections.abc import Sequence

import numpy as np
from mmengine.dataset import BaseDataset
from PIL import Image

from ..data.evaluation import EvalResult, ImageErrors, nan_mean
from ..data.predictions import Prediction
from .dataset import draw_classes


def _average_precision(scores: np.ndarray, is_true: np.ndarray) -> float:
    """Return the mean of the precision at each positive's score. Tied scores count together."""
    positives = np.sort(scores[is_true])
    if not len(positives):
        return np.nan
    true_positives = len(positives) - np.searchsorted(positives, positives)
    all_predicted = len(scores) - np.searchsorted(np.sort(scores), positives)
    return float(np.mean(true_positives / all_predicted))


class ClassificationEvaluator:
    def __init__(self, datasets: Sequence[BaseDataset], classes: Sequence[str]) -> None:
        self.classes = classes
        infos = [dataset.get_data_info(i) for dataset in datasets for i in range(len(dataset))]
        self.paths = [info["img_path"] for info in infos]
        self._labels = np.array([info["gt_label"] for info in infos])
        self._scores = np.zeros((len(infos), len(classes)), np.float32)
        self._predicted: list[int] = []

    def add(self, prediction: Prediction) -> None:
        for record in prediction.objects:
            self._scores[len(self._predicted), record["category_id"]] = record["score"]
        self._predicted.append(prediction.objects[0]["category_id"])

    def draw_truth(self, index: int, image: np.ndarray) -> Image.Image:
        return draw_classes(image, self.classes, {int(self._labels[index]): None})

    def evaluate(self) -> EvalResult:
        num_classes = len(self.classes)
        confusion = np.zeros((num_classes, num_classes), int)
        np.add.at(confusion, (self._labels, np.array(self._predicted)), 1)
        ap = np.array(
            [_average_precision(self._scores[:, i], self._labels == i) for i in range(num_classes)]
        )
        mistakes = []
        for label, top, scores in zip(self._labels, self._predicted, self._scores, strict=True):
            text = f"{self.classes[label]}, taken for {self.classes[top]} ({scores[top]:.0%})"
            score = round(float(scores[top]), 6)
            figures = dict(label=self.classes[label], predicted=self.classes[top], score=score)
            mistakes.append(ImageErrors(score if top != label else 0.0, text, figures))
        return EvalResult(
            unit="images",
            method="Each image counts as the class that scores highest. AP ranks all the "
            "images by one class's score.",
            overall={"accuracy": confusion.trace() / confusion.sum(), "mAP": nan_mean(ap)},
            scores={"AP": ap},
            confusion=confusion,
            image_errors=mistakes,
        )
