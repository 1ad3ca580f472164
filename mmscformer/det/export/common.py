"""What the traceable versions of all detectors share."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...extras import require

MIN_SCORE = "min_score"  # A buffer, so that the graph holds it under this name.


class TraceableDetector(nn.Module):
    """A detector's test-time forward pass for one image. It returns boxes, scores and labels."""

    outputs_detections = True
    min_score: Tensor

    def __init__(self, detector: Any, test_cfg: Any) -> None:
        super().__init__()
        self.detector = detector
        self.register_buffer(MIN_SCORE, torch.tensor([max(0.0, test_cfg.get("score_thr", 0))]))

    def features_and_size(self, x: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """Return the padded image's feature maps, and its (width, height) twice, to clip boxes."""
        preprocessor = self.detector.data_preprocessor
        height, width = map(torch.as_tensor, x.shape[2:])
        step = preprocessor.pad_size_divisor
        right, below = ((side + step - 1) // step * step - side for side in (width, height))
        x = F.pad(x, (0, right, 0, below), value=preprocessor.pad_value)
        return self.detector.extract_feat(x), torch.stack([width, height] * 2).float()


def compiled_ops(model: nn.Module) -> Iterator[str]:
    """Yield the layers that ONNX has no operator for."""
    for name, module in model.named_modules():
        is_op = type(module).__module__.startswith("mmcv.ops")
        has_formula = type(module).__module__.endswith("multi_scale_deform_attn")
        if is_op and not has_formula and getattr(module, "pool_mode", "") != "avg":
            yield f"{type(module).__name__} in its {name}"


def is_plain_nms(nms: Any, *allowed: str) -> bool:
    known = {"type", "iou_threshold", "split_thr", *allowed}
    return nms.get("type", "nms") == "nms" and set(nms) <= known


class NonMaxSuppression(torch.autograd.Function):
    """Maps (groups, N, 4) boxes and (groups, 1, N) scores to rows of (group, 0, index)."""

    @staticmethod
    def forward(
        ctx: Any,
        boxes: Tensor,
        scores: Tensor,
        max_count: int,
        iou_threshold: float,
        min_score: Tensor,
    ) -> Tensor:
        rows = []
        for group, (group_boxes, (score,)) in enumerate(zip(boxes, scores, strict=True)):
            kept = require("torchvision.ops").nms(group_boxes, score, iou_threshold)[:max_count]
            rows += [(group, 0, i) for i in kept.tolist() if score[i] > min_score]
        return torch.tensor(rows, dtype=torch.long).view(-1, 3)

    @staticmethod
    def symbolic(
        graph: Any,
        boxes: Any,
        scores: Any,
        max_count: int,
        iou_threshold: float,
        min_score: Any,
    ) -> Any:
        values = [max_count, float(iou_threshold)]
        constants = (graph.op("Constant", value_t=torch.tensor([value])) for value in values)
        return graph.op("NonMaxSuppression", boxes, scores, *constants, min_score)


def top_indices(scores: Tensor, max_count: int) -> Tensor:
    """Return the indices of the highest scores, best first. ``scores`` may be empty."""
    count = torch.as_tensor(scores.shape[0])
    count = count.clamp(max=max_count) if max_count > 0 else count
    # Add a dummy score that sorts last, because not every runtime supports TopK with k = 0.
    return torch.cat([scores, scores.new_full([1], -3.0)]).topk(count + 1)[1][:-1]  # type: ignore[arg-type]
