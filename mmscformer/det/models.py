"""Replacements for parts of mmdet's detectors that overflow or run out of memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from mmdet.evaluation import CocoMetric
from mmdet.models import FCNMaskHead, SingleRoIExtractor
from mmdet.models.task_modules import BboxOverlaps2D
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn

from ..data import rle
from .transforms import MAX_BITMAP_BYTES

_MAX_PAIRS = 2**21


@MODELS.register_module()
class Float32RoIExtractor(SingleRoIExtractor):
    """SingleRoIExtractor that always runs in float32. Without ``--amp`` nothing changes.

    The parent casts the RoIs to the features' dtype. In float16 that rounds their corners, and any
    area over 65,504 overflows, which pools the RoI from the wrong pyramid level.
    """

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        return super().forward([level.float() for level in feats], rois, roi_scale_factor)


@TASK_UTILS.register_module()
class ChunkedBboxOverlaps(BboxOverlaps2D):
    """BboxOverlaps2D on a few objects at a time, with the same results.

    The parent allocates nine floats per pair: 10 GB for 1,000 objects and 270,000 anchors.
    """

    def __call__(
        self, bboxes1: Any, bboxes2: Any, mode: str = "iou", is_aligned: bool = False
    ) -> Tensor:
        overlaps = super().__call__
        if is_aligned or len(bboxes1) * len(bboxes2) <= _MAX_PAIRS:
            return overlaps(bboxes1, bboxes2, mode, is_aligned)
        chunks = bboxes1.split(max(1, _MAX_PAIRS // len(bboxes2)))
        return torch.cat([overlaps(chunk, bboxes2, mode) for chunk in chunks])


def encode_mask(mask: rle.Rle | Tensor | np.ndarray) -> rle.Rle:
    if isinstance(mask, dict):
        return mask
    return rle.encode(torch.as_tensor(mask).cpu().numpy().astype(bool, copy=False))


def _paste_masks(
    head: FCNMaskHead,
    min_bytes: int,
    mask_preds: Tensor,
    bboxes: Tensor,
    labels: Tensor,
    **kwargs: Any,
) -> list[rle.Rle] | Tensor:
    """Paste the masks into the image. If they take ``min_bytes`` or more, return them as RLE."""
    paste = partial(FCNMaskHead._predict_by_feat_single, head, **kwargs)
    if len(bboxes) * math.prod(kwargs["img_meta"]["ori_shape"][:2]) < min_bytes:
        return paste(mask_preds, bboxes, labels)
    # Slices give views, which matters because mmdet rescales the boxes in place.
    rows = (slice(i, i + 1) for i in range(len(bboxes)))
    return [encode_mask(paste(mask_preds[r], bboxes[r], labels[r])[0]) for r in rows]


@contextmanager
def predict_rle_masks(model: nn.Module, min_bytes: int = 0) -> Iterator[None]:
    """Make the model's mask heads paste one mask at a time, and return RLE.

    mmdet pastes all of an image's masks into one array: 2.4 GB for 100 masks at 24 megapixels.
    Images whose masks take fewer than ``min_bytes`` still get that array.
    """
    modules = getattr(model, "roi_head", model).modules()  # Walking a backbone takes milliseconds.
    heads: list[FCNMaskHead] = [module for module in modules if type(module) is FCNMaskHead]
    if hasattr(model, "panoptic_fusion_head"):  # It reads the array of masks.
        heads = []
    for head in heads:
        head._predict_by_feat_single = partial(_paste_masks, head, min_bytes)
    try:
        yield
    finally:
        for head in heads:
            del head._predict_by_feat_single


class LargeImagesHook(Hook):
    """Keeps large predicted masks as RLE during validation and testing, to save memory."""

    def __init__(self) -> None:
        self._patches = ExitStack()

    def before_val_epoch(self, runner: Runner) -> None:
        self._patch(runner, runner.val_evaluator)

    def before_test_epoch(self, runner: Runner) -> None:
        self._patch(runner, runner.test_evaluator)

    def _patch(self, runner: Runner, evaluator: Evaluator) -> None:
        self._patches.close()
        # Visualisation hooks and other metrics cannot read RLE.
        is_drawn = any(getattr(hook, "draw", False) is True for hook in runner.hooks)
        if not is_drawn and all(isinstance(metric, CocoMetric) for metric in evaluator.metrics):
            self._patches.enter_context(predict_rle_masks(runner.model, MAX_BITMAP_BYTES))

    def after_val_epoch(self, runner: Runner, metrics: object = None) -> None:
        self._patches.close()

    after_test_epoch = after_val_epoch
