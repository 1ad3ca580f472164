"""SCFormer: Spatial Coordination for Efficient and Robust Vision Transformers.

The network is a stem and four stages of blocks. Each block is a mixer and a feed-forward network:

    even blocks:  x + ILR(norm(x)),  then  x + SFFN(norm(x))
    odd blocks:   x + SCA(norm(x)),  then  x + SFFN(norm(x))
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..errors import ConfigError
from .arguments import (
    STRIDES,
    are_positive_ints,
    check_per_stage,
    describe_variant,
    invalid_field,
    stage_shapes,
)
from .base import StagedBackbone
from .layers import ConvNorm, Downsample, DropPath, NormFactory, depthwise_conv

MIXERS = ("conv7", "ilr", "sca")
PoolSizes = tuple[tuple[int, int], ...]


class InceptionLocalRepresentation(nn.Module):
    """ILR: depthwise 3x1, 1x3 and 7x7 convs on a quarter, a quarter and half of the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.split_sizes = [width // 4, width // 4, width // 2]
        self.conv_h = depthwise_conv(width // 4, (3, 1))
        self.conv_w = depthwise_conv(width // 4, (1, 3))
        self.conv_square = depthwise_conv(width // 2, (7, 7))

    def forward(self, x: Tensor) -> Tensor:
        tall, wide, square = x.split(self.split_sizes, dim=1)
        return torch.cat([self.conv_h(tall), self.conv_w(wide), self.conv_square(square)], dim=1)


class PooledDescriptors(nn.Module):
    """Pools a (B, C, H, W) feature map with windows of several shapes into (B, tokens, C/2)."""

    dilation = 1  # A dilated stage pools only the pixels that the strided stage would have had.

    def __init__(self, width: int, pool_sizes: PoolSizes) -> None:
        super().__init__()
        self.pool_sizes = tuple(pool_sizes)
        self.projs = nn.ModuleList(nn.Conv2d(width, width // 2, 1) for _ in pool_sizes)
        self.norm = nn.LayerNorm(width // 2)

    @staticmethod
    def pool(x: Tensor, size: Sequence[int]) -> Tensor:
        """Average pooling. The window shrinks to fit a feature map that is smaller than it."""
        # With min(), a tracer would record the window as depending on the input's size.
        window = [a if a <= b else int(b) for a, b in zip(size, x.shape[2:], strict=True)]
        return x if window == [1, 1] else F.avg_pool2d(x, window)

    def forward(self, x: Tensor) -> Tensor:
        if self.dilation > 1:
            x = x[:, :, :: self.dilation, :: self.dilation]
        tokens = [
            proj(self.pool(x, size)).flatten(2).transpose(1, 2)
            for size, proj in zip(self.pool_sizes, self.projs, strict=True)
        ]
        return F.gelu(self.norm(torch.cat(tokens, dim=1)))


class SpatialCoordinationAttention(nn.Module):
    """SCA: attention between channels, with queries and keys taken from pooled descriptors.

    A head of d channels has a d x d attention matrix, so the cost is linear in the image's area.
    """

    def __init__(
        self, width: int, num_heads: int, pool_sizes: PoolSizes, norm: NormFactory
    ) -> None:
        super().__init__()
        self.num_heads, self.head_dim = num_heads, width // num_heads
        self.descriptors = PooledDescriptors(width, pool_sizes)
        self.qk = nn.Linear(width // 2, 2 * width)
        self.temperature = nn.Parameter(torch.ones(num_heads, 1, 1))
        self.value = ConvNorm(width, width, 1, norm)
        self.gate = ConvNorm(width, width, 3, norm, groups=width)
        self.proj = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        value = self.value(x)
        attended = self.attend(self.attention(x), value)
        # Keep the gate first: a product takes its first factor's memory format, here that of x.
        return self.proj((1 + F.gelu(self.gate(value))) * attended)

    def attention(self, x: Tensor) -> Tensor:
        """Return softmax(temperature * cosine(Q, K)), as (B, heads, d, d) in float32 or better."""
        qk = self.qk(self.descriptors(x))
        # The sums run over thousands of tokens, which would overflow in half precision.
        is_autocast = qk.dtype != self.temperature.dtype
        with torch.autocast(x.device.type, enabled=False) if is_autocast else nullcontext():
            qk = qk.to(torch.promote_types(qk.dtype, torch.float32))
            qk = F.normalize(qk, dim=1).reshape(qk.shape[0], -1, 2 * self.num_heads, self.head_dim)
            query, key = qk.transpose(1, 2).split(self.num_heads, dim=1)  # (B, heads, tokens, d)
            return (query.transpose(2, 3) @ key * self.temperature).softmax(dim=-1)

    def attend(self, attention: Tensor, value: Tensor) -> Tensor:
        """Multiply each head's channels of the (B, C, H, W) value by its attention matrix."""
        heads = value.reshape(value.shape[0], self.num_heads, self.head_dim, -1)
        return (attention.to(value.dtype) @ heads).reshape(value.shape)


class SwitchableFeedForward(nn.Module):
    """SFFN: two 1x1 convs. The early stages have a depthwise 3x3 conv between them."""

    def __init__(self, width: int, expansion: int, depthwise: bool) -> None:
        super().__init__()
        hidden = width * expansion
        self.expand = nn.Conv2d(width, hidden, 1)
        self.depthwise = (
            nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden) if depthwise else None
        )
        self.reduce = nn.Conv2d(hidden, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = F.gelu(self.expand(x))
        if self.depthwise is not None:
            x = F.gelu(self.depthwise(x))
        return self.reduce(x)


class Block(nn.Module):
    """A mixer and then an SFFN, each with a norm before it and a residual connection."""

    def __init__(
        self,
        width: int,
        mixer: nn.Module,
        ffn: SwitchableFeedForward,
        norm: NormFactory,
        drop_path_rate: float,
    ) -> None:
        super().__init__()
        self.norm1 = norm(width)
        self.mixer = mixer
        self.norm2 = norm(width)
        self.ffn = ffn
        self.drop_path = DropPath(drop_path_rate)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.mixer(self.norm1(x)))
        return x + self.drop_path(self.ffn(self.norm2(x)))


@dataclass(frozen=True)
class SCFormerArch:
    """The shape of an SCFormer. Each tuple has one entry for each of the four stages.

    Attributes:
        channels: The stages' widths.
        depths: Their numbers of blocks.
        expansions: The SFFN's hidden width, as a multiple of the stage's.
        depthwise_ffn_stages: How many stages, from the first, have the SFFN's depthwise conv.
        num_heads: SCA's heads.
        pool_sizes: The (height, width) windows of SCA's descriptors.
        mixers: Each block's mixer, from ``MIXERS``. None alternates ILR and SCA.
    """

    channels: tuple[int, ...]
    depths: tuple[int, ...]
    expansions: tuple[int, ...]
    depthwise_ffn_stages: int
    num_heads: tuple[int, ...] = (1, 2, 5, 8)
    pool_sizes: tuple[PoolSizes, ...] = (
        ((12, 6), (6, 12), (8, 8)),
        ((8, 4), (4, 8), (4, 4)),
        ((6, 3), (3, 6), (2, 2)),
        ((3, 1), (1, 3), (1, 1)),
    )
    mixers: tuple[tuple[str, ...], ...] | None = None

    def __post_init__(self) -> None:
        check_per_stage(self, "channels", "depths", "expansions", "num_heads")
        if self.mixers is not None and not self._has_valid_mixers():
            raise invalid_field(self, "mixers", f"lists of {MIXERS}, of the lengths {self.depths}")
        if type(self.depthwise_ffn_stages) is not int or not 0 <= self.depthwise_ffn_stages <= 4:
            raise invalid_field(self, "depthwise_ffn_stages", "an integer from 0 to 4")
        if not self._has_valid_pool_sizes():
            raise invalid_field(self, "pool_sizes", "four lists of (height, width) pairs")
        for stage, (width, heads) in enumerate(zip(self.channels, self.num_heads, strict=True)):
            if width % 4 or width % heads:
                raise ConfigError(
                    f"arch: stage {stage} has {width} channels, which must be a multiple of 4 and "
                    f"of its {heads} heads. Change 'channels' or 'num_heads'."
                )

    def _has_valid_mixers(self) -> bool:
        return (
            isinstance(self.mixers, tuple)
            and all(isinstance(names, tuple) for names in self.mixers)
            and tuple(map(len, self.mixers)) == self.depths
            and all(name in MIXERS for names in self.mixers for name in names)
        )

    def _has_valid_pool_sizes(self) -> bool:
        return (
            isinstance(self.pool_sizes, tuple)
            and len(self.pool_sizes) == 4
            and all(isinstance(sizes, tuple) and sizes for sizes in self.pool_sizes)
            and all(are_positive_ints(size, 2) for sizes in self.pool_sizes for size in sizes)
        )

    def mixers_of(self, stage: int) -> tuple[str, ...]:
        if self.mixers is None:
            return tuple(("ilr", "sca")[block % 2] for block in range(self.depths[stage]))
        return self.mixers[stage]


SCFORMER_VARIANTS = {
    "xxs": SCFormerArch((24, 48, 120, 192), (2, 2, 4, 2), (8, 4, 4, 4), 3),
    "xs": SCFormerArch((32, 64, 160, 256), (2, 2, 6, 2), (4, 4, 4, 4), 3),
    "s": SCFormerArch((40, 80, 200, 320), (2, 2, 8, 2), (4, 4, 4, 4), 2),
    "m": SCFormerArch((48, 96, 200, 384), (2, 2, 10, 4), (4, 4, 4, 4), 2),
    "ml": SCFormerArch((64, 128, 300, 512), (2, 4, 12, 4), (4, 4, 4, 3), 1),
    "l": SCFormerArch((72, 144, 320, 512), (4, 4, 16, 4), (4, 4, 4, 4), 1),
}


class Stage(nn.Module):
    """A downsampling conv (except in stage 0) and the blocks. The backbone calls them."""

    def __init__(
        self, arch: SCFormerArch, index: int, norm: NormFactory, drop_path_rates: Sequence[float]
    ) -> None:
        super().__init__()
        width = arch.channels[index]
        self.downsample = (
            Downsample(arch.channels[index - 1], width, norm) if index else nn.Identity()
        )
        self.blocks = nn.ModuleList()
        for kind, drop_path_rate in zip(arch.mixers_of(index), drop_path_rates, strict=True):
            mixer: nn.Module
            if kind == "ilr":
                mixer = InceptionLocalRepresentation(width)
            elif kind == "sca":
                heads, pool_sizes = arch.num_heads[index], arch.pool_sizes[index]
                mixer = SpatialCoordinationAttention(width, heads, pool_sizes, norm)
            else:  # The baseline of the paper's ablations.
                mixer = depthwise_conv(width, (7, 7))
            depthwise = index < arch.depthwise_ffn_stages
            ffn = SwitchableFeedForward(width, arch.expansions[index], depthwise)
            self.blocks.append(Block(width, mixer, ffn, norm, drop_path_rate))

    def dilate(self, dilation: int) -> None:
        """Replace the stride by dilation. Every ``dilation``-th pixel keeps its strided value."""
        _dilate(self.downsample.get_submodule("conv"), dilation // 2)
        for module in self.blocks.modules():
            if isinstance(module, PooledDescriptors):
                module.dilation = dilation
            elif isinstance(module, nn.Conv2d) and module.kernel_size != (1, 1):
                _dilate(module, dilation)


def _dilate(conv: Any, dilation: int) -> None:
    conv.stride, conv.dilation = (1, 1), (dilation, dilation)
    conv.padding = tuple(dilation * (side // 2) for side in conv.kernel_size)


@MODELS.register_module()
class SCFormer(StagedBackbone):
    """The SCFormer backbone.

    ``arch`` is xxs, xs, s, m, ml or l, or a dict of ``SCFormerArch``'s fields. See
    ``StagedBackbone`` for the other arguments and for ``forward``.
    """

    family = "SCFormer"
    variants = SCFORMER_VARIANTS
    first_conv_key = "stem.0.conv.weight"
    output_strides = (8, 16, 32)
    _block_bias = r"stages\.(\d+)\.blocks\.(\d+)\.ffn\.reduce\.bias"

    def _build_stages(self, norm: NormFactory, drop_path_rates: list[list[float]]) -> None:
        width = self.arch.channels[0]
        self.stem = nn.Sequential(
            Downsample(self.in_channels, width // 2, norm), Downsample(width // 2, width, norm)
        )
        self.stages: Any = nn.ModuleList(
            Stage(self.arch, i, norm, rates) for i, rates in enumerate(drop_path_rates)
        )
        for i in range(self.num_stages):
            if self.strides[i] < STRIDES[i]:
                cast(Stage, self.stages[i]).dilate(STRIDES[i] // self.strides[i])

    @staticmethod
    def _init_module(module: nn.Module) -> None:
        """Layers that mix channels start small. Spatial convs keep PyTorch's initialisation."""
        if isinstance(module, nn.Conv2d | nn.Linear):
            if isinstance(module, nn.Linear) or module.kernel_size == (1, 1):
                nn.init.normal_(module.weight, std=0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)

    def stem_module(self) -> nn.Module:
        return self.stem

    def enter_stage(self, stage: int, x: Tensor) -> Tensor:
        return self.stages[stage].downsample(x)

    def blocks_of(self, stage: int) -> nn.ModuleList:
        return self.stages[stage].blocks

    def stage_of(self, key: str) -> int | None:
        match = re.match(r"stages\.(\d+)(\.|$)", key)
        if match:
            return int(match[1])
        return -1 if key.partition(".")[0] == "stem" else None

    @property
    def min_export_size(self) -> int:  # type: ignore[override]
        """The smallest side of an image at which no pooling window has to shrink."""
        pools = self.arch.pool_sizes[: self.num_stages]
        return max((max(map(max, sizes)) - 1) * STRIDES[i] + 1 for i, sizes in enumerate(pools))

    @classmethod
    def describe_variant(cls, state: Mapping[str, Tensor]) -> str:
        return describe_variant(state, cls._block_bias, cls.variants, cls.family)

    @classmethod
    def variant_in(cls, state: Mapping[str, Tensor]) -> str | None:
        """Return the name of the variant whose four stages the state dict holds, if any."""
        names = {(arch.channels, arch.depths): name for name, arch in cls.variants.items()}
        return names.get(stage_shapes(state, cls._block_bias))
