"""iFormer's mixer: a conv and a max-pool for some channels, attention for the others."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .iformer_arch import HEAD_WIDTH
from .layers import depthwise_conv


class HighFrequencyMixer(nn.Module):
    """Doubles its channels: half go through a depthwise conv, and half through a max-pool."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.half_width = width // 2
        self.conv1 = nn.Conv2d(self.half_width, width, 1, bias=False)
        self.proj1 = depthwise_conv(width, (kernel_size, kernel_size))
        self.proj2 = nn.Conv2d(self.half_width, width, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for_conv, for_pool = x.split([self.half_width] * 2, dim=1)
        return (
            F.gelu(self.proj1(self.conv1(for_conv))),
            F.gelu(self.proj2(F.max_pool2d(for_pool, 3, stride=1, padding=1))),
        )


class LowFrequencyMixer(nn.Module):
    """Self-attention over a map pooled by ``stride``, spread back to the map's size."""

    def __init__(self, heads: int, stride: int) -> None:
        super().__init__()
        self.heads, self.stride = heads, stride
        self.qkv = nn.Linear(heads * HEAD_WIDTH, 3 * heads * HEAD_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        if self.stride > 1:
            x = F.avg_pool2d(x, self.stride, ceil_mode=True, count_include_pad=False)
        tokens = self.qkv(x.flatten(2).transpose(1, 2))
        qkv = tokens.reshape(batch, -1, 3, self.heads, HEAD_WIDTH).permute(2, 0, 3, 1, 4)
        # The fused kernel never holds the tokens x tokens matrix.
        mixed = F.scaled_dot_product_attention(*qkv.unbind()).transpose(1, 2)
        mixed = mixed.reshape(batch, x.shape[2], x.shape[3], channels)
        if self.stride > 1:  # Enlarges and crops at once, so a graph serves odd and even sizes.
            for axis, length in ((2, width), (1, height)):
                cells = torch.arange(length, device=x.device) // self.stride
                mixed = mixed.index_select(axis, cells)
        return mixed.permute(0, 3, 1, 2)


class InceptionMixer(nn.Module):
    def __init__(self, width: int, heads: int, attention_stride: int, kernel_size: int) -> None:
        super().__init__()
        low = heads * HEAD_WIDTH
        self.shares = [width - low, low]
        joined = 2 * self.shares[0] + low
        self.high_mixer = HighFrequencyMixer(self.shares[0], kernel_size)
        self.low_mixer = LowFrequencyMixer(heads, attention_stride)
        self.conv_fuse = depthwise_conv(joined, (kernel_size, kernel_size))
        self.proj = nn.Conv2d(joined, width, 1)

    def branches(self, x: Tensor) -> Tensor:
        high, low = x.split(self.shares, dim=1)
        return torch.cat([*self.high_mixer(high), self.low_mixer(low)], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        joined = self.branches(x)
        return self.proj(joined + self.conv_fuse(joined))
