"""The overlaps of objects with anchors, with mmdet's values in less time and memory."""

from typing import Any

import torch
from mmdet.models.task_modules import BboxOverlaps2D
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

# A CPU wants them to stay in its cache, and a GPU wants few calls.
_PAIRS_AT_ONCE = {True: 2**17, False: 2**21}
_LEAST_AREA = 1e-6


class OverlapsByRows(BboxOverlaps2D):
    """The parent holds about nine numbers for each pair, with x and y interleaved."""

    def __call__(
        self, ours: Any, theirs: Any, mode: str = "iou", is_aligned: bool = False
    ) -> Tensor:
        ours, theirs = get_box_tensor(ours), get_box_tensor(theirs)
        is_usual = (
            mode in ("iou", "iof")
            and not (is_aligned or self.dtype)
            and all(
                each.shape[1:] == (4,) and each.dtype == torch.float32 and not each.requires_grad
                for each in (ours, theirs)
            )
        )
        if not (is_usual and len(theirs)):
            return super().__call__(ours, theirs, mode, is_aligned)
        columns = theirs.T.contiguous()
        areas = _areas(columns)
        result = ours.new_empty(len(ours), len(theirs))
        step = max(1, _PAIRS_AT_ONCE[ours.is_cpu] // len(theirs))
        for some, out in zip(ours.split(step), result.split(step), strict=True):
            rows = some.T[:, :, None]
            shared = _shared(rows, columns, 0).mul_(_shared(rows, columns, 1))
            whole = (_areas(rows) + areas).sub_(shared) if mode == "iou" else _areas(rows)
            torch.div(shared, whole.clamp_(min=_LEAST_AREA), out=out)
        return result


def _areas(corners: Tensor) -> Tensor:
    return (corners[2] - corners[0]) * (corners[3] - corners[1])


def _shared(rows: Tensor, columns: Tensor, axis: int) -> Tensor:
    ends = torch.minimum(rows[axis + 2], columns[axis + 2])
    return ends.sub_(torch.maximum(rows[axis], columns[axis])).clamp_(min=0)
