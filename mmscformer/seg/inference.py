"""Runs a segmentor on pictures, with never more than one full-size score map in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmseg.models import BaseSegmentor
from mmseg.structures import SegDataSample
from PIL import Image
from torch import Tensor

from ..results.regions import draw_labels, prediction_of_labels
from ..tasks.interface import Prediction, for_one_picture


def _best_classes(model: BaseSegmentor, logits: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """mmseg enlarges all the classes' scores at once: 14 GB for 150 at 24 megapixels."""

    def enlarged(scores: Tensor) -> Tensor:
        return F.interpolate(
            scores[None, None], size, mode="bilinear", align_corners=model.align_corners
        )[0, 0]

    if len(logits) == 1:  # One probability, for the second of two classes.
        return (enlarged(logits[0]) > model.decode_head.threshold).byte().cpu().numpy()
    best = enlarged(logits[0])
    labels = torch.zeros_like(best, dtype=torch.uint8)
    for label in range(1, len(logits)):
        scores = enlarged(logits[label])
        labels.masked_fill_(scores > best, label)
        torch.maximum(best, scores, out=best)
    return labels.cpu().numpy()


def predict_batch(
    model: BaseSegmentor,
    batch: dict[str, Any],
    pictures: Sequence[np.ndarray],
    classes: Sequence[str],
    **_: object,
) -> list[Prediction]:
    for sample in batch["data_samples"]:
        sample.set_metainfo({"ori_shape": tuple(batch["inputs"][0].shape[1:])})
    predictions = []
    for sample, picture in zip(model.test_step(batch), pictures, strict=True):
        labels = _best_classes(model, sample.seg_logits.data, picture.shape[:2])
        predictions.append(prediction_of_labels(picture, classes, labels))
    return predictions


predict_picture = for_one_picture(predict_batch)


def record_prediction(sample: SegDataSample, prediction: Prediction) -> None:
    sample.pred_sem_seg = PixelData(data=torch.as_tensor(prediction.labels)[None].long())


def draw_sample(
    sample: SegDataSample, picture: np.ndarray, classes: Sequence[str]
) -> dict[str, Image.Image]:
    """A tested sample's labels, if it has any, and its prediction."""
    parts = {"labels": sample.get("gt_sem_seg"), "prediction": sample.pred_sem_seg}
    return {
        title: draw_labels(picture, classes, pixels.data[0].cpu().numpy())
        for title, pixels in parts.items()
        if pixels is not None
    }
