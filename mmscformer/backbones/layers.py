"""Small layers that several blocks use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .norms import NormFactory
from .recompute import is_compiling


def gelu(x: Tensor) -> Tensor:
    """PyTorch's CPU kernel is several times slower on a channels-last map than on a flat one."""
    if not x.is_cpu or is_compiling() or torch.jit.is_tracing() or x.is_contiguous():
        return F.gelu(x)
    pixels = x.permute(0, 2, 3, 1)
    return F.gelu(pixels.reshape(-1)).view(pixels.shape).permute(0, 3, 1, 2)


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
        return gelu(super().forward(x))


class DropPath(nn.Module):
    """In training, zeroes a residual branch for a random share of the samples."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        # A tensor, as torch.compile would make a graph for each block's number.
        self.kept_share: Tensor | None
        self.register_buffer("kept_share", torch.tensor(1 - rate) if rate else None, False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.kept_share is None:
            return x
        is_kept = torch.rand(x.shape[0], 1, 1, 1, device=x.device) < self.kept_share
        return x * (is_kept / self.kept_share).to(x.dtype)

    def extra_repr(self) -> str:
        return f"rate={self.rate:.3f}"
