"""Runs a detector on one picture, with never more than one full-size mask in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmdet.models import BaseDetector, FCNMaskHead
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from PIL import Image
from pycocotools import mask as mask_utils
from torch import Tensor, nn

from ..data import rle
from ..tasks.interface import Found, Prediction
from .objects import DrawnObject, draw_objects, object_map

_DRAWN_SCORE = 0.3


@contextmanager
def _masks_as_run_lengths(model: nn.Module) -> Iterator[None]:
    """mmdet pastes all of a picture's masks into one array: 2.4 GB for 100 at 24 megapixels."""
    heads: list[FCNMaskHead] = [module for module in model.modules() if type(module) is FCNMaskHead]
    for head in heads:

        def paste_each(
            mask_preds: Tensor,
            bboxes: Tensor,
            labels: Tensor,
            _head: FCNMaskHead = head,
            **options: Any,
        ) -> list[rle.Rle]:
            paste = FCNMaskHead._predict_by_feat_single
            # Slices, since it rescales the boxes in place.
            rows = (slice(i, i + 1) for i in range(len(bboxes)))
            masks = (paste(_head, mask_preds[r], bboxes[r], labels[r], **options) for r in rows)
            return [_encoded(mask[0]) for mask in masks]

        head._predict_by_feat_single = paste_each
    try:
        yield
    finally:
        for head in heads:
            del head._predict_by_feat_single


def _encoded(mask: rle.Rle | Tensor | np.ndarray) -> rle.Rle:
    if isinstance(mask, dict):
        return mask
    return rle.encode(torch.as_tensor(mask).cpu().numpy().astype(bool, copy=False))


def _objects(instances: InstanceData, score_threshold: float) -> list[tuple[DrawnObject, float]]:
    """The instances with their scores, the most confident first. Labelled ones all score 1."""
    has_scores = "scores" in instances
    scores = instances.scores.tolist() if has_scores else [1.0] * len(instances.labels)
    boxes = getattr(instances.bboxes, "tensor", instances.bboxes).tolist()
    masks = instances.get("masks")
    masks = masks.to_ndarray() if hasattr(masks, "to_ndarray") else masks
    return [
        (
            DrawnObject(
                int(instances.labels[i]),
                boxes[i],
                None if masks is None else _encoded(masks[i]),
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
    with _masks_as_run_lengths(model):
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
