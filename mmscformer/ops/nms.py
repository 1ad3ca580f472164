"""NMS, soft NMS and NMS matching, with the signatures that ``mmcv.ops`` calls."""

import numpy as np
import torch
import torchvision
from torch import Tensor

from .common import precise

__all__ = ["nms", "nms_match", "softnms"]

_LINEAR, _GAUSSIAN = 1, 2


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = precise(boxes)
    if offset:
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    # mmcv compares in float32, which decides an IoU of exactly the threshold.
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), float(np.float32(iou_threshold)))


def _overlaps(box: np.ndarray, others: np.ndarray, offset: int = 0) -> np.ndarray:
    """The IoU of one box with each of the others; 0 where neither has an area."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]) + offset
    shared = sides.clip(min=0).prod(axis=1)
    areas = (others[:, 2:] - others[:, :2] + offset).prod(axis=1)
    union = (box[2:] - box[:2] + offset).prod() + areas - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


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
    corners, left_scores = (precise(each.detach()).numpy() for each in (boxes, scores))
    left, kept, kept_scores = np.arange(len(corners)), [], []
    while len(left):
        best = left_scores.argmax()
        kept.append(left[best])
        kept_scores.append(left_scores[best])
        overlaps = _overlaps(corners[left[best]], corners[left], offset)
        if method == _GAUSSIAN:
            left_scores = left_scores * np.exp(-(overlaps**2) / sigma)
        else:
            lowered = left_scores * (1 - overlaps) * (method == _LINEAR)
            left_scores = np.where(overlaps >= iou_threshold, lowered, left_scores)
        stays = left_scores >= min_score
        stays[best] = False
        left, left_scores = left[stays], left_scores[stays]
    indices = torch.tensor(kept, dtype=torch.long)
    dets[: len(kept), :4], dets[: len(kept), 4] = boxes[indices], torch.tensor(kept_scores)
    return indices


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """For each box that NMS keeps, its index and those of the boxes that it removes."""
    table = precise(dets).numpy()
    left, groups = np.argsort(-table[:, 4], kind="stable"), []
    while len(left):
        is_member = _overlaps(table[left[0], :4], table[left, :4]) >= iou_threshold
        is_member[0] = True
        groups.append(left[is_member].tolist())
        left = left[~is_member]
    return groups
