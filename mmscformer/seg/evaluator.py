"""Scores a segmentor pixel by pixel, for the report."""

from collections.abc import Sequence

import numpy as np
from mmengine.dataset import BaseDataset
from PIL import Image

from ..data.evaluation import EvalResult, ImageErrors, nan_mean, safe_divide
from ..data.predictions import Prediction, draw_labels
from ..errors import ConfigError, DataError


class SegmentationEvaluator:
    def __init__(self, datasets: Sequence[BaseDataset], classes: Sequence[str]) -> None:
        self.classes = classes
        self._samples = [(dataset, i) for dataset in datasets for i in range(len(dataset))]
        self.paths = [dataset.get_data_info(i)["img_path"] for dataset, i in self._samples]
        self._confusion = np.zeros((len(classes), len(classes)), np.int64)
        self._mistakes: list[ImageErrors] = []

    def _ground_truth(self, number: int) -> np.ndarray:
        dataset, index = self._samples[number]
        for step in dataset.pipeline.transforms:
            if type(step).__name__ in ("LoadLabelMap", "LoadAnnotations"):
                return step(dataset.get_data_info(index))["gt_seg_map"]
        raise ConfigError("The validation pipeline has no LoadAnnotations, so there are no labels.")

    def add(self, prediction: Prediction) -> None:
        number = len(self._mistakes)
        num_classes = len(self.classes)
        truth = self._ground_truth(number)
        predicted = np.asarray(prediction.labels)
        if truth.shape != predicted.shape:
            raise DataError(f"{self.paths[number]} and its mask differ in size.")
        is_labelled = truth < num_classes
        cells = truth[is_labelled].astype(np.int32) * num_classes + predicted[is_labelled]
        confusion = np.bincount(cells, minlength=num_classes**2).reshape(num_classes, num_classes)
        self._confusion += confusion
        wrong = 1 - confusion.trace() / confusion.sum() if confusion.any() else 0.0
        figures = dict(pixels=int(confusion.sum()), wrong=int(confusion.sum() - confusion.trace()))
        description = f"{wrong:.1%} of the pixels are wrong"
        self._mistakes.append(ImageErrors(float(wrong), description, figures))

    def draw_truth(self, index: int, image: np.ndarray) -> Image.Image:
        return draw_labels(image, self.classes, self._ground_truth(index))

    def evaluate(self) -> EvalResult:
        confusion = self._confusion
        correct = self._confusion.diagonal()
        iou = safe_divide(correct, confusion.sum(axis=0) + confusion.sum(axis=1) - correct)
        accuracy = float(safe_divide(correct.sum(), confusion.sum()))
        return EvalResult(
            unit="pixels",
            method="Pixels are counted over all images, except for pixels labelled 'ignore'.",
            overall={"mIoU": nan_mean(iou), "pixel accuracy": accuracy},
            scores={"IoU": iou},
            confusion=confusion,
            image_errors=self._mistakes,
        )
