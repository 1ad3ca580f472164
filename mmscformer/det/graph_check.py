"""Compares a detector's graph with mmdet's own prediction."""

from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from pycocotools import mask as mask_utils

from ..deploy.onnx_graph import onnxruntime_session
from ..errors import ExportError
from ..extras import require
from ..results.pasting import pasted_mask
from .large_pictures import masks_as_run_lengths

_PIXELS, _SCORE, _MASK_OVERLAP = 0.1, 1e-3, 0.9
_AGREEING = 0.9  # Nearly equal scores may sort either way, and then NMS keeps other boxes.


def check_graph(graph: bytes, model: Any, pixels: np.ndarray) -> float:
    """Also with no least score: a trained model finds nothing in a made-up picture."""
    cfg = model.roi_head.test_cfg
    error, floor = _compare(graph, model, pixels), cfg.score_thr
    try:
        cfg.score_thr = 0.0
        return max(error, _compare(_without_floor(graph), model, pixels))
    finally:
        cfg.score_thr = floor


def _without_floor(graph: bytes) -> bytes:
    onnx = require("onnx")
    model = onnx.load_from_string(graph)
    last = [node for node in model.graph.node if node.op_type == "NonMaxSuppression"][-1]
    last.input[4] = "no_floor"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1, "f"), "no_floor"))
    return model.SerializeToString()


def _compare(graph: bytes, model: Any, pixels: np.ndarray) -> float:
    size = pixels.shape[2], pixels.shape[3]
    boxes, scores, labels, *masks = onnxruntime_session(graph)(pixels)
    sample = DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0)))
    batch = {"inputs": list(torch.from_numpy(pixels).flip(1)), "data_samples": [sample]}
    with masks_as_run_lengths(model):
        expected = model.test_step(batch)[0].pred_instances
    errors = []
    for number, box in enumerate(expected.bboxes.numpy()):
        off = np.abs(scores - float(expected.scores[number]))
        is_same = (labels == int(expected.labels[number])) & (off < _SCORE)
        for twin in np.flatnonzero(is_same & (np.abs(boxes - box).max(1) < _PIXELS)):
            if masks:
                threshold = model.roi_head.test_cfg.mask_thr_binary
                pair = expected.masks[number], pasted_mask(masks[0][twin], box, size, threshold)
                both, either = (mask_utils.area(mask_utils.merge(pair, each)) for each in (1, 0))
                if both + 2 < _MASK_OVERLAP * either:
                    continue
            errors.append(float(off[twin] / scores[twin]))
            break
    if len(errors) < int(_AGREEING * max(len(scores), len(expected))):
        raise ExportError(
            f"ONNX Runtime finds {len(scores)} objects and PyTorch {len(expected)}, of which "
            f"{len(errors)} agree"
        )
    return max(errors, default=0.0)
