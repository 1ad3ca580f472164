"""Where a classifier goes wrong."""

from collections.abc import Sequence

import numpy as np
from mmengine.dataset import BaseDataset
from PIL import Image

from ..data.evaluation import EvalResult, ImageErrors, nan_mean
from ..data.predictions import Prediction
from .dataset import draw_classes


def _average_precision(scores: np.ndarray, is_true: np.ndarray) -> float:
    """The mean, over the class's images, of the precision among all that score as high."""
    if not len(own := np.sort(scores[is_true])):
        return np.nan
    reaching = (len(each) - np.searchsorted(each, own) for each in (own, np.sort(scores)))
    return float(np.mean(next(reaching) / next(reaching)))


class ClassificationEvaluator:
    def __init__(self, datasets: Sequence[BaseDataset], classes: Sequence[str]) -> None:
        self.classes = classes
        infos = [each.get_data_info(index) for each in datasets for index in range(len(each))]
        self.paths = [info["img_path"] for info in infos]
        self._truth = np.array([info["gt_label"] for info in infos])
        self._scores = np.zeros((len(infos), len(classes)), np.float32)
        self._predicted: list[int] = []

    def add(self, prediction: Prediction) -> None:
        for each in prediction.objects:
            self._scores[len(self._predicted), each["category_id"]] = each["score"]
        self._predicted.append(prediction.objects[0]["category_id"])

    def draw_truth(self, index: int, image: np.ndarray) -> Image.Image:
        return draw_classes(image, self.classes, {int(self._truth[index]): None})

    def evaluate(self) -> EvalResult:
        count = len(self.classes)
        confusion = np.zeros((count, count), int)
        np.add.at(confusion, (self._truth, np.array(self._predicted)), 1)
        ap = np.array(
            [_average_precision(self._scores[:, i], self._truth == i) for i in range(count)]
        )
        mistakes = [
            ImageErrors(
                float(scores[said]) * (said != true),
                f"{self.classes[true]}, taken for {self.classes[said]} ({scores[said]:.0%})",
            )
            for true, said, scores in zip(self._truth, self._predicted, self._scores, strict=True)
        ]
        return EvalResult(
            unit="images",
            method="Each image counts as the class that scores highest. AP ranks all the "
            "images by one class's score.",
            overall={
                "accuracy": confusion.trace() / confusion.sum(),
                "mAP": nan_mean(ap),
            },
            scores={"AP": ap},
            confusion=confusion,
            mistakes=mistakes,
        )
