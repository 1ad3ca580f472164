"""Small layers that several blocks use."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from ..errors import ConfigError

is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)
NormFactory = Callable[[int], nn.Module]


def depthwise_conv(width: int, kernel: tuple[int, int]) -> nn.Conv2d:
    padding = (kernel[0] // 2, kernel[1] // 2)
    return nn.Conv2d(width, width, kernel, padding=padding, groups=width, bias=False)


class ConvNorm(nn.Module):
    """A conv without bias, padded to keep the size at stride 1, then a norm."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        norm: NormFactory,
        stride: int = 1,
        groups: int = 1,
    ) -> None:
        super().__init__()
        padding = kernel_size // 2
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
        )
        self.norm = norm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Downsample(ConvNorm):
    """Halves each side, rounding up: 3x3 conv of stride 2, norm, GELU."""

    def __init__(self, in_channels: int, out_channels: int, norm: NormFactory) -> None:
        super().__init__(in_channels, out_channels, 3, norm, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(super().forward(x))


class DropPath(nn.Module):
    """In training, zeroes a residual branch for a random fraction of the samples."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        # With a Python float, torch.compile would build a separate graph for each block.
        self.keep_prob: Tensor | None
        keep_prob = torch.tensor(1 - rate) if rate else None
        self.register_buffer("keep_prob", keep_prob, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.keep_prob is None:
            return x
        is_kept = torch.rand(x.shape[0], 1, 1, 1, device=x.device) < self.keep_prob
        return x * (is_kept / self.keep_prob).to(x.dtype)

    def extra_repr(self) -> str:
        return f"rate={self.rate:.3f}"


class _PreserveBatchNormStats:
    """Lets the block's BatchNorms update copies of their buffers, which are then dropped.

    This is a class so that it is reusable: a retained graph enters it in each backward pass.
    """

    def __init__(self, block: nn.Module) -> None:
        self.block = block

    def __enter__(self) -> None:
        self.originals = [
            (norm, name, buffer)
            for norm in self.block.modules()
            if isinstance(norm, _BatchNorm) and norm.training
            for name, buffer in norm.named_buffers()
        ]
        for norm, name, buffer in self.originals:
            setattr(norm, name, buffer.clone())

    def __exit__(self, *exception: object) -> None:
        for norm, name, buffer in self.originals:
            setattr(norm, name, buffer)


def run_with_recompute(block: nn.Module, x: Tensor) -> Tensor:
    """Return ``block(x)`` with gradient checkpointing. BatchNorms count each batch only once."""
    if is_compiling():  # The compiler already updates the statistics only once.
        return checkpoint(block, x, use_reentrant=False)
    contexts = nullcontext(), _PreserveBatchNormStats(block)
    return checkpoint(block, x, use_reentrant=False, context_fn=lambda: contexts)


class GroupNorm(nn.GroupNorm):
    """GroupNorm with ``gcd(num_groups, width)`` groups, as 32 divides few of our widths."""

    def __init__(
        self, width: int, num_groups: int = 32, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__(math.gcd(num_groups, width), width, eps, affine)

    def forward(self, x: Tensor) -> Tensor:
        # nn.GroupNorm refuses a group of one value, which a 1x1 feature map gives.
        return torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class ChannelLayerNorm(nn.LayerNorm):
    """LayerNorm over the channels of an NCHW feature map."""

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


def is_single_value_norm_error(error: ValueError) -> bool:
    """Return whether this is BatchNorm's error about training on one value per channel."""
    return str(error).startswith("Expected more than 1 value per channel")


@MODELS.register_module()
class PooledLayerNorm(nn.Module):
    """Average-pools the last feature map, then applies LayerNorm. iFormer uses ``norm_first``."""

    def __init__(self, in_channels: int, norm_first: bool = False, eps: float = 1e-5) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(in_channels, eps)
        self.norm_first = norm_first

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor]:
        if self.norm_first:
            return (self.norm(maps[-1].permute(0, 2, 3, 1)).mean((1, 2)),)
        return (self.norm(maps[-1].mean((2, 3))),)
