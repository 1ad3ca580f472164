"""A detector's objects, as records and as a drawing, decoding one mask at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..data.drawing import Box, draw_overlay
from ..data.rle import Rle, area, decode_window
from ..errors import DataError
from .prediction import Found, Prediction

_MOST_MASKS = 2**16 - 1
_MAX_BOXES_OVER_MASKS = 30


class DrawnObject(NamedTuple):
    label: int
    corners: Sequence[float]
    rle: Rle | None
    remark: str = ""


class Detection(NamedTuple):
    label: int
    corners: Sequence[float]
    rle: Rle | None
    score: float


def object_map(rles: Sequence[Rle | None], height: int, width: int) -> np.ndarray:
    """Number each pixel by its object, from 1. Where masks overlap, the smaller one shows."""
    numbers = np.zeros((height, width), np.uint16)
    masked = [(number, rle) for number, rle in enumerate(rles, 1) if rle is not None]
    if masked and len(rles) > _MOST_MASKS:
        raise DataError(
            f"{len(rles):,} masks are more than a map of objects holds ({_MOST_MASKS:,}). Raise "
            "the score threshold, or cut the picture into parts."
        )
    for number, rle in sorted(masked, key=lambda item: -area(item[1])):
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


def prediction_of_objects(
    picture: np.ndarray, classes: Sequence[str], found: Sequence[Detection], has_masks: bool
) -> Prediction:
    found = sorted(found, key=lambda each: -each.score)
    records = []
    for each in found:
        x1, y1, x2, y2 = each.corners
        record: Found = {
            "category_id": each.label,
            "category_name": classes[each.label],
            "score": round(each.score, 5),
            "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
            "area": round((x2 - x1) * (y2 - y1), 2),
        }
        if each.rle is not None:
            record.update({"area": area(each.rle), "segmentation": each.rle})
        records.append(record)
    height, width = picture.shape[:2]
    drawn = [DrawnObject(*each[:3], f"{each.score:.2f}") for each in found]
    numbers = object_map([each.rle for each in found], height, width) if has_masks else None
    return Prediction(
        width,
        height,
        records,
        numbers,
        lambda: draw_objects(picture, classes, drawn, numbers=numbers),
    )
