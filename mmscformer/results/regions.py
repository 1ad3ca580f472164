"""A segmentor's map of class labels, as records and as a drawing."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from ..data import rle
from ..data.drawing import draw_overlay
from .prediction import Found, Prediction


def draw_labels(picture: np.ndarray, classes: Sequence[str], labels: np.ndarray) -> Image.Image:
    """Tint each class. Ignored pixels, and a first class called 'background', stay as they are."""
    regions = labels.astype(np.uint8) + np.uint8(1)  # 255, 'ignore', wraps round to no region.
    if str(classes[0]).strip("_").lower() == "background":
        regions[regions == 1] = 0
    return draw_overlay(picture, classes, regions, range(len(classes)))


def prediction_of_labels(
    picture: np.ndarray, classes: Sequence[str], labels: np.ndarray
) -> Prediction:
    records: list[Found] = []
    for label in np.flatnonzero(cv2.calcHist([labels], [0], None, [256], [0, 256])).tolist():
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
