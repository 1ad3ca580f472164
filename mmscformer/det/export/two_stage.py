"""A traceable Faster R-CNN and Mask R-CNN."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...extras import require
from .common import NonMaxSuppression, TraceableDetector, is_plain_nms, top_indices

_MAX_LOG_SCALE = math.log(1000 / 16)  # mmdet's limit on a box's width and height deltas.
_EXTRACTORS = ("SingleRoIExtractor", "Float32RoIExtractor")
_SUPPORTED_TYPES = {
    "": ("FasterRCNN", "MaskRCNN"),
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


class TwoStageDetector(TraceableDetector):
    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        roi_head = self.detector.roi_head
        maps, size = self.features_and_size(x)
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
            indices = top_indices(scores, cfg.get("nms_pre", -1))
            anchors = _anchors(head.prior_generator, level, indices, logits.shape[3])
            deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)[indices]
            boxes = _decode_boxes(head.bbox_coder, anchors, deltas, size)
            is_large = (boxes[:, 2:] - boxes[:, :2]).min(1)[0] > cfg.get("min_bbox_size", -1)
            scores = scores[indices].masked_fill(~is_large, 0)
            limits = cfg.max_per_img, cfg.nms.iou_threshold, torch.zeros(1)
            kept = NonMaxSuppression.apply(boxes[None], scores[None, None], *limits)[:, 2]
            all_boxes.append(boxes[kept])
            all_scores.append(scores[kept])
        return torch.cat(all_boxes)[top_indices(torch.cat(all_scores), cfg.max_per_img)]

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
        limits = max_count, cfg.nms.iou_threshold, self.min_score
        groups = 1 if cfg.nms.get("class_agnostic") else head.num_classes
        grouped = boxes.reshape(groups, -1, 4), scores.reshape(groups, 1, -1)
        kept = NonMaxSuppression.apply(*grouped, *limits)
        indices = kept[:, 0] * rois.shape[0] + kept[:, 2]
        scores = scores.reshape(-1)[indices]
        best = top_indices(scores, cfg.max_per_img)
        return boxes.reshape(-1, 4)[indices[best]], scores[best], indices[best] // rois.shape[0]


def unsupported_parts(model: Any) -> Iterator[str]:
    for path, kinds in _SUPPORTED_TYPES.items():
        part = model
        for name in filter(None, path.split(".")):
            part = getattr(part, name, None)
        kind = type(part).__name__
        if kind not in kinds:
            yield f"{kind} as its {path}" if path else kind
    for stage, allowed in (("rpn", ()), ("rcnn", ("class_agnostic",))):
        nms = model.test_cfg[stage].nms
        if not is_plain_nms(nms, *allowed):
            yield f"{stage}.nms={dict(nms)}"
    head = model.roi_head.bbox_head
    if head.custom_cls_channels:
        yield f"{type(head.loss_cls).__name__} for its classes"
    if head.bbox_coder.add_ctr_clamp or model.rpn_head.bbox_coder.add_ctr_clamp:
        yield "add_ctr_clamp"
