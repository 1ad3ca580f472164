"""Turns a ``norm_cfg`` into norm layers."""

import inspect
import math
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import ConfigError

NormFactory = Callable[[int], nn.Module]


class GroupNorm(nn.GroupNorm):
    """GroupNorm with ``gcd(num_groups, width)`` groups, as 32 divides few of our widths."""

    def __init__(
        self, width: int, num_groups: int = 32, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__(math.gcd(num_groups, width), width, eps, affine)

    def forward(self, x: Tensor) -> Tensor:
        # nn.GroupNorm refuses a group of one value, which a 1x1 map gives.
        return torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class ChannelLayerNorm(nn.LayerNorm):
    """LayerNorm over the channels of an NCHW map."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


_NORMS: dict[str, Callable[..., nn.Module]] = {
    "BN": nn.BatchNorm2d,
    "BN2d": nn.BatchNorm2d,
    "SyncBN": nn.SyncBatchNorm,
    "GN": GroupNorm,
}


def norm_factory(norm_cfg: Mapping[str, Any] | None) -> NormFactory:
    """Return a function from a width to a new norm layer.

    Args:
        norm_cfg: ``type`` (BN, SyncBN or GN), optionally ``requires_grad``, and that layer's own
            arguments. None is BN.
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
    if unknown := sorted(set(options) - set(accepted)):
        raise ConfigError(
            f"norm_cfg of type {kind!r} has no option {unknown}. It takes {accepted}."
        )
    return lambda width: layer(width, **options).requires_grad_(trainable)


def is_from_one_value_norm(error: ValueError) -> bool:
    """Whether a BatchNorm raised it on being given one value a channel."""
    calls = (frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(
        isinstance(norm := names.get("self"), _BatchNorm)
        and isinstance(given := names.get("input"), Tensor)
        and given.numel() == norm.num_features
        for names in calls
    )
