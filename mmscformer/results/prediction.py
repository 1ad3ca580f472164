"""One picture's prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from PIL import Image

from ..data.rle import Rle


class Found(TypedDict, total=False):
    """One object, region or class of a Prediction."""

    category_id: int
    category_name: str
    score: float
    bbox: list[float]
    area: float
    segmentation: Rle


@dataclass(frozen=True)
class Prediction:
    """A prediction at the upright picture's own size.

    Attributes:
        width: The picture's.
        height: The picture's.
        objects: COCO-style records, the most confident first: ``category_id`` (the label, from 0),
            ``category_name``, ``bbox`` as [x, y, width, height], ``area``, for detectors ``score``,
            and with masks ``segmentation`` as run lengths. A segmentor gives one for each class
            that it finds. A classifier gives its best classes, with ``score`` and no ``bbox``.
        labels: (H, W). For a segmentor, each pixel's class. For a detector, its object's place in
            ``objects``, from 1, and 0 elsewhere; None if it predicts no masks.
        draw: Returns the picture with all this drawn on it.
        zoom: The size at which the model saw the picture, over its own.
    """

    width: int
    height: int
    objects: list[Found]
    labels: np.ndarray | None
    draw: Callable[[], Image.Image]
    zoom: float = 1.0
