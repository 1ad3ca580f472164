"""Runs a detector on one picture, with never more than one full-size mask in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from PIL import Image
from pycocotools import mask as mask_utils

from ..tasks.interface import Found, Prediction
from .large_pictures import encoded, masks_as_run_lengths
from .lazy_masks import RunLengthMasks
from .objects import DrawnObject, draw_objects, object_map

_DRAWN_SCORE = 0.3


def _objects(instances: InstanceData, score_threshold: float) -> list[tuple[DrawnObject, float]]:
    """The instances with their scores, the most confident first. Labelled ones all score 1."""
    has_scores = "scores" in instances
    scores = instances.scores.tolist() if has_scores else [1.0] * len(instances.labels)
    boxes = getattr(instances.bboxes, "tensor", instances.bboxes).tolist()
    masks = instances.get("masks")
    if isinstance(masks, RunLengthMasks) and not masks.is_decoded:
        masks = masks.rles
    masks = masks.to_ndarray() if hasattr(masks, "to_ndarray") else masks
    return [
        (
            DrawnObject(
                int(instances.labels[i]),
                boxes[i],
                None if masks is None else encoded(masks[i]),
                f"{scores[i]:.2f}" if has_scores else "",
            ),
            scores[i],
        )
        for i in sorted(range(len(scores)), key=lambda i: -scores[i])
        if scores[i] >= score_threshold
    ]


def predict_picture(
    model: BaseDetector,
    batch: dict[str, Any],
    picture: np.ndarray,
    classes: Sequence[str],
    *,
    score_threshold: float,
    **_: object,
) -> Prediction:
    with masks_as_run_lengths(model):
        instances = model.test_step(batch)[0].pred_instances
    found = _objects(instances, score_threshold)
    records = []
    for each, score in found:
        x1, y1, x2, y2 = each.corners
        record: Found = {
            "category_id": each.label,
            "category_name": classes[each.label],
            "score": round(score, 5),
            "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
            "area": round((x2 - x1) * (y2 - y1), 2),
        }
        if each.rle is not None:
            record.update({"area": int(mask_utils.area(each.rle)), "segmentation": each.rle})
        records.append(record)
    height, width = picture.shape[:2]
    drawn = [each for each, _ in found]
    numbers = (
        object_map([each.rle for each in drawn], height, width) if "masks" in instances else None
    )
    return Prediction(
        width,
        height,
        records,
        numbers,
        lambda: draw_objects(picture, classes, drawn, numbers=numbers),
    )


def draw_sample(
    sample: DetDataSample, picture: np.ndarray, classes: Sequence[str]
) -> dict[str, Image.Image]:
    """A tested sample's labels, if it has any, and its prediction."""
    parts = {"labels": sample.get("gt_instances"), "prediction": sample.pred_instances}
    return {
        title: draw_objects(
            picture, classes, [each for each, _ in _objects(instances, _DRAWN_SCORE)]
        )
        for title, instances in parts.items()
        if instances is not None and "labels" in instances
    }
