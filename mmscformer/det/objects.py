"""Draws detected or labelled objects, decoding one mask at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as mask_utils

from ..data.drawing import Box, draw_overlay
from ..data.rle import Rle, decode_window
from .formats.coco_pictures import Picture
from .formats.coco_shapes import to_rle

_MAX_BOXES_OVER_MASKS = 30


class DrawnObject(NamedTuple):
    label: int
    corners: Sequence[float]
    rle: Rle | None
    remark: str = ""


def object_map(rles: Sequence[Rle | None], height: int, width: int) -> np.ndarray:
    """Number each pixel by its object, from 1. Where masks overlap, the smaller one shows."""
    numbers = np.zeros((height, width), np.uint16)
    masked = [(number, rle) for number, rle in enumerate(rles, 1) if rle is not None]
    for number, rle in sorted(masked, key=lambda item: -int(mask_utils.area(item[1]))):
        window, pixels = decode_window(rle)
        np.copyto(numbers[window], number, where=pixels)
    return numbers


def draw_objects(
    picture: np.ndarray,
    classes: Sequence[str],
    objects: Sequence[DrawnObject],
    always_boxes: bool = False,
    numbers: np.ndarray | None = None,
) -> Image.Image:
    """Draw masks, names and boxes. ``numbers`` is the objects' map, if it is already made."""
    if numbers is None:
        numbers = object_map([each.rle for each in objects], *picture.shape[:2])
    has_room = always_boxes or len(objects) <= _MAX_BOXES_OVER_MASKS
    boxes = [Box(o.corners, o.label, o.remark, has_room or o.rle is None) for o in objects]
    return draw_overlay(picture, classes, numbers, [each.label for each in objects], boxes)


def draw_labelled(
    pixels: np.ndarray, picture: Picture, classes: Sequence[str], masks: bool
) -> Image.Image:
    regions = [each._replace(label=len(classes), is_crowd=False) for each in picture.ignored]
    objects = [
        DrawnObject(
            each.label,
            each.corners,
            to_rle(each.mask, picture.width, picture.height) if each.mask and masks else None,
            "(ignored)" if each.is_crowd else "",
        )
        for each in picture.objects + regions
    ]
    names = [*classes, "(ignored)"] if regions else classes
    return draw_objects(pixels, names, objects, always_boxes=True)
