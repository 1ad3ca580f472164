"""Semantic FPN's training step on a CPU, with mmseg's results in less time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmseg.models import FPN, CrossEntropyLoss, FPNHead
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from ..backbones import StagedBackbone
from .losses import CrossEntropyWithDice


def quicken_training(model: nn.Module) -> None:
    trunk, neck, head = (getattr(model, part, None) for part in ("backbone", "neck", "decode_head"))
    if type(neck) is FPN and type(head) is FPNHead and next(model.parameters()).is_cpu:
        _quicken(trunk, head, getattr(model, "auxiliary_head", None) is None)


def _quicken(trunk: object, head: Any, is_only_head: bool) -> None:
    if isinstance(trunk, StagedBackbone) and is_only_head:
        trunk.output_format = trunk.memory_format
    if (
        head.sampler is None
        and type(head.loss_decode) in (CrossEntropyLoss, CrossEntropyWithDice)
        and head.out_channels > 1
    ):
        head.loss_by_feat = partial(_losses, head)


def _enlarger(before: int, after: int, align_corners: bool) -> Tensor:
    """Linear resizing as a (before, after) matrix, whose backward pass is far quicker."""
    return F.interpolate(torch.eye(before)[None], after, None, "linear", align_corners)[0]


def _losses(head: FPNHead, logits: Tensor, samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
    labels = torch.cat([sample.gt_sem_seg.data for sample in samples])
    sides = zip(logits.shape[2:], labels.shape[1:], strict=True)
    with torch.autocast("cpu", enabled=False):
        rows, columns = (_enlarger(*each, head.align_corners).to(logits) for each in sides)
        wide = logits.flatten(0, 1).contiguous() @ columns
        logits = rows.T.expand(len(wide), -1, -1).bmm(wide).unflatten(0, logits.shape[:2])
    loss = head.loss_decode(logits, labels, ignore_index=head.ignore_index)
    scores, is_counted = logits.detach(), labels != head.ignore_index
    is_right = scores.gather(1, (labels * is_counted)[:, None])[:, 0] == scores.amax(1)
    accuracy = 100 * (is_right & is_counted).sum() / is_counted.sum().clamp(min=1)
    return {head.loss_decode.loss_name: loss, "acc_seg": accuracy[None]}
