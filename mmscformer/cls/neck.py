"""The neck of ``init``'s classifiers."""

from collections.abc import Sequence

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class ConcatenatedPooling(nn.Module):
    """Average-pools each (B, C, H, W) feature map, and returns them as one (B, sum of C) tensor.

    mmpretrain's GlobalAveragePooling keeps them apart, and its heads read only the last.
    """

    def forward(self, feature_maps: Sequence[Tensor]) -> tuple[Tensor]:
        return (torch.cat([x.mean((2, 3)) for x in feature_maps], dim=1),)
