"""From a mask head's small square to a mask in the picture."""

import math
from collections.abc import Sequence

import numpy as np

from ..data.rle import Rle, encode_window


def _spreading(start: float, end: float, length: int, cells: int) -> tuple[int, np.ndarray]:
    """The first pixel near a box's side, and the bilinear weights from cells to pixels."""
    first, last = max(math.floor(start) - 1, 0), min(math.ceil(end) + 1, length)
    centres = np.arange(first, last, dtype=np.float32) + 0.5
    shares = (centres - start) / (end - start) if end > start else np.full_like(centres, 0.5)
    places = shares * cells - 0.5
    return first, np.maximum(0, 1 - np.abs(places[:, None] - np.arange(cells, dtype=np.float32)))


def pasted_mask(
    chances: np.ndarray, corners: Sequence[float], size: tuple[int, int], threshold: float
) -> Rle:
    """``chances`` is stretched over the box, and is 0 around it. ``size`` is (height, width)."""
    x1, y1, x2, y2 = map(float, corners)
    top, rows = _spreading(y1, y2, size[0], chances.shape[0])
    left, columns = _spreading(x1, x2, size[1], chances.shape[1])
    return encode_window(rows @ chances @ columns.T >= threshold, top, left, size)
