"""Traceable one-stage detectors and DETRs. Each head decodes its boxes with its own code."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from mmdet.models.dense_heads import RPNHead, TOODHead, YOLOV3Head
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.structures import DetDataSample
from torch import Tensor

from .common import NonMaxSuppression, TraceableDetector, is_plain_nms, top_indices

_NO_LIMIT = 100_000
# They give no labels, call a deformable conv, and filter by objectness, in that order.
_UNTRACEABLE_HEADS = (RPNHead, TOODHead, YOLOV3Head)


def unsupported_parts(model: Any) -> Iterator[str]:
    head = model.bbox_head
    is_dense = isinstance(head, BaseDenseHead) and hasattr(head, "prior_generator")
    if not is_dense or isinstance(head, _UNTRACEABLE_HEADS):
        yield f"{type(head).__name__} as its bbox_head"
    elif "Ins" in type(head).__name__ or getattr(head, "with_score_voting", False):
        yield f"{type(head).__name__}'s own post-processing"
    elif not is_plain_nms(head.test_cfg.nms, "class_agnostic"):
        yield f"nms={dict(head.test_cfg.nms)}"


class DenseDetector(TraceableDetector):
    """Runs the head's ``predict_by_feat``, with traceable steps in place of mmdet's shared ones.

    A candidate that mmdet would drop gets a score of 0 instead, so that no tensor is ever empty.
    """

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        head = self.detector.bbox_head
        maps, size = self.features_and_size(x)
        cfg = copy.deepcopy(head.test_cfg)
        cfg.score_thr = -1
        if type(head)._bbox_post_process is not BaseDenseHead._bbox_post_process:  # As in YOLOX.
            cfg.update(max_per_img=_NO_LIMIT, min_bbox_size=-1)
        self._is_thresholded = False
        with self._traceable_steps(head, size):
            metainfo = dict(img_shape=(size[1], size[0]))
            (results,) = head.predict_by_feat(*head(maps), batch_img_metas=[metainfo], cfg=cfg)
        boxes, scores, labels = results.bboxes, results.scores, results.labels
        if not self._is_thresholded:
            scores = scores * (scores > self.min_score)
        if "score_factors" in results:
            scores = scores * results.score_factors
        if cfg.get("min_bbox_size", -1) >= 0:
            scores = scores * ((boxes[:, 2:] - boxes[:, :2]).min(1)[0] > cfg.min_bbox_size)
        # Moving each class's boxes to a place of their own keeps the classes apart in NMS.
        offsets = 0 if cfg.nms.get("class_agnostic") else labels[:, None] * (boxes.max() + 1)
        limits = cfg.get("max_per_img", _NO_LIMIT), cfg.nms.iou_threshold, torch.zeros(1)
        kept = NonMaxSuppression.apply((boxes + offsets)[None], scores[None, None], *limits)[:, 2]
        return boxes[kept], scores[kept], labels[kept]

    @contextmanager
    def _traceable_steps(self, head: Any, size: Tensor) -> Iterator[None]:
        with ExitStack() as patches:
            for module in {sys.modules[cls.__module__] for cls in type(head).__mro__}:
                if hasattr(module, "filter_scores_and_topk"):
                    patches.enter_context(patch.object(module, "filter_scores_and_topk", self._top))
            patches.enter_context(
                patch.object(head, "_bbox_post_process", lambda results, **options: results)
            )
            if hasattr(head, "bbox_coder"):
                decode = partial(_decode_and_clip, head.bbox_coder, head.bbox_coder.decode, size)
                patches.enter_context(patch.object(head.bbox_coder, "decode", decode))
            yield

    def _top(
        self, scores: Tensor, score_thr: float, topk: int, results: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
        """Take the best of (priors, classes) scores, as mmdet's ``filter_scores_and_topk`` does."""
        self._is_thresholded = True
        indices = top_indices(scores.reshape(-1), topk)
        rows = indices // scores.shape[1]
        best = scores.reshape(-1)[indices]
        kept = {name: values[rows] for name, values in results.items()}
        return best * (best > self.min_score), indices - rows * scores.shape[1], rows, kept


def _decode_and_clip(
    coder: Any, decode: Any, size: Tensor, *arguments: Any, max_shape: object = None
) -> Tensor:
    """While it is traced, mmdet's own clipping imports a module that no longer exists."""
    boxes = decode(*arguments)
    if max_shape is None or not getattr(coder, "clip_border", True):
        return boxes
    return torch.minimum(F.relu(boxes), size)


class Detr(TraceableDetector):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        maps, size = self.features_and_size(x)
        # In an image of one pixel without padding, the boxes come out as fractions.
        samples = [DetDataSample(metainfo=dict(img_shape=(1, 1), batch_input_shape=(1, 1)))]
        states = self.detector.forward_transformer(maps, samples)
        head = self.detector.bbox_head
        (results,) = head.predict(**states, rescale=False, batch_data_samples=samples)
        return results.bboxes.clamp(0, 1) * size, results.scores, results.labels
