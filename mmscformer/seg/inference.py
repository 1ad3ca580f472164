"""Runs a segmentor on one picture, with never more than one full-size score map in memory."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmseg.models import BaseSegmentor
from mmseg.structures import SegDataSample
from PIL import Image
from torch import Tensor

from ..data import rle
from ..tasks.interface import Found, Prediction
from .regions import draw_labels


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


def predict_picture(
    model: BaseSegmentor,
    batch: dict[str, Any],
    picture: np.ndarray,
    classes: Sequence[str],
    **_: object,
) -> Prediction:
    batch["data_samples"][0].set_metainfo({"ori_shape": tuple(batch["inputs"][0].shape[1:])})
    logits = model.test_step(batch)[0].seg_logits.data
    labels = _best_classes(model, logits, picture.shape[:2])
    records: list[Found] = []
    for label in np.unique(labels).tolist():
        mask = labels == label
        records.append(
            {
                "category_id": label,
                "category_name": classes[label],
                "bbox": list(cv2.boundingRect(mask.view(np.uint8))),
                "area": int(np.count_nonzero(mask)),
                "segmentation": rle.encode(mask),
            }
        )
    height, width = labels.shape
    return Prediction(width, height, records, labels, lambda: draw_labels(picture, classes, labels))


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
