"""RoIAlign and NMS, as ONNX's own operators under a trace."""

from typing import Any

import torch
from torch import Tensor

from ..extras import require


class RoiAlign(torch.autograd.Function):
    """Of one picture's map, with mmcv's ``RoIAlign`` as ``layer``."""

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
