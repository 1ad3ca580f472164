"""Finds the classes that scaling would lose, and the scale that keeps them."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from ..errors import some_of

LostShares = Callable[[float], np.ndarray]  # From a zoom to each class's share that is too thin.
_MOST = 0.4
_THINNEST_REGION = 1.5  # Pixels, as the model sees them.
_LONGEST_SIDE = 4096  # Validation and prediction still take a whole picture.


def zoom_that_keeps(lost: LostShares, zoom: float, long_side: float) -> float:
    """``zoom``, or if that loses a class, one with detail to spare, up to the full size."""
    most = min(1, _LONGEST_SIDE / long_side)
    if zoom >= most or lost(zoom).max() <= _MOST:
        return zoom
    while (zoom := min(most, 2 * zoom)) < most and lost(zoom / 2).max() > _MOST:
        pass
    return zoom


def lost_classes(lost: LostShares, zoom: float, classes: Sequence[str]) -> str:
    """For a message; empty if there are none."""
    names = [name for name, share in zip(classes, lost(zoom), strict=True) if share > _MOST]
    return some_of(map(repr, names), 5) if names else ""


def thin_regions(maps: Callable[[], Sequence[tuple[np.ndarray, float]]], count: int) -> LostShares:
    """``maps`` gives label maps, each with the factor that fits it to the typical size."""

    def lost(zoom: float) -> np.ndarray:
        pixels = np.zeros((2, 256))
        for labels, fit in maps():
            side = max(1, round(_THINNEST_REGION / (zoom * fit)))
            kernel, mirrored = np.ones((side, side), np.uint8), ((side - 1) // 2,) * 2
            is_inside = cv2.erode(labels, kernel) == cv2.dilate(labels, kernel)
            is_thick = cv2.dilate(is_inside.view(np.uint8), kernel, anchor=mirrored).view(bool)
            pixels += [
                np.bincount(each, minlength=256) for each in (labels[~is_thick], labels.ravel())
            ]
        return (pixels[0] / np.maximum(pixels[1], 1))[:count]

    return lost
