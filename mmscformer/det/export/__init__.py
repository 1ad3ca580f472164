"""Exports detectors to ONNX, and checks the result."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch
from mmdet.models.detectors import DetectionTransformer, SingleStageDetector
from mmdet.structures import DetDataSample
from pycocotools import mask as mask_utils
from torch import nn

from ...data.predictions import paste_mask
from ...errors import ConfigError, ExportError
from ...extras import require
from ...inference.onnx_export import onnxruntime_session
from ..models import predict_rle_masks
from . import one_stage, two_stage
from .common import MIN_SCORE, TraceableDetector, compiled_ops

# How closely a detection of ONNX Runtime must match one of PyTorch.
_BOX_TOLERANCE = 0.1  # In pixels, plus a thousandth of the box's side.
_SCORE_TOLERANCE = 1e-3
_MIN_MASK_IOU = 0.9
_MIN_COMPARED_SCORE = 1e-5  # ONNX Runtime's sigmoid is off by 1e-7, and rounds lower ones to 0.
# Some may differ: nearly equal scores can sort either way, and NMS then keeps other boxes.
_MIN_MATCHED_FRACTION = 0.9


def _traceable_class(model: Any) -> tuple[type[TraceableDetector], Iterable[str]]:
    """Return the class that would trace the model, and the parts that it cannot trace."""
    if isinstance(model, DetectionTransformer):
        return one_stage.Detr, ()
    if isinstance(model, SingleStageDetector) and model.with_bbox:
        return one_stage.DenseDetector, one_stage.unsupported_parts(model)
    return two_stage.TwoStageDetector, two_stage.unsupported_parts(model)


def _test_cfg(model: Any) -> Any:
    return (model.roi_head if hasattr(model, "roi_head") else model.bbox_head).test_cfg


def export_module(model: Any) -> tuple[nn.Module, list[str]]:
    """Return a traceable version of the detector, and the names of its outputs."""
    traceable, parts = _traceable_class(model)
    unsupported = next(chain(parts, compiled_ops(model)), None)
    preprocessor = type(model.data_preprocessor).__name__
    if not unsupported and preprocessor != "DetDataPreprocessor":
        unsupported = preprocessor
    if unsupported:
        kind = type(model).__name__
        description = kind if unsupported == kind else f"{kind} with {unsupported}"
        raise ConfigError(
            f"A whole {description} cannot be exported. One-stage detectors, DETRs and plain "
            "Faster and Mask R-CNN can. Add --backbone for its feature maps, or export to a .pth "
            "file."
        )
    outputs = ["boxes", "scores", "labels"]
    if model.with_mask:
        outputs.append("masks")
    return traceable(model, _test_cfg(model)), outputs


def export_metadata(model: Any) -> dict[str, Any]:
    cfg = _test_cfg(model)
    metadata = {"least_score": cfg.get("score_thr", 0), "most_objects": cfg.get("max_per_img", -1)}
    return metadata | ({"mask_threshold": cfg.mask_thr_binary} if model.with_mask else {})


def check_graph(graph: bytes, model: Any, pixels: np.ndarray) -> float:
    """Compare the graph with the model, and return the largest relative error of a score.

    A trained model finds nothing in a dummy image, so they are also compared with no minimum score.
    """
    error = _compare(graph, model, pixels)
    cfg = _test_cfg(model)
    min_score = cfg.get("score_thr")
    if not min_score:
        return error
    try:
        cfg.score_thr = 0.0
        return max(error, _compare(_without_min_score(graph), model, pixels))
    finally:
        cfg.score_thr = min_score


def _without_min_score(graph: bytes) -> bytes:
    onnx = require("onnx")
    model = onnx.load_from_string(graph)
    for tensor in model.graph.initializer:
        if tensor.name.endswith(MIN_SCORE):
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.zeros(1, np.float32), tensor.name))
    return model.SerializeToString()


def _compare(graph: bytes, model: Any, pixels: np.ndarray) -> float:
    size = pixels.shape[2], pixels.shape[3]
    boxes, scores, labels, *masks = onnxruntime_session(graph)(pixels)
    sample = DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0)))
    batch = {"inputs": list(torch.from_numpy(pixels).flip(1)), "data_samples": [sample]}
    with predict_rle_masks(model):
        expected = model.test_step(batch)[0].pred_instances
    errors = []
    is_compared = (expected.scores > _MIN_COMPARED_SCORE).numpy()
    counts = int((scores > _MIN_COMPARED_SCORE).sum()), int(is_compared.sum())
    for i in np.flatnonzero(is_compared):
        box = expected.bboxes[i].numpy()
        score_errors = np.abs(scores - float(expected.scores[i]))
        is_match = (labels == int(expected.labels[i])) & (score_errors < _SCORE_TOLERANCE)
        tolerance = _BOX_TOLERANCE + (box[2:] - box[:2]).max() / 1000
        for j in np.flatnonzero(is_match & (np.abs(boxes - box).max(1) < tolerance)):
            if masks:
                threshold = model.roi_head.test_cfg.mask_thr_binary
                pair = expected.masks[i], paste_mask(masks[0][j], box, size, threshold)
                intersection = mask_utils.area(mask_utils.merge(pair, intersect=1))
                union = mask_utils.area(mask_utils.merge(pair, intersect=0))
                if intersection + 2 < _MIN_MASK_IOU * union:  # Tiny masks get 2 pixels of slack.
                    continue
            errors.append(float(score_errors[j] / scores[j]))
            break
    if len(errors) < int(_MIN_MATCHED_FRACTION * max(counts)):
        raise ExportError(
            f"ONNX Runtime finds {counts[0]} objects and PyTorch {counts[1]}, of which "
            f"{len(errors)} agree"
        )
    return max(errors, default=0.0)
