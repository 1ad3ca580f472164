"""A colour for each class."""

import functools
import itertools

import cv2
import numpy as np

Colour = tuple[int, int, int]
# Those that have names of their own come first. All are light enough for black text.
_NAMEABLE = [
    (60, 220, 60),
    (255, 60, 50),
    (60, 120, 255),
    (255, 235, 0),
    (255, 50, 235),
    (0, 235, 240),
    (255, 150, 0),
    (255, 175, 200),
    (155, 70, 255),
    (150, 100, 60),
    (0, 135, 125),
    (245, 245, 225),
]
_COUNT = 256


@functools.cache
def _palette() -> list[Colour]:
    """Each further colour is the one that looks least like all before it, by CIELAB."""
    levels = np.linspace(0, 255, 12).round().astype(int).tolist()
    colours: list[Colour] = [*_NAMEABLE, *itertools.product(levels, levels, levels)]
    lab = cv2.cvtColor(np.array([colours], np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    nearest = np.where(lab[:, 0] < 42, 0, np.inf)
    chosen = []
    for number in range(_COUNT):
        index = number if number < len(_NAMEABLE) else int(nearest.argmax())
        chosen.append(colours[index])
        nearest = np.minimum(nearest, np.linalg.norm(lab - lab[index], axis=1))
    return chosen


def class_colour(label: int) -> Colour:
    return _palette()[label % _COUNT]
