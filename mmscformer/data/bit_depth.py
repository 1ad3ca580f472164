"""Converts 16-bit images, which often use only part of their range, to 8 bits."""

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
_COMMON_WHITES = (255, 1023, 4095, 16383, WHITE_16_BIT)


class Levels(NamedTuple):
    """A 16-bit image's brightness. Its repr goes into the validation cache's digest."""

    bright: int  # The 99th percentile, so that hot pixels do not count.
    top: int  # The maximum.


def levels_of(pixels: np.ndarray) -> Levels | None:
    """Return the brightness levels of a 16-bit image, or None for an 8-bit one."""
    if pixels.dtype == np.uint8:
        return None
    step = max(1, int(pixels.size**0.5) // 512)
    return Levels(int(np.percentile(pixels[::step, ::step], 99)), int(pixels.max()))


def fitting_white(levels: Iterable[Levels | None]) -> int | None:
    """Return the smallest common white level that fits all images, or None if all are 8-bit."""
    top = max((level.top for level in levels if level), default=None)
    return None if top is None else next(white for white in _COMMON_WHITES if white >= top)


def check_brightness(levels: Levels | None, white: int) -> None:
    if levels and levels.bright > white:
        raise BadSample(TOO_BRIGHT, f"up to {levels.top}, with white={white}")


def is_nearly_black(levels: Levels | None, white: int) -> bool:
    return levels is not None and 0 < levels.top <= white // 16


def to_8_bits(pixels: np.ndarray, white: int) -> np.ndarray:
    levels = levels_of(pixels)
    check_brightness(levels, white)
    return pixels if levels is None else cv2.convertScaleAbs(pixels, alpha=255 / white)
