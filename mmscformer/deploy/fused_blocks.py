"""The backbones' blocks, rebuilt for inference. Each half adds its own shortcut."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.iformer import InceptionBlock
from ..backbones.ilr import InceptionLocalRepresentation
from ..backbones.sca import SpatialCoordinationAttention
from ..backbones.scformer_stage import Block
from .folding import Kernel, conv_then_norm, norm_then_convs
from .fused_conv import is_plain_cpu_inference

# The most of a feed-forward's hidden map that exists at once on a CPU, so that it stays cached.
STRIP_BYTES = 6 * 2**20


class FeedForward(nn.Module):
    def __init__(
        self, norm: nn.Module, expand: nn.Module, depthwise: nn.Module | None, reduce: Kernel
    ) -> None:
        super().__init__()
        self.norm, (widening,) = norm_then_convs(norm, expand)
        self.expand = widening.build(gelu=True)
        self.depthwise = Kernel.of(depthwise).build(gelu=True) if depthwise else None
        self.reduce = reduce.build()

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        if not is_plain_cpu_inference(x):
            return self.reduce(self._hidden(normed), x)
        batch, _, height, width = x.shape
        rows = max(8, STRIP_BYTES // (4 * width * len(self.expand.weight)))
        if rows >= batch * height:
            return self.reduce(self._hidden(normed), x)
        out, halo = torch.empty_like(x), self.depthwise.padding[0] if self.depthwise else 0
        for pictures, top, bottom in _strips(batch, height, rows):
            first = max(top - halo, 0)
            hidden = self._hidden(normed[pictures, :, first : bottom + halo])
            strip = hidden[:, :, top - first : bottom - first]
            out[pictures, :, top:bottom] = self.reduce(strip, x[pictures, :, top:bottom])
        return out

    def _hidden(self, x: Tensor) -> Tensor:
        x = self.expand(x)
        return x if self.depthwise is None else self.depthwise(x)


def _strips(batch: int, height: int, rows: int) -> Iterator[tuple[slice, int, int]]:
    """Groups of whole pictures, or equal bands of one, with about ``rows`` rows in all."""
    together, bands = max(1, rows // height), -(-height // rows)
    for first in range(0, batch, together):
        for band in range(bands):
            top, bottom = band * height // bands, (band + 1) * height // bands
            yield slice(first, first + together), top, bottom


class LocalMixer(nn.Module):
    """ILR as one 7x7 conv: its split, its join and its odd widths cost more than the zeros do."""

    def __init__(self, norm: nn.Module, mixer: nn.Module) -> None:
        super().__init__()
        convs = mixer.children() if isinstance(mixer, InceptionLocalRepresentation) else [mixer]
        kernels = [Kernel.of(conv).widened(7) for conv in convs]
        weight = torch.cat([kernel.weight for kernel in kernels])
        bias = weight.new_zeros(len(weight))
        self.norm = norm  # It stays: the conv pads its output with zeros.
        self.conv = replace(kernels[0], weight=weight, bias=bias, groups=len(weight)).build()

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.norm(x), x)


class GlobalMixer(nn.Module):
    """SCA. Pooling has no padding, so the block's norm folds into the descriptors too."""

    def __init__(self, norm: nn.Module, sca: Any) -> None:
        super().__init__()
        self.norm, (value, *projs) = norm_then_convs(norm, sca.value.conv, *sca.descriptors.projs)
        sca.descriptors.projs = nn.ModuleList(kernel.build() for kernel in projs)
        sca.value = conv_then_norm(value, sca.value.norm)
        sca.gate = conv_then_norm(Kernel.of(sca.gate.conv), sca.gate.norm, gelu=True)
        sca.proj = Kernel.of(sca.proj).build()
        self.sca = sca

    def forward(self, x: Tensor) -> Tensor:
        sca, normed = self.sca, self.norm(x)
        value = sca.value(normed)
        attention, gate = sca.attention(normed).to(value.dtype), sca.gate(value)
        if not is_plain_cpu_inference(x):
            mixed = sca.mix(attention, value)
            return sca.proj(torch.addcmul(mixed, mixed, gate), x)
        # Written over the gate, the heads' products need no copy to join them.
        by_head = (sca.num_heads, sca.head_width)
        heads, gates = (each.unflatten(1, by_head).permute(0, 1, 3, 4, 2) for each in (value, gate))
        mixed = (heads.flatten(2, 3) @ attention.mT).view(gates.shape)
        torch.addcmul(mixed, mixed, gates, out=gates)
        return sca.proj(gate, x)


def fuse_scformer_block(block: Block) -> nn.Module:
    is_global = isinstance(block.mixer, SpatialCoordinationAttention)
    ffn = block.ffn
    return nn.Sequential(
        (GlobalMixer if is_global else LocalMixer)(block.norm1, block.mixer),
        FeedForward(block.norm2, ffn.expand, ffn.depthwise, Kernel.of(ffn.reduce)),
    )


class InceptionHalf(nn.Module):
    def __init__(self, norm: nn.Module, mixer: Any, proj: Kernel) -> None:
        super().__init__()
        mixer.conv_fuse = Kernel.of(mixer.conv_fuse).plus_identity().build()
        mixer.proj = proj.build()
        for name, conv in mixer.high_mixer.named_children():
            setattr(mixer.high_mixer, name, Kernel.of(conv).build())
        self.norm, self.mixer = norm, mixer

    def forward(self, x: Tensor) -> Tensor:
        return self.mixer.proj(self.mixer.conv_fuse(self.mixer.branches(self.norm(x))), x)


def fuse_iformer_block(block: InceptionBlock) -> nn.Module:
    def scaled(layer: nn.Module, scale: Tensor | None) -> Kernel:
        return Kernel.of(layer) if scale is None else Kernel.of(layer).then(scale)

    return nn.Sequential(
        InceptionHalf(block.norm1, block.attn, scaled(block.attn.proj, block.layer_scale_1)),
        FeedForward(block.norm2, block.mlp.fc1, None, scaled(block.mlp.fc2, block.layer_scale_2)),
    )
