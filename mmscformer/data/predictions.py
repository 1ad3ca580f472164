"""A model's prediction for one image, as records and as a drawing. It needs no torch."""

import io
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypedDict

import cv2
import numpy as np
from PIL import Image

from ..errors import DataError
from ..fileio import PathLike, check_overwrite, expand_home, json_matching, output_file, write_json
from ..text import format_list
from . import rle
from .drawing import Box, check_overwrite_images, draw_overlay, save_drawing
from .rle import Rle, area, decode_window, encode_window

_NOTEBOOK_SIDE = 1280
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


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """A prediction at the original size of the upright image.

    Attributes:
        image: (H, W, 3) 8-bit BGR.
        classes: The model's class names.
        task: 'detector', 'segmentor' or 'classifier'.
        objects: COCO-style records, the most confident first: ``category_id`` (the label, from 0),
            ``category_name``, ``bbox`` as [x, y, width, height], ``area``, for detectors ``score``,
            and with masks ``segmentation`` as run lengths. A segmentor gives one for each class
            that it finds. A classifier gives its best classes, with ``score`` and no ``bbox``.
        labels: (H, W). For a segmentor, each pixel's class. For a detector, its object's index in
            ``objects``, from 1, and 0 elsewhere; None if it predicts no masks.
        scale_factor: The scale factor from the image to the model's input.
        path: The image's file, if it came from one.
    """

    image: np.ndarray
    classes: Sequence[str]
    task: str
    objects: list[ObjectRecord]
    labels: np.ndarray | None = None
    scale_factor: float = 1.0
    path: Path | None = None

    @property
    def width(self) -> int:
        return self.image.shape[1]

    @property
    def height(self) -> int:
        return self.image.shape[0]

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4) x1, y1, x2, y2. A classifier has none."""
        boxes = np.array([o["bbox"] for o in self.objects if "bbox" in o], float).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        return boxes

    @property
    def scores(self) -> np.ndarray:
        """(N,) from 0 to 1. A segmentor's regions all score 1."""
        return np.array([obj.get("score", 1) for obj in self.objects], float)

    @property
    def class_ids(self) -> np.ndarray:
        """(N,) indices into ``classes``."""
        return np.array([obj["category_id"] for obj in self.objects], int)

    def masks(self) -> np.ndarray | None:
        """Return (N, H, W) booleans, which take a byte each, or None for a model without masks."""
        if self.labels is None:
            return None
        masks = np.zeros((len(self.objects), self.height, self.width), bool)
        for mask, obj in zip(masks, self.objects, strict=True):
            window, pixels = decode_window(obj["segmentation"])
            mask[window] = pixels
        return masks

    def above(self, score: float) -> "Prediction":
        """Return the prediction without the objects that score less."""
        kept = [obj for obj in self.objects if obj.get("score", 1) >= score]
        labels = self.labels
        if labels is not None and len(kept) < len(self.objects):
            labels = object_map([obj["segmentation"] for obj in kept], self.height, self.width)
        return replace(self, objects=kept, labels=labels)

    def draw(self) -> Image.Image:
        """Return the image with the prediction drawn on it."""
        if self.task == "classifier":
            scores = {obj["category_id"]: obj["score"] for obj in self.objects}
            return draw_class_scores(self.image, self.classes, scores)
        if self.task == "segmentor" and self.labels is not None:
            return draw_labels(self.image, self.classes, self.labels)
        objects = [
            DrawnObject(obj["category_id"], box, obj.get("segmentation"), f"{obj['score']:.2f}")
            for obj, box in zip(self.objects, self.boxes.tolist(), strict=True)
        ]
        return draw_objects(self.image, self.classes, objects, numbers=self.labels)

    def save(self, path: PathLike) -> Path:
        """Save the drawing as .jpg or .png, or ``objects`` as .json. Return the path."""
        file = output_file(expand_home(path), ".jpg", ".jpeg", ".png", ".json")
        if file.suffix.lower() == ".json":
            is_ours = json_matching(
                lambda old: all("category_name" in obj for obj in old["objects"])
            )
            check_overwrite(file, is_ours)
            write_json(file, dict(width=self.width, height=self.height, objects=self.objects))
        else:
            check_overwrite_images([file])
            save_drawing(self.draw(), file)
        return file

    def __repr__(self) -> str:
        counts = Counter(obj["category_name"] for obj in self.objects)
        found = format_list((f"{count} {name}" for name, count in counts.items()), 5)
        return f"<Prediction for {self.path or 'an image'} of {self.width}x{self.height}: {found}>"

    def _repr_jpeg_(self) -> bytes:
        """Show the drawing in a notebook."""
        drawing, contents = self.draw(), io.BytesIO()
        drawing.thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        drawing.save(contents, "JPEG", quality=90)
        return contents.getvalue()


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
    numbers = object_map([obj.rle for obj in found], *image.shape[:2]) if has_masks else None
    return Prediction(image, classes, "detector", records, numbers)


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
    return Prediction(image, classes, "segmentor", records, labels)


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
    return Prediction(image, names, "classifier", records)
