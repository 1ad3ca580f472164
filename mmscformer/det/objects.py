"""Draws a picture's labelled objects."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from ..results.objects import DrawnObject as DrawnObject
from ..results.objects import draw_objects as draw_objects
from ..results.objects import object_map as object_map
from .formats.coco_pictures import Picture
from .formats.coco_shapes import to_rle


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
