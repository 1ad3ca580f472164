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

from ..data.predictions import pasted_mask
from ..errors import ConfigError, ExportError
from ..extras import require
from ..inference.onnx_export import onnxruntime_session
from .models import masks_as_run_lengths

_LARGEST_LOG_STRETCH = math.log(1000 / 16)
_EXTRACTORS = ("SingleRoIExtractor", "Float32RoIExtractor")
_PARTS = {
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
_PIXELS, _SCORE, _MASK_OVERLAP = 0.1, 1e-3, 0.9
_AGREEING = 0.9  # Nearly equal scores may sort either way, and then NMS keeps other boxes.


class RoiAlign(torch.autograd.Function):
    """Of one image's map, with mmcv's ``RoIAlign`` as ``layer``."""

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


class Suppression(torch.autograd.Function):
    """From (groups, N, 4) boxes and (groups, 1, N) scores to rows of (group, 0, index)."""

    @staticmethod
    def forward(
        ctx: Any, boxes: Tensor, scores: Tensor, most: int, overlap: float, floor: float | None
    ) -> Tensor:
        rows = []
        for group, (of_group, (score,)) in enumerate(zip(boxes, scores, strict=True)):
            kept = require("torchvision.ops").nms(of_group, score, overlap)[:most]
            rows += [(group, 0, i) for i in kept.tolist() if floor is None or score[i] > floor]
        return torch.tensor(rows, dtype=torch.long).view(-1, 3)

    @staticmethod
    def symbolic(
        graph: Any, boxes: Any, scores: Any, most: int, overlap: float, floor: float | None
    ) -> Any:
        values = [most, float(overlap), *([] if floor is None else [float(floor)])]
        constants = (graph.op("Constant", value_t=torch.tensor([each])) for each in values)
        return graph.op("NonMaxSuppression", boxes, scores, *constants)


def _best(scores: Tensor, most: int) -> Tensor:
    """The places of the highest, in order. There may be none."""
    count = torch.as_tensor(scores.shape[0])
    count = count.clamp(max=most) if most > 0 else count
    # One more, which sorts last: not every runtime takes the top none.
    return torch.cat([scores, scores.new_full([1], -3.0)]).topk(count + 1)[1][:-1]  # type: ignore[arg-type]


def _decoded(coder: Any, priors: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
    deltas = deltas * deltas.new_tensor(coder.stds) + deltas.new_tensor(coder.means)
    sides = priors[..., 2:] - priors[..., :2]
    centres = (priors[..., :2] + priors[..., 2:]) * 0.5 + sides * deltas[..., :2]
    halves = sides * deltas[..., 2:].clamp(-_LARGEST_LOG_STRETCH, _LARGEST_LOG_STRETCH).exp() * 0.5
    boxes = torch.cat([centres - halves, centres + halves], -1)
    return torch.minimum(boxes.clamp(min=0), size) if coder.clip_border else boxes


def _anchors(generator: Any, level: int, places: Tensor, width: Tensor) -> Tensor:
    """Only those at ``places`` in a level's flattened scores."""
    base, (x_step, y_step) = generator.base_anchors[level], generator.strides[level]
    cells = places // len(base)
    rows = cells // width
    x, y = (cells - rows * width) * x_step, rows * y_step
    return base[places - cells * len(base)] + torch.stack([x, y, x, y], 1).float()


def _on_rois(
    head: Callable[[Tensor], Sequence[Tensor]], extractor: Any, maps: Sequence[Tensor], rois: Tensor
) -> list[Tensor]:
    """A head's outputs for each RoI. Every level gets a spare one, so that no tensor is empty."""
    count = len(extractor.roi_layers)
    sides = rois[:, 2:] - rois[:, :2]
    sizes = (sides[:, 0] * sides[:, 1]).sqrt() / extractor.finest_scale + 1e-6
    levels = (sizes[:, None] >= 2.0 ** torch.arange(1, count)).long().sum(1)
    levels = torch.cat([levels, torch.arange(count)])
    padded = torch.cat([rois, rois.new_tensor([[0, 0, 8, 8]] * count)])
    chosen = [(levels == level).nonzero()[:, 0] for level in range(count)]
    pooled = [
        RoiAlign.apply(features, padded[places], places * 0, layer)
        for features, places, layer in zip(maps, chosen, extractor.roi_layers, strict=False)
    ]
    order = torch.cat(chosen)
    places = order.scatter(0, order, torch.arange(order.shape[0]))[:-count]
    return [each[places] for each in head(torch.cat(pooled))]


class _TwoStages(nn.Module):
    lists_objects = True

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        heads, preprocessor = self.detector.roi_head, self.detector.data_preprocessor
        height, width = map(torch.as_tensor, x.shape[2:])
        step = preprocessor.pad_size_divisor
        right, below = ((side + step - 1) // step * step - side for side in (width, height))
        x = F.pad(x, (0, right, 0, below), value=preprocessor.pad_value)
        maps, size = self.detector.extract_feat(x), torch.stack([width, height] * 2).float()
        boxes, scores, labels = self._detections(maps, self._proposals(maps, size), size)
        if not heads.with_mask:
            return boxes, scores, labels
        (masks,) = _on_rois(lambda x: [heads.mask_head(x)], heads.mask_roi_extractor, maps, boxes)
        rows = torch.arange(labels.shape[0]) * masks.shape[1]
        rows = rows if heads.mask_head.class_agnostic else rows + labels
        return boxes, scores, labels, masks.flatten(0, 1)[rows].sigmoid()

    def _proposals(self, maps: Sequence[Tensor], size: Tensor) -> Tensor:
        head, cfg = self.detector.rpn_head, self.detector.rpn_head.test_cfg
        all_boxes, all_scores = [], []
        for level, (logits, deltas) in enumerate(zip(*head(maps), strict=True)):
            scores = logits.permute(0, 2, 3, 1).reshape(-1, head.cls_out_channels)
            scores = (scores.sigmoid() if head.use_sigmoid_cls else scores.softmax(1))[:, 0]
            places = _best(scores, cfg.get("nms_pre", -1))
            anchors = _anchors(head.prior_generator, level, places, logits.shape[3])
            deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)[places]
            boxes = _decoded(head.bbox_coder, anchors, deltas, size)
            is_large = (boxes[:, 2:] - boxes[:, :2]).min(1)[0] > cfg.get("min_bbox_size", -1)
            scores = scores[places].masked_fill(~is_large, -2.0)
            limits = cfg.max_per_img, cfg.nms.iou_threshold, -1.0
            kept = Suppression.apply(boxes[None], scores[None, None], *limits)[:, 2]
            all_boxes.append(boxes[kept])
            all_scores.append(scores[kept])
        return torch.cat(all_boxes)[_best(torch.cat(all_scores), cfg.max_per_img)]

    def _detections(
        self, maps: Sequence[Tensor], proposals: Tensor, size: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.detector.roi_head
        head, cfg = heads.bbox_head, heads.test_cfg
        spare = proposals.new_tensor([[0, 0, 8, 8]])  # In case there is no other. It scores -1.
        rois = torch.cat([proposals, spare])
        logits, deltas = _on_rois(head, heads.bbox_roi_extractor, maps, rois)
        scores = F.pad(logits.softmax(1)[:-1, :-1], (0, 0, 0, 1), value=-1.0).T
        deltas = deltas.reshape(-1, 1 if head.reg_class_agnostic else head.num_classes, 4)
        boxes = _decoded(head.bbox_coder, rois, deltas.transpose(0, 1), size)
        boxes = boxes.expand(head.num_classes, -1, -1)
        most = (
            cfg.max_per_img if cfg.max_per_img > 0 else self.detector.rpn_head.test_cfg.max_per_img
        )
        limits = most, cfg.nms.iou_threshold, max(0, cfg.score_thr)
        groups = 1 if cfg.nms.get("class_agnostic") else head.num_classes
        grouped = boxes.reshape(groups, -1, 4), scores.reshape(groups, 1, -1)
        kept = Suppression.apply(*grouped, *limits)
        places = kept[:, 0] * rois.shape[0] + kept[:, 2]
        scores = scores.reshape(-1)[places]
        best = _best(scores, cfg.max_per_img)
        return boxes.reshape(-1, 4)[places[best]], scores[best], places[best] // rois.shape[0]


def _obstacles(model: Any) -> Iterator[str]:
    for place, kinds in _PARTS.items():
        part = model
        for name in filter(None, place.split(".")):
            part = getattr(part, name, None)
        if (kind := type(part).__name__) not in kinds:
            yield f"{kind} as its {place}" if place else kind
    for name, module in model.named_modules():
        is_op = type(module).__module__.startswith("mmcv.ops")
        if is_op and getattr(module, "pool_mode", "") != "avg":
            yield f"{type(module).__name__} in its {name}"
    for stage in ("rpn", "rcnn"):
        nms = model.test_cfg[stage].nms
        known = {"type", "iou_threshold", "split_thr", *["class_agnostic"] * (stage == "rcnn")}
        if nms.get("type", "nms") != "nms" or set(nms) - known:
            yield f"{stage}.nms={dict(nms)}"
    head = model.roi_head.bbox_head
    if head.custom_cls_channels:
        yield f"{type(head.loss_cls).__name__} for its classes"
    if head.bbox_coder.add_ctr_clamp or model.rpn_head.bbox_coder.add_ctr_clamp:
        yield "add_ctr_clamp"


def exportable(model: nn.Module) -> tuple[nn.Module, list[str]]:
    if obstacle := next(_obstacles(model), None):
        kind = type(model).__name__
        raise ConfigError(
            f"A whole {kind}{'' if obstacle == kind else f' with {obstacle}'} cannot be exported: "
            "of the detectors, only plain Faster R-CNN and Mask R-CNN can. Add --backbone for its "
            "feature maps, or export to a .pth file."
        )
    return _TwoStages(model), ["boxes", "scores", "labels", *["masks"] * bool(model.with_mask)]


def export_metadata(model: Any) -> dict[str, Any]:
    cfg = model.roi_head.test_cfg
    notes = {"least_score": cfg.score_thr, "most_objects": cfg.max_per_img}
    return notes | ({"mask_threshold": cfg.mask_thr_binary} if model.with_mask else {})


def check_graph(graph: bytes, model: Any, pixels: np.ndarray) -> float:
    """Also with no least score: a trained model finds nothing in a dummy image."""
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
