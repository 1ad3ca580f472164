"""NMS, soft NMS and NMS matching, with the signatures that ``mmcv.ops`` calls."""

import numpy as np
import torch
import torchvision
from torch import Tensor

from .common import upcast

__all__ = ["nms", "nms_match", "softnms"]

_LINEAR, _GAUSSIAN = 1, 2  # mmcv's codes for soft NMS methods. 0 is plain NMS.


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = upcast(boxes)
    if offset:
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    # mmcv compares in float32, which matters when an IoU is exactly at the threshold.
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), float(np.float32(iou_threshold)))


def _iou(box: np.ndarray, others: np.ndarray, offset: int = 0) -> np.ndarray:
    """Return the IoU of one box with each of the others, or 0 where neither has an area."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]) + offset
    intersection = sides.clip(min=0).prod(axis=1)
    areas = (others[:, 2:] - others[:, :2] + offset).prod(axis=1)
    union = (box[2:] - box[:2] + offset).prod() + areas - intersection
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=union > 0)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    corners = upcast(boxes.detach()).numpy()
    remaining_scores = upcast(scores.detach()).numpy()
    remaining = np.arange(len(corners))
    kept, kept_scores = [], []
    while len(remaining):
        best = remaining_scores.argmax()
        kept.append(remaining[best])
        kept_scores.append(remaining_scores[best])
        ious = _iou(corners[remaining[best]], corners[remaining], offset)
        if method == _GAUSSIAN:
            remaining_scores = remaining_scores * np.exp(-(ious**2) / sigma)
        else:
            lowered = remaining_scores * (1 - ious) if method == _LINEAR else 0
            remaining_scores = np.where(ious >= iou_threshold, lowered, remaining_scores)
        keep = remaining_scores >= min_score
        keep[best] = False
        remaining, remaining_scores = remaining[keep], remaining_scores[keep]
    indices = torch.tensor(kept, dtype=torch.long)
    dets[: len(kept), :4] = boxes[indices]
    dets[: len(kept), 4] = torch.tensor(kept_scores)
    return indices


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """Return a group per kept box: its index, then those of the boxes that it suppresses."""
    table = upcast(dets).numpy()
    remaining = np.argsort(-table[:, 4], kind="stable")
    groups = []
    while len(remaining):
        is_member = _iou(table[remaining[0], :4], table[remaining, :4]) >= iou_threshold
        is_member[0] = True
        groups.append(remaining[is_member].tolist())
        remaining = remaining[~is_member]
    return groups
