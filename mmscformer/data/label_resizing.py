"""Resizes masks and label maps so that they stay on their picture."""

import cv2
import numpy as np


def resized_labels(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The nearest label to each new pixel's centre.

    The toolboxes take the one nearest to its corner, while the picture goes by centres. That moves
    every outline half a pixel down and to the right, which small objects cannot afford.
    """
    return cv2.resize(labels, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)
