"""Draws a map of class labels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from ..data.drawing import draw_overlay


def draw_labels(picture: np.ndarray, classes: Sequence[str], labels: np.ndarray) -> Image.Image:
    """Tint each class. Ignored pixels, and a first class called 'background', stay as they are."""
    regions = labels.astype(np.uint8) + np.uint8(1)  # 255, 'ignore', wraps round to no region.
    if str(classes[0]).strip("_").lower() == "background":
        regions[regions == 1] = 0
    return draw_overlay(picture, classes, regions, range(len(classes)))
