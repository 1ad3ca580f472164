"""Where a segmentor goes wrong, pixel by pixel."""

from collections.abc import Sequence

import numpy as np
from mmengine.dataset import BaseDataset
from PIL import Image

from ..data.evaluation import EvalResult, ImageErrors, nan_mean, share
from ..data.predictions import Prediction, draw_labels
from ..errors import ConfigError, DataError


class SegmentationEvaluator:
    def __init__(self, datasets: Sequence[BaseDataset], classes: Sequence[str]) -> None:
        self.classes = classes
        self._samples = [(each, index) for each in datasets for index in range(len(each))]
        self.paths = [each.get_data_info(index)["img_path"] for each, index in self._samples]
        self._confusion = np.zeros((len(classes), len(classes)), np.int64)
        self._mistakes: list[ImageErrors] = []

    def _truth(self, number: int) -> np.ndarray:
        dataset, index = self._samples[number]
        for step in dataset.pipeline.transforms:
            if type(step).__name__ in ("LoadLabelMap", "LoadAnnotations"):
                return step(dataset.get_data_info(index))["gt_seg_map"]
        raise ConfigError("The validation pipeline has no LoadAnnotations, so there are no labels.")

    def add(self, prediction: Prediction) -> None:
        number, count = len(self._mistakes), len(self.classes)
        truth, predicted = self._truth(number), np.asarray(prediction.labels)
        if truth.shape != predicted.shape:
            raise DataError(f"{self.paths[number]} has another size than its mask.")
        is_labelled = truth < count
        cells = truth[is_labelled].astype(np.int32) * count + predicted[is_labelled]
        confusion = np.bincount(cells, minlength=count**2).reshape(count, count)
        self._confusion += confusion
        wrong = 1 - confusion.trace() / confusion.sum() if confusion.any() else 0.0
        self._mistakes.append(ImageErrors(float(wrong), f"{wrong:.1%} of the pixels are wrong"))

    def draw_truth(self, index: int, image: np.ndarray) -> Image.Image:
        return draw_labels(image, self.classes, self._truth(index))

    def evaluate(self) -> EvalResult:
        confusion, right = self._confusion, self._confusion.diagonal()
        iou = share(right, confusion.sum(axis=0) + confusion.sum(axis=1) - right)
        accuracy = float(share(right.sum(), confusion.sum()))
        return EvalResult(
            unit="pixels",
            method="Pixels are counted over all the images, without those labelled 'ignore'.",
            overall={"mIoU": nan_mean(iou), "pixel accuracy": accuracy},
            scores={"IoU": iou},
            confusion=confusion,
            mistakes=self._mistakes,
        )
