"""What stands between a backbone and a classifier's linear layer."""

from collections.abc import Sequence

from mmengine.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class PooledLayerNorm(nn.Module):
    """The last map's mean, then LayerNorm, as in SCFormer. ``norm_first`` is iFormer's order."""

    def __init__(self, in_channels: int, norm_first: bool = False, eps: float = 1e-5) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(in_channels, eps)
        self.norm_first = norm_first

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor]:
        if self.norm_first:
            return (self.norm(maps[-1].permute(0, 2, 3, 1)).mean((1, 2)),)
        return (self.norm(maps[-1].mean((2, 3))),)
