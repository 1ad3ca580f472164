"""Exports Faster R-CNN and Mask R-CNN to ONNX, and checks the result."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from pycocotools import mask as mask_utils
from torch import Tensor, nn

from ..data.predictions import paste_mask
from ..errors import ConfigError, ExportError
from ..extras import require
from ..inference.onnx_export import onnxruntime_session
from .models import predict_rle_masks

_MAX_LOG_SCALE = math.log(1000 / 16)  # mmdet's limit on a box's width and height deltas.
_EXTRACTORS = ("SingleRoIExtractor", "Float32RoIExtractor")
_SUPPORTED_TYPES = {
    "": ("FasterRCNN", "MaskRCNN"),
    "data_preprocessor": ("DetDataPreprocessor",),
    "rpn_head": ("RPNHead",),
    "rpn_head.prior_generator": ("AnchorGenerator",),
    "rpn_head.bbox_coder": ("DeltaXYWHBBoxCoder",),
    "roi_head": ("StandardRoIHead",),
    "roi_head.shared_head": ("NoneType",),
    "roi_head.bbox_roi_extractor": _EXTRACTORS,
    "roi_head.bbox_head": ("Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead", "ConvFCBBoxHead"),
    "roi_head.bbox_head.bbox_coder": ("DeltaXYWHBBoxCoder",),
    "roi_head.mask_roi_extractor": (*_EXTRACTORS, "NoneType"),
    "roi_head.mask_head": ("FCNMaskHead", "NoneType"),
}
# How closely a detection of ONNX Runtime must match one of PyTorch.
_BOX_TOLERANCE = 0.1  # In pixels.
_SCORE_TOLERANCE = 1e-3
_MIN_MASK_IOU = 0.9
# Some may differ: nearly equal scores can sort either way, and NMS then keeps other boxes.
_MIN_MATCHED_FRACTION = 0.9


class _RoiAlign(torch.autograd.Function):
    """ONNX's RoiAlign on one image's feature map, with the settings of the mmcv ``layer``."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, boxes: Tensor, zeros: Tensor, layer: Any) -> Tensor:
        settings = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
        return require("torchvision.ops").roi_align(features, [boxes], *settings)

    @staticmethod
    def symbolic(graph: Any, features: Any, boxes: Any, zeros: Any, layer: Any) -> Any:
        return graph.op(
            "RoiAlign",
            features,
            boxes,
            zeros,
            output_height_i=layer.output_size[0],
            output_width_i=layer.output_size[1],
            spatial_scale_f=layer.spatial_scale,
            sampling_ratio_i=layer.sampling_ratio,
            coordinate_transformation_mode_s="half_pixel" if layer.aligned else "output_half_pixel",
        )


class _NonMaxSuppression(torch.autograd.Function):
    """Maps (groups, N, 4) boxes and (groups, 1, N) scores to rows of (group, 0, index)."""

    @staticmethod
    def forward(
        ctx: Any,
        boxes: Tensor,
        scores: Tensor,
        max_count: int,
        iou_threshold: float,
        min_score: float | None,
    ) -> Tensor:
        rows = []
        for group, (group_boxes, (score,)) in enumerate(zip(boxes, scores, strict=True)):
            kept = require("torchvision.ops").nms(group_boxes, score, iou_threshold)[:max_count]
            rows += [
                (group, 0, i) for i in kept.tolist() if min_score is None or score[i] > min_score
            ]
        return torch.tensor(rows, dtype=torch.long).view(-1, 3)

    @staticmethod
    def symbolic(
        graph: Any,
        boxes: Any,
        scores: Any,
        max_count: int,
        iou_threshold: float,
        min_score: float | None,
    ) -> Any:
        values = [max_count, float(iou_threshold)]
        if min_score is not None:
            values.append(float(min_score))
        constants = (graph.op("Constant", value_t=torch.tensor([value])) for value in values)
        return graph.op("NonMaxSuppression", boxes, scores, *constants)


def _top_indices(scores: Tensor, max_count: int) -> Tensor:
    """Return the indices of the highest scores, best first. ``scores`` may be empty."""
    count = torch.as_tensor(scores.shape[0])
    count = count.clamp(max=max_count) if max_count > 0 else count
    # Add a dummy score that sorts last, because not every runtime supports TopK with k = 0.
    return torch.cat([scores, scores.new_full([1], -3.0)]).topk(count + 1)[1][:-1]  # type: ignore[arg-type]


def _decode_boxes(coder: Any, priors: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
    deltas = deltas * deltas.new_tensor(coder.stds) + deltas.new_tensor(coder.means)
    sides = priors[..., 2:] - priors[..., :2]
    centres = (priors[..., :2] + priors[..., 2:]) * 0.5 + sides * deltas[..., :2]
    halves = sides * deltas[..., 2:].clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp() * 0.5
    boxes = torch.cat([centres - halves, centres + halves], -1)
    return torch.minimum(boxes.clamp(min=0), size) if coder.clip_border else boxes


def _anchors(generator: Any, level: int, indices: Tensor, width: Tensor) -> Tensor:
    """Return only the anchors at ``indices`` of a level's flattened scores."""
    base = generator.base_anchors[level]
    x_step, y_step = generator.strides[level]
    cells = indices // len(base)
    rows = cells // width
    x, y = (cells - rows * width) * x_step, rows * y_step
    return base[indices - cells * len(base)] + torch.stack([x, y, x, y], 1).float()


def _run_roi_head(
    head: Callable[[Tensor], Sequence[Tensor]], extractor: Any, maps: Sequence[Tensor], rois: Tensor
) -> list[Tensor]:
    """Return a head's outputs per RoI. Every level gets a dummy RoI, so that no tensor is empty."""
    count = len(extractor.roi_layers)
    sides = rois[:, 2:] - rois[:, :2]
    sizes = (sides[:, 0] * sides[:, 1]).sqrt() / extractor.finest_scale + 1e-6
    levels = (sizes[:, None] >= 2.0 ** torch.arange(1, count)).long().sum(1)
    levels = torch.cat([levels, torch.arange(count)])
    padded = torch.cat([rois, rois.new_tensor([[0, 0, 8, 8]] * count)])
    chosen = [(levels == level).nonzero()[:, 0] for level in range(count)]
    pooled = [
        _RoiAlign.apply(features, padded[indices], indices * 0, layer)
        for features, indices, layer in zip(maps, chosen, extractor.roi_layers, strict=False)
    ]
    order = torch.cat(chosen)
    indices = order.scatter(0, order, torch.arange(order.shape[0]))[:-count]
    return [output[indices] for output in head(torch.cat(pooled))]


class _TwoStageDetector(nn.Module):
    """A traceable version of the detector's test-time forward pass, for one image."""

    outputs_detections = True

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        roi_head, preprocessor = self.detector.roi_head, self.detector.data_preprocessor
        height, width = map(torch.as_tensor, x.shape[2:])
        step = preprocessor.pad_size_divisor
        right, below = ((side + step - 1) // step * step - side for side in (width, height))
        x = F.pad(x, (0, right, 0, below), value=preprocessor.pad_value)
        maps = self.detector.extract_feat(x)
        size = torch.stack([width, height] * 2).float()
        boxes, scores, labels = self._detections(maps, self._proposals(maps, size), size)
        if not roi_head.with_mask:
            return boxes, scores, labels
        (masks,) = _run_roi_head(
            lambda x: [roi_head.mask_head(x)], roi_head.mask_roi_extractor, maps, boxes
        )
        rows = torch.arange(labels.shape[0]) * masks.shape[1]
        if not roi_head.mask_head.class_agnostic:
            rows = rows + labels
        return boxes, scores, labels, masks.flatten(0, 1)[rows].sigmoid()

    def _proposals(self, maps: Sequence[Tensor], size: Tensor) -> Tensor:
        head, cfg = self.detector.rpn_head, self.detector.rpn_head.test_cfg
        all_boxes, all_scores = [], []
        for level, (logits, deltas) in enumerate(zip(*head(maps), strict=True)):
            scores = logits.permute(0, 2, 3, 1).reshape(-1, head.cls_out_channels)
            scores = (scores.sigmoid() if head.use_sigmoid_cls else scores.softmax(1))[:, 0]
            indices = _top_indices(scores, cfg.get("nms_pre", -1))
            anchors = _anchors(head.prior_generator, level, indices, logits.shape[3])
            deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)[indices]
            boxes = _decode_boxes(head.bbox_coder, anchors, deltas, size)
            is_large = (boxes[:, 2:] - boxes[:, :2]).min(1)[0] > cfg.get("min_bbox_size", -1)
            scores = scores[indices].masked_fill(~is_large, -2.0)
            limits = cfg.max_per_img, cfg.nms.iou_threshold, -1.0
            kept = _NonMaxSuppression.apply(boxes[None], scores[None, None], *limits)[:, 2]
            all_boxes.append(boxes[kept])
            all_scores.append(scores[kept])
        return torch.cat(all_boxes)[_top_indices(torch.cat(all_scores), cfg.max_per_img)]

    def _detections(
        self, maps: Sequence[Tensor], proposals: Tensor, size: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        roi_head = self.detector.roi_head
        head, cfg = roi_head.bbox_head, roi_head.test_cfg
        dummy = proposals.new_tensor([[0, 0, 8, 8]])  # In case there is no proposal. It scores -1.
        rois = torch.cat([proposals, dummy])
        logits, deltas = _run_roi_head(head, roi_head.bbox_roi_extractor, maps, rois)
        scores = F.pad(logits.softmax(1)[:-1, :-1], (0, 0, 0, 1), value=-1.0).T
        deltas = deltas.reshape(-1, 1 if head.reg_class_agnostic else head.num_classes, 4)
        boxes = _decode_boxes(head.bbox_coder, rois, deltas.transpose(0, 1), size)
        boxes = boxes.expand(head.num_classes, -1, -1)
        max_count = cfg.max_per_img
        if max_count <= 0:
            max_count = self.detector.rpn_head.test_cfg.max_per_img
        limits = max_count, cfg.nms.iou_threshold, max(0, cfg.score_thr)
        groups = 1 if cfg.nms.get("class_agnostic") else head.num_classes
        grouped = boxes.reshape(groups, -1, 4), scores.reshape(groups, 1, -1)
        kept = _NonMaxSuppression.apply(*grouped, *limits)
        indices = kept[:, 0] * rois.shape[0] + kept[:, 2]
        scores = scores.reshape(-1)[indices]
        best = _top_indices(scores, cfg.max_per_img)
        return boxes.reshape(-1, 4)[indices[best]], scores[best], indices[best] // rois.shape[0]


def _unsupported_parts(model: Any) -> Iterator[str]:
    for path, kinds in _SUPPORTED_TYPES.items():
        part = model
        for name in filter(None, path.split(".")):
            part = getattr(part, name, None)
        kind = type(part).__name__
        if kind not in kinds:
            yield f"{kind} as its {path}" if path else kind
    for name, module in model.named_modules():
        is_op = type(module).__module__.startswith("mmcv.ops")
        if is_op and getattr(module, "pool_mode", "") != "avg":
            yield f"{type(module).__name__} in its {name}"
    for stage in ("rpn", "rcnn"):
        nms = model.test_cfg[stage].nms
        known = {"type", "iou_threshold", "split_thr"}
        if stage == "rcnn":
            known.add("class_agnostic")
        if nms.get("type", "nms") != "nms" or set(nms) - known:
            yield f"{stage}.nms={dict(nms)}"
    head = model.roi_head.bbox_head
    if head.custom_cls_channels:
        yield f"{type(head.loss_cls).__name__} for its classes"
    if head.bbox_coder.add_ctr_clamp or model.rpn_head.bbox_coder.add_ctr_clamp:
        yield "add_ctr_clamp"


def export_module(model: nn.Module) -> tuple[nn.Module, list[str]]:
    """Return a traceable version of the detector, and the names of its outputs."""
    unsupported = next(_unsupported_parts(model), None)
    if unsupported:
        kind = type(model).__name__
        description = kind if unsupported == kind else f"{kind} with {unsupported}"
        raise ConfigError(
            f"A whole {description} cannot be exported: the only supported detectors are plain "
            "Faster R-CNN and Mask R-CNN. Add --backbone for its feature maps, or export to a .pth "
            "file."
        )
    outputs = ["boxes", "scores", "labels"]
    if model.with_mask:
        outputs.append("masks")
    return _TwoStageDetector(model), outputs


def export_metadata(model: Any) -> dict[str, Any]:
    cfg = model.roi_head.test_cfg
    metadata = {"least_score": cfg.score_thr, "most_objects": cfg.max_per_img}
    return metadata | ({"mask_threshold": cfg.mask_thr_binary} if model.with_mask else {})


def check_graph(graph: bytes, model: Any, pixels: np.ndarray) -> float:
    """Compare the graph with the model, and return the largest relative error of a score.

    A trained model finds nothing in a dummy image, so they are also compared with no minimum score.
    """
    error = _compare(graph, model, pixels)
    cfg = model.roi_head.test_cfg
    min_score = cfg.score_thr
    try:
        cfg.score_thr = 0.0
        return max(error, _compare(_without_min_score(graph), model, pixels))
    finally:
        cfg.score_thr = min_score


def _without_min_score(graph: bytes) -> bytes:
    onnx = require("onnx")
    model = onnx.load_from_string(graph)
    last = [node for node in model.graph.node if node.op_type == "NonMaxSuppression"][-1]
    zero = onnx.numpy_helper.from_array(np.zeros(1, np.float32), "zero_min_score")
    model.graph.initializer.append(zero)
    last.input[4] = zero.name
    return model.SerializeToString()


def _compare(graph: bytes, model: Any, pixels: np.ndarray) -> float:
    size = pixels.shape[2], pixels.shape[3]
    boxes, scores, labels, *masks = onnxruntime_session(graph)(pixels)
    sample = DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0)))
    batch = {"inputs": list(torch.from_numpy(pixels).flip(1)), "data_samples": [sample]}
    with predict_rle_masks(model):
        expected = model.test_step(batch)[0].pred_instances
    errors = []
    for i, box in enumerate(expected.bboxes.numpy()):
        score_errors = np.abs(scores - float(expected.scores[i]))
        is_match = (labels == int(expected.labels[i])) & (score_errors < _SCORE_TOLERANCE)
        for j in np.flatnonzero(is_match & (np.abs(boxes - box).max(1) < _BOX_TOLERANCE)):
            if masks:
                threshold = model.roi_head.test_cfg.mask_thr_binary
                pair = expected.masks[i], paste_mask(masks[0][j], box, size, threshold)
                intersection = mask_utils.area(mask_utils.merge(pair, intersect=1))
                union = mask_utils.area(mask_utils.merge(pair, intersect=0))
                if intersection + 2 < _MIN_MASK_IOU * union:  # Tiny masks get 2 pixels of slack.
                    continue
            errors.append(float(score_errors[j] / scores[j]))
            break
    if len(errors) < int(_MIN_MATCHED_FRACTION * max(len(scores), len(expected))):
        raise ExportError(
            f"ONNX Runtime finds {len(scores)} objects and PyTorch {len(expected)}, of which "
            f"{len(errors)} agree"
        )
    return max(errors, default=0.0)
