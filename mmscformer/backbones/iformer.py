"""The iFormer backbone. Its state-dict keys are those of the authors' checkpoints."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..errors import ConfigError
from .arguments import are_positive_ints, check_per_stage, describe_variant, invalid_field
from .base import StagedBackbone
from .layers import ChannelLayerNorm, DropPath, NormFactory, depthwise_conv

HEAD_WIDTH = 32
_POS_EMBED_SIDES = (56, 28, 14, 7)
_FIRST_LAYER_SCALE_STAGE = 2


@dataclass(frozen=True)
class IFormerArch:
    """The shape of a network. Tuples hold one entry for each of the four stages.

    Attributes:
        channels: The widths.
        attention_heads: For each block, how many heads of 32 channels go to attention. The
            other channels go to the conv and the max-pool.
        attention_strides: The stride of the pooling before attention.
        kernel_size: The kernel size of the depthwise convs.
    """

    channels: tuple[int, ...]
    attention_heads: tuple[tuple[int, ...], ...]
    attention_strides: tuple[int, ...] = (2, 2, 1, 1)
    kernel_size: int = 3

    @property
    def depths(self) -> tuple[int, ...]:
        return tuple(map(len, self.attention_heads))

    def __post_init__(self) -> None:
        check_per_stage(self, "channels", "attention_strides")
        if type(self.kernel_size) is not int or self.kernel_size < 1 or not self.kernel_size % 2:
            raise invalid_field(self, "kernel_size", "a positive odd integer")
        stages = self.attention_heads
        if not (
            isinstance(stages, tuple)
            and len(stages) == 4
            and all(isinstance(s, tuple) and s and are_positive_ints(s, len(s)) for s in stages)
        ):
            raise invalid_field(
                self, "attention_heads", "four lists of positive integers, one per block"
            )
        for stage, (width, heads) in enumerate(zip(self.channels, stages, strict=True)):
            if width % 2 or width <= HEAD_WIDTH * max(heads):
                raise ConfigError(
                    f"arch: stage {stage} has {width} channels, which must be even, and more than "
                    f"its {max(heads)} heads of {HEAD_WIDTH}. Change 'channels' or "
                    "'attention_heads'."
                )


IFORMER_VARIANTS = {
    "s": IFormerArch((96, 192, 320, 384), ((1,) * 3, (3,) * 3, (7,) * 4 + (9,) * 5, (11,) * 3)),
    "b": IFormerArch((96, 192, 384, 512), ((1,) * 4, (3,) * 6, (8,) * 7 + (10,) * 7, (15,) * 6)),
    "l": IFormerArch((96, 192, 448, 640), ((1,) * 4, (3,) * 6, (10,) * 9 + (12,) * 9, (19,) * 8)),
}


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
    """Self-attention over a feature map pooled by ``stride``, upsampled to the original size."""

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
        # The fused kernel never materialises the tokens x tokens matrix.
        mixed = F.scaled_dot_product_attention(*qkv.unbind()).transpose(1, 2)
        mixed = mixed.reshape(batch, x.shape[2], x.shape[3], channels)
        if self.stride > 1:  # Upsample and crop at once, so one graph fits odd and even sizes.
            for axis, length in ((2, width), (1, height)):
                cells = torch.arange(length, device=x.device) // self.stride
                mixed = mixed.index_select(axis, cells)
        return mixed.permute(0, 3, 1, 2)


class InceptionMixer(nn.Module):
    def __init__(self, width: int, heads: int, attention_stride: int, kernel_size: int) -> None:
        super().__init__()
        low = heads * HEAD_WIDTH
        self.split_sizes = [width - low, low]
        joined = 2 * self.split_sizes[0] + low
        self.high_mixer = HighFrequencyMixer(self.split_sizes[0], kernel_size)
        self.low_mixer = LowFrequencyMixer(heads, attention_stride)
        self.conv_fuse = depthwise_conv(joined, (kernel_size, kernel_size))
        self.proj = nn.Conv2d(joined, width, 1)

    def branches(self, x: Tensor) -> Tensor:
        high, low = x.split(self.split_sizes, dim=1)
        return torch.cat([*self.high_mixer(high), self.low_mixer(low)], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        joined = self.branches(x)
        return self.proj(joined + self.conv_fuse(joined))


class Stem(nn.Module):
    def __init__(self, in_channels: int, width: int, norm: NormFactory) -> None:
        super().__init__()
        self.proj1 = nn.Conv2d(in_channels, width // 2, 3, stride=2, padding=1)
        self.norm1 = norm(width // 2)
        self.proj2 = nn.Conv2d(width // 2, width, 3, stride=2, padding=1)
        self.norm2 = norm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm2(self.proj2(F.gelu(self.norm1(self.proj1(x)))))


class PatchEmbedding(nn.Module):
    def __init__(self, in_channels: int, width: int, norm: NormFactory) -> None:
        super().__init__()
        self.proj = nn.Conv2d(in_channels, width, 3, stride=2, padding=1)
        self.norm = norm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.proj(x))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)


class InceptionBlock(nn.Module):
    """The mixer, then an MLP, each with a LayerNorm before it and a residual connection."""

    def __init__(self, arch: IFormerArch, stage: int, heads: int, drop_path_rate: float) -> None:
        super().__init__()
        width = arch.channels[stage]
        has_scales = stage >= _FIRST_LAYER_SCALE_STAGE
        self.layer_scale_1 = nn.Parameter(torch.full((width,), 1e-6)) if has_scales else None
        self.layer_scale_2 = nn.Parameter(torch.full((width,), 1e-6)) if has_scales else None
        self.norm1 = ChannelLayerNorm(width)
        self.attn = InceptionMixer(width, heads, arch.attention_strides[stage], arch.kernel_size)
        self.norm2 = ChannelLayerNorm(width)
        self.mlp = Mlp(width)
        self.drop_path = DropPath(drop_path_rate)

    @property
    def mixer(self) -> nn.Module:
        return self.attn

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(_scaled(self.attn(self.norm1(x)), self.layer_scale_1))
        return x + self.drop_path(_scaled(self.mlp(self.norm2(x)), self.layer_scale_2))


def _scaled(x: Tensor, scale: Tensor | None) -> Tensor:
    return x if scale is None else x * scale[:, None, None]


@MODELS.register_module()
class IFormer(StagedBackbone):
    """Inception Transformer (Si et al., NeurIPS 2022).

    ``arch`` is s, b or l, or a dict of ``IFormerArch``'s fields. ``norm_cfg`` replaces the
    BatchNorms of the embeddings only. See ``StagedBackbone`` for the other arguments.
    """

    family = "IFormer"
    variants = IFORMER_VARIANTS
    first_conv_key = "patch_embed.proj1.weight"
    min_export_size = 33
    memory_format = torch.channels_last  # LayerNorm and Linear give it in any case.

    # The authors' state-dict keys number the stages from 1.
    def _build_stages(self, norm: NormFactory, drop_path_rates: list[list[float]]) -> None:
        widths = self.arch.channels
        self.patch_embed = Stem(self.in_channels, widths[0], norm)
        for i, rates in enumerate(drop_path_rates):
            if i:
                setattr(self, f"patch_embed{i + 1}", PatchEmbedding(widths[i - 1], widths[i], norm))
            positions = torch.empty(1, _POS_EMBED_SIDES[i], _POS_EMBED_SIDES[i], widths[i])
            setattr(self, f"pos_embed{i + 1}", nn.Parameter(_truncated_normal(positions)))
            blocks = nn.ModuleList(
                InceptionBlock(self.arch, i, heads, drop_path_rate)
                for heads, drop_path_rate in zip(self.arch.attention_heads[i], rates, strict=True)
            )
            setattr(self, f"blocks{i + 1}", blocks)

    def _out_norm(self, norm: NormFactory, stage: int) -> nn.Module:
        return ChannelLayerNorm(self.arch.channels[stage])

    @staticmethod
    def _init_module(module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d | nn.Linear):
            _truncated_normal(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)

    @classmethod
    def describe_variant(cls, state: Mapping[str, Tensor]) -> str:
        return describe_variant(
            state, r"blocks(\d)\.(\d+)\.mlp\.fc2\.bias", IFORMER_VARIANTS, "IFormer"
        )

    def stage_of(self, key: str) -> int | None:
        match = re.match(r"(?:patch_embed|pos_embed|blocks)(\d?)(\.|$)", key)
        return int(match[1] or 0) - 1 if match else None

    def stem_module(self) -> nn.Module:
        return self.patch_embed

    def enter_stage(self, stage: int, x: Tensor) -> Tensor:
        if stage:
            x = getattr(self, f"patch_embed{stage + 1}")(x)
        positions = getattr(self, f"pos_embed{stage + 1}").permute(0, 3, 1, 2)
        return x + F.interpolate(positions, x.shape[2:], mode="bilinear", align_corners=False)

    def blocks_of(self, stage: int) -> nn.ModuleList:
        return getattr(self, f"blocks{stage + 1}")


def _truncated_normal(weights: Tensor) -> Tensor:
    return nn.init.trunc_normal_(weights, std=0.02)
