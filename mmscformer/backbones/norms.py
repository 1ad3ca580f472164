"""The norm layers that ``norm_cfg`` names, and the classifiers' pooling neck."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ConfigError
from .scformer import NormLayer


class GroupNorm(nn.GroupNorm):
    """GroupNorm with ``gcd(num_groups, width)`` groups, as 32 divides few of our widths."""

    def __init__(
        self, width: int, num_groups: int = 32, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__(math.gcd(num_groups, width), width, eps, affine)

    def forward(self, x: Tensor) -> Tensor:
        # nn.GroupNorm refuses a group of one value, which a 1x1 feature map gives.
        return torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


_NORMS: dict[str, Callable[..., nn.Module]] = {
    "BN": nn.BatchNorm2d,
    "BN2d": nn.BatchNorm2d,
    "SyncBN": nn.SyncBatchNorm,
    "GN": GroupNorm,
}


def norm_layer_of(norm_cfg: Mapping[str, Any] | None) -> NormLayer:
    """Return a function from a width to a new norm layer.

    Args:
        norm_cfg: ``type`` (BN, SyncBN or GN), optionally ``requires_grad``, and that layer's own
            arguments. None means BN.
    """
    if norm_cfg is not None and not isinstance(norm_cfg, Mapping):
        raise ConfigError(f"norm_cfg must be a dict such as dict(type='BN'), not {norm_cfg!r}.")
    options = {"type": "BN"} if norm_cfg is None else dict(norm_cfg)
    kind = options.pop("type", None)
    trainable = bool(options.pop("requires_grad", True))
    if kind not in _NORMS:
        raise ConfigError(f"norm_cfg has type {kind!r}. Use 'BN', 'SyncBN' or 'GN'.")
    layer = _NORMS[kind]
    accepted = list(inspect.signature(layer).parameters)[1:]
    unknown = sorted(set(options) - set(accepted))
    if unknown:
        raise ConfigError(
            f"norm_cfg of type {kind!r} has no option {unknown}. It takes {accepted}."
        )
    return lambda width: layer(width, **options).requires_grad_(trainable)


class PooledLayerNorm(nn.Module):
    """Average-pools the last feature map, then applies LayerNorm. iFormer uses ``norm_first``."""

    def __init__(self, in_channels: int, norm_first: bool = False, eps: float = 1e-5) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(in_channels, eps)
        self.norm_first = norm_first

    def forward(self, maps: list[Tensor]) -> tuple[Tensor]:
        if self.norm_first:
            return (self.norm(maps[-1].permute(0, 2, 3, 1)).mean((1, 2)),)
        return (self.norm(maps[-1].mean((2, 3))),)
