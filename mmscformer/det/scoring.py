"""COCO's evaluation of detections, against our reader's pictures."""

import contextlib
import io
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from .formats.coco_pictures import Picture

# COCO's AP counts a picture's 100 best detections of each class. mmdet's other figures count 1,000.
_COCO_LIMITS = [100, 1000]
# Each figure's IoU thresholds, size range and detection limit, as indices into COCOeval's.
FIGURES: dict[str, tuple[int | slice, int, int]] = {
    "mAP": (slice(None), 0, 0),
    "mAP_50": (0, 0, -1),
    "mAP_75": (5, 0, -1),
    "mAP_s": (slice(None), 1, -1),
    "mAP_m": (slice(None), 2, -1),
    "mAP_l": (slice(None), 3, -1),
}


def _index(pictures: list[Picture], records: list[list[Any]], num_classes: int) -> COCO:
    """Everything is numbered afresh, as pycocotools takes an annotation id of 0 for no match."""
    flat = ({**each, "image_id": i} for i, of_picture in enumerate(records) for each in of_picture)
    index = COCO()
    index.dataset = {
        "images": [{"id": i, "width": p.width, "height": p.height} for i, p in enumerate(pictures)],
        "categories": [{"id": label} for label in range(num_classes)],
        "annotations": [{**each, "id": number} for number, each in enumerate(flat, 1)],
    }
    index.createIndex()
    return index


def _truth(picture: Picture, found: list[Any]) -> list[dict[str, Any]]:
    """An ignored region is a crowd of every class that is detected in its picture."""
    labels = sorted({each["category_id"] for each in found})
    regions = [each._replace(label=label) for each in picture.ignored for label in labels]
    return [
        dict(
            category_id=o.label,
            bbox=o.box,
            area=o.area,
            iscrowd=int(o.is_crowd),
            segmentation=o.mask,
        )
        for o in picture.objects + regions
    ]


def evaluated(
    kind: str, pictures: list[Picture], found: list[list[Any]], num_classes: int
) -> COCOeval:
    """Its ``eval["precision"]`` is by (IoU threshold, recall, class, size, detection limit)."""
    truth = list(map(_truth, pictures, found))
    is_dense = max((len(each.objects) for each in pictures), default=0) > _COCO_LIMITS[0]
    with contextlib.redirect_stdout(io.StringIO()):
        indices = (_index(pictures, records, num_classes) for records in (truth, found))
        evaluation = COCOeval(*indices, kind)
        evaluation.params.maxDets = [max(1, *map(len, found))] if is_dense else _COCO_LIMITS
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def summary(precision: np.ndarray, undefined: float = -1.0) -> dict[str, float]:
    summary = {}
    for name, (thresholds, size_range, limit) in FIGURES.items():
        values = precision[thresholds, :, :, size_range, limit]
        values = values[values > -1]
        summary[name] = float(round(values.mean(), 3)) if values.size else undefined
    return summary
