"""A model's prediction for one image, as records and as a drawing. It needs no torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import cv2
import numpy as np
from PIL import Image

from ..errors import DataError
from . import rle
from .drawing import Box, draw_overlay
from .rle import Rle, area, decode_window, encode_window

_MAX_MASKS = 2**16 - 1
_MAX_BOXES_OVER_MASKS = 30


class ObjectRecord(TypedDict, total=False):
    """One object, region or class of a Prediction."""

    category_id: int
    category_name: str
    score: float
    bbox: list[float]
    area: float
    segmentation: Rle


@dataclass(frozen=True)
class Prediction:
    """A prediction at the original size of the upright image.

    Attributes:
        width: The image's width.
        height: The image's height.
        objects: COCO-style records, the most confident first: ``category_id`` (the label, from 0),
            ``category_name``, ``bbox`` as [x, y, width, height], ``area``, for detectors ``score``,
            and with masks ``segmentation`` as run lengths. A segmentor gives one for each class
            that it finds. A classifier gives its best classes, with ``score`` and no ``bbox``.
        labels: (H, W). For a segmentor, each pixel's class. For a detector, its object's index in
            ``objects``, from 1, and 0 elsewhere; None if it predicts no masks.
        draw: Returns the image with all this drawn on it.
        scale_factor: The scale factor from the image to the model's input.
    """

    width: int
    height: int
    objects: list[ObjectRecord]
    labels: np.ndarray | None
    draw: Callable[[], Image.Image]
    scale_factor: float = 1.0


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
    masked = [(number, mask) for number, mask in enumerate(rles, 1) if mask is not None]
    if masked and len(rles) > _MAX_MASKS:
        raise DataError(
            f"{len(rles):,} masks are more than an object map can hold ({_MAX_MASKS:,}). Raise "
            "the score threshold, or cut the image into parts."
        )
    for number, mask in sorted(masked, key=lambda item: -area(item[1])):
        window, pixels = decode_window(mask)
        np.copyto(numbers[window], number, where=pixels)
    return numbers


def draw_objects(
    image: np.ndarray,
    classes: Sequence[str],
    objects: Sequence[DrawnObject],
    always_boxes: bool = False,
    numbers: np.ndarray | None = None,
) -> Image.Image:
    """Draw masks, names and boxes. ``numbers`` is the ``object_map``, if already computed."""
    if numbers is None:
        numbers = object_map([obj.rle for obj in objects], *image.shape[:2])
    outline_all = always_boxes or len(objects) <= _MAX_BOXES_OVER_MASKS
    boxes = [
        Box(obj.corners, obj.label, obj.remark, outline_all or obj.rle is None) for obj in objects
    ]
    return draw_overlay(image, classes, numbers, [obj.label for obj in objects], boxes)


def detection_prediction(
    image: np.ndarray, classes: Sequence[str], found: Sequence[Detection], has_masks: bool
) -> Prediction:
    found = sorted(found, key=lambda obj: -obj.score)
    records = []
    for obj in found:
        x1, y1, x2, y2 = obj.corners
        record: ObjectRecord = {
            "category_id": obj.label,
            "category_name": classes[obj.label],
            "score": round(obj.score, 5),
            "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
            "area": round((x2 - x1) * (y2 - y1), 2),
        }
        if obj.rle is not None:
            record.update({"area": area(obj.rle), "segmentation": obj.rle})
        records.append(record)
    height, width = image.shape[:2]
    drawn = [DrawnObject(obj.label, obj.corners, obj.rle, f"{obj.score:.2f}") for obj in found]
    numbers = object_map([obj.rle for obj in found], height, width) if has_masks else None
    return Prediction(
        width,
        height,
        records,
        numbers,
        lambda: draw_objects(image, classes, drawn, numbers=numbers),
    )


def _bilinear_weights(start: float, end: float, length: int, cells: int) -> tuple[int, np.ndarray]:
    """Return the first pixel that a box affects along one axis, and (pixels, cells) weights."""
    first, last = max(math.floor(start) - 1, 0), min(math.ceil(end) + 1, length)
    centres = np.arange(first, last, dtype=np.float32) + 0.5
    fractions = (centres - start) / (end - start) if end > start else np.full_like(centres, 0.5)
    positions = fractions * cells - 0.5
    return first, np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(cells, dtype=np.float32)))


def paste_mask(
    probabilities: np.ndarray, corners: Sequence[float], size: tuple[int, int], threshold: float
) -> Rle:
    """Resize mask probabilities to their box and threshold them, in an image of ``size`` (H, W)."""
    x1, y1, x2, y2 = map(float, corners)
    top, rows = _bilinear_weights(y1, y2, size[0], probabilities.shape[0])
    left, columns = _bilinear_weights(x1, x2, size[1], probabilities.shape[1])
    return encode_window(rows @ probabilities @ columns.T >= threshold, top, left, size)


def draw_labels(image: np.ndarray, classes: Sequence[str], labels: np.ndarray) -> Image.Image:
    """Tint each class. Ignored pixels, and a first class called 'background', stay as they are."""
    regions = labels.astype(np.uint8) + np.uint8(1)  # 255, 'ignore', wraps round to 0, no region.
    if str(classes[0]).strip("_").lower() == "background":
        regions[regions == 1] = 0
    return draw_overlay(image, classes, regions, range(len(classes)))


def segmentation_prediction(
    image: np.ndarray, classes: Sequence[str], labels: np.ndarray
) -> Prediction:
    records: list[ObjectRecord] = []
    for label in np.flatnonzero(cv2.calcHist([labels], [0], None, [256], [0, 256])).tolist():
        mask = labels == label
        records.append(
            {
                "category_id": label,
                "category_name": classes[label],
                "bbox": list(cv2.boundingRect(mask.view(np.uint8))),
                "area": int(np.count_nonzero(mask)),
                "segmentation": rle.encode(mask),
            }
        )
    height, width = labels.shape
    return Prediction(width, height, records, labels, lambda: draw_labels(image, classes, labels))


def draw_class_scores(
    image: np.ndarray, names: Sequence[str], scores: Mapping[int, float | None]
) -> Image.Image:
    """Return the image with these classes and their scores listed below it."""
    lines = [names[i] if s is None else f"{names[i]} {s:.0%}" for i, s in scores.items()]
    return draw_overlay(image, lines, extra_labels=range(len(lines)))


def top_k_scores(scores: np.ndarray, count: int) -> dict[int, float]:
    return {i: float(scores[i]) for i in np.argsort(-scores, kind="stable")[:count].tolist()}


def classification_prediction(
    image: np.ndarray, names: Sequence[str], scores: np.ndarray, top_k: int
) -> Prediction:
    best = top_k_scores(scores, top_k)
    records: list[ObjectRecord] = [
        {"category_id": label, "category_name": names[label], "score": round(score, 6)}
        for label, score in best.items()
    ]
    height, width = image.shape[:2]
    return Prediction(width, height, records, None, lambda: draw_class_scores(image, names, best))
