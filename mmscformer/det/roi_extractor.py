"""RoI pooling that stays right under mixed precision."""

from collections.abc import Sequence

from mmdet.models import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor


@MODELS.register_module()
class Float32RoIExtractor(SingleRoIExtractor):
    """SingleRoIExtractor in float32, and so the same as it without ``--amp``.

    The parent casts the RoIs to the features' type. In float16 that rounds their corners, and any
    area over 65,504 overflows, which pools the RoI from the wrong pyramid level.
    """

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        return super().forward([level.float() for level in feats], rois, roi_scale_factor)
