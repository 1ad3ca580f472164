"""SCA, the global mixer of SCFormer's odd blocks."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import ConvNorm, gelu
from .norms import NormFactory
from .recompute import sparing_memory


def _pool(x: Tensor, size: Sequence[int]) -> Tensor:
    # Not min(): a tracer must see a constant window wherever the map is large enough.
    window = [a if a <= b else int(b) for a, b in zip(size, x.shape[2:], strict=True)]
    return x if window == [1, 1] else F.avg_pool2d(x, window)


class PooledDescriptors(nn.Module):
    """Summarises a (B, C, H, W) map as (B, tokens, C/2), by pooling it in several shapes."""

    dilation = 1  # A dilated stage pools only the pixels that it would have had otherwise.
    pool = staticmethod(_pool)

    def __init__(self, width: int, pool_sizes: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.pool_sizes = tuple(pool_sizes)
        self.projs = nn.ModuleList(nn.Conv2d(width, width // 2, 1) for _ in pool_sizes)
        self.norm = nn.LayerNorm(width // 2)

    def forward(self, x: Tensor) -> Tensor:
        if self.dilation > 1:
            x = x[:, :, :: self.dilation, :: self.dilation]
        tokens = []
        for size, proj in zip(self.pool_sizes, self.projs, strict=True):
            tokens.append(proj(self.pool(x, size)).flatten(2).transpose(1, 2))
        return F.gelu(self.norm(torch.cat(tokens, dim=1)))


class SpatialCoordinationAttention(nn.Module):
    """Attention between channels, with queries and keys taken from pooled descriptors.

    Each head's attention matrix is d x d for d channels, so the cost is linear in the map's area.
    """

    def __init__(
        self, width: int, num_heads: int, pool_sizes: Sequence[tuple[int, int]], norm: NormFactory
    ) -> None:
        super().__init__()
        self.num_heads, self.head_width = num_heads, width // num_heads
        self.descriptors = PooledDescriptors(width, pool_sizes)
        self.qk = nn.Linear(width // 2, 2 * width)
        self.temperature = nn.Parameter(torch.ones(num_heads, 1, 1))
        self.value = ConvNorm(width, width, 1, norm)
        self.gate = ConvNorm(width, width, 3, norm, groups=width)
        self.proj = nn.Conv2d(width, width, 1)

    def attention(self, x: Tensor) -> Tensor:
        """Return the (B, heads, d, d) matrices, whose rows sum to 1, in float32 or better."""
        qk = self.qk(self.descriptors(x))
        # The sums run over thousands of tokens, which half precision cannot hold.
        under_autocast = qk.dtype != self.temperature.dtype
        with torch.autocast(x.device.type, enabled=False) if under_autocast else nullcontext():
            qk = qk.to(torch.promote_types(qk.dtype, torch.float32))
            split = (2, self.num_heads, self.head_width)
            query, key = qk.reshape(qk.shape[0], -1, *split).permute(2, 0, 3, 1, 4).unbind()
            # Scaling the columns to unit length is cheaper on the d x d product than on the tokens.
            scales = (qk * qk).sum(1).clamp_min(1e-24).rsqrt().reshape(-1, *split)
            rows, columns = scales[:, 0, :, :, None] * self.temperature, scales[:, 1, :, None]
            return (query.transpose(2, 3) @ key * rows * columns).softmax(dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        value = self.value(x)
        return sparing_memory(self._gated, value, self.attention(x), self.gate(value))

    def _gated(self, value: Tensor, attention: Tensor, gate: Tensor) -> Tensor:
        mixed = self.mix(attention.to(value.dtype), value)
        return self.proj(torch.addcmul(mixed, mixed, gelu(gate)))

    def mix(self, attention: Tensor, value: Tensor) -> Tensor:
        """Apply each head's matrix to its channels, keeping the map's memory layout."""
        # Mixing layouts costs copies, and torch 2.1's GELU then gets its gradient wrong.
        if value.is_contiguous():
            heads = value.reshape(value.shape[0], self.num_heads, self.head_width, -1)
            return (attention @ heads).view_as(value)
        pixels = value.permute(0, 2, 3, 1)
        heads = pixels.reshape(value.shape[0], -1, self.num_heads, self.head_width).transpose(1, 2)
        mixed = (heads @ attention.transpose(2, 3)).transpose(1, 2)
        return mixed.reshape(pixels.shape).permute(0, 3, 1, 2)
