"""Runs a detector on pictures, with never more than one full-size mask in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.models import FPN, BaseDetector, RPNHead, StandardRoIHead
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from PIL import Image

from ..compat.mmcv_ext import has_compiled_ops
from ..deploy.fused_heads import fuse_after_backbone
from ..results.objects import Detection, DrawnObject, draw_objects, prediction_of_objects
from ..tasks.interface import Prediction
from .large_pictures import encoded, masks_as_run_lengths
from .lazy_masks import RunLengthMasks
from .proposals import quicken_proposals

_DRAWN_SCORE = 0.3


def quicken_inference(model: Any) -> None:
    parts = [getattr(model, name, None) for name in ("neck", "rpn_head", "roi_head")]
    if list(map(type, parts)) == [FPN, RPNHead, StandardRoIHead]:
        if not has_compiled_ops():  # Their RoIAlign misreads the channels-last maps.
            fuse_after_backbone(model.backbone, model.neck)
        quicken_proposals(model.rpn_head)


def _objects(instances: InstanceData, score_threshold: float) -> list[Detection]:
    """The most confident first. Labelled ones all score 1."""
    scores = instances.scores.tolist() if "scores" in instances else [1.0] * len(instances.labels)
    boxes = getattr(instances.bboxes, "tensor", instances.bboxes).tolist()
    masks = instances.get("masks")
    if isinstance(masks, RunLengthMasks) and not masks.is_decoded:
        masks = masks.rles
    masks = masks.to_ndarray() if hasattr(masks, "to_ndarray") else masks
    return [
        Detection(
            int(instances.labels[i]),
            boxes[i],
            None if masks is None else encoded(masks[i]),
            scores[i],
        )
        for i in sorted(range(len(scores)), key=lambda i: -scores[i])
        if scores[i] >= score_threshold
    ]


def predict_batch(
    model: BaseDetector,
    batch: dict[str, Any],
    pictures: Sequence[np.ndarray],
    classes: Sequence[str],
    *,
    score_threshold: float,
    **_: object,
) -> list[Prediction]:
    with masks_as_run_lengths(model):
        found = [sample.pred_instances for sample in model.test_step(batch)]
    return [
        prediction_of_objects(picture, classes, _objects(each, score_threshold), "masks" in each)
        for picture, each in zip(pictures, found, strict=True)
    ]


def record_prediction(sample: DetDataSample, prediction: Prediction) -> None:
    objects = prediction.objects
    boxes = torch.tensor([each["bbox"] for each in objects]).view(-1, 4)
    sample.pred_instances = InstanceData(
        bboxes=torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1),
        scores=torch.tensor([each["score"] for each in objects]),
        labels=torch.tensor([each["category_id"] for each in objects], dtype=torch.long),
    )
    if prediction.labels is not None:
        sample.pred_instances.masks = [each["segmentation"] for each in objects]


def draw_sample(
    sample: DetDataSample, picture: np.ndarray, classes: Sequence[str]
) -> dict[str, Image.Image]:
    """A tested sample's labels, if it has any, and its prediction."""
    parts = {"labels": sample.get("gt_instances"), "prediction": sample.pred_instances}
    return {
        title: draw_objects(
            picture,
            classes,
            [
                DrawnObject(*each[:3], f"{each.score:.2f}" * ("scores" in instances))
                for each in _objects(instances, _DRAWN_SCORE)
            ],
        )
        for title, instances in parts.items()
        if instances is not None and "labels" in instances
    }
