"""How 16-bit images, which often use only part of their range, become 8-bit ones."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from .validation import BadSample, Issue, Severity

WHITE_16_BIT = 65535
TOO_BRIGHT = Issue(
    Severity.RECORD,
    "16-bit images that are brighter than the dataset's `white`, and would lose their detail",
    "Rescale them to the training images' range, or give their dataset a higher `white`.",
)
NEARLY_BLACK = Issue(
    Severity.NOTE,
    "16-bit images that use a sixteenth of the range or less, and so are nearly black",
    "If they have fewer bits than the others, rescale them, or give their dataset a lower "
    "`white`, such as 4095 for 12 bits.",
)
_SENSOR_WHITES = (255, 1023, 4095, 16383, WHITE_16_BIT)


class Levels(NamedTuple):
    bright: int  # One value in a hundred is higher, so that hot pixels do not count.
    top: int


def levels_of(pixels: np.ndarray) -> Levels | None:
    """None for an 8-bit image."""
    if pixels.dtype == np.uint8:
        return None
    step = max(1, int(pixels.size**0.5) // 512)
    return Levels(int(np.percentile(pixels[::step, ::step], 99)), int(pixels.max()))


def white_for(levels: Iterable[Levels | None]) -> int | None:
    """The smallest usual range that holds them all. None if all are 8-bit."""
    top = max((each.top for each in levels if each), default=None)
    return None if top is None else next(white for white in _SENSOR_WHITES if white >= top)


def refuse_too_bright(levels: Levels | None, white: int) -> None:
    if levels and levels.bright > white:
        raise BadSample(TOO_BRIGHT, f"up to {levels.top}, with white={white}")


def is_nearly_black(levels: Levels | None, white: int) -> bool:
    return levels is not None and 0 < levels.top <= white // 16


def to_8_bits(pixels: np.ndarray, white: int) -> np.ndarray:
    refuse_too_bright(levels := levels_of(pixels), white)
    return pixels if levels is None else cv2.convertScaleAbs(pixels, alpha=255 / white)
