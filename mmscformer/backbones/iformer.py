"""The iFormer backbone. Its state-dict keys are those of the authors' checkpoints."""

import re
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn

from .archs import name_variant
from .iformer_arch import IFORMER_VARIANTS, IFormerArch
from .inception_mixer import InceptionMixer
from .layers import DropPath
from .norms import ChannelLayerNorm, NormFactory
from .staged import StagedBackbone

_POSITION_SIDES = (56, 28, 14, 7)
_FIRST_SCALED_STAGE = 2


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
    """The mixer, then an MLP, each after a LayerNorm and inside a shortcut."""

    def __init__(self, arch: IFormerArch, stage: int, heads: int, drop_path_rate: float) -> None:
        super().__init__()
        width = arch.channels[stage]
        has_scales = stage >= _FIRST_SCALED_STAGE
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
    smallest_export = 33
    memory_format = torch.channels_last  # LayerNorm and Linear give it in any case.

    # The keys count stages from 1.
    def _build_trunk(self, norm: NormFactory, drop_path_rates: list[list[float]]) -> None:
        widths = self.arch.channels
        self.patch_embed = Stem(self.in_channels, widths[0], norm)
        for i, rates in enumerate(drop_path_rates):
            if i:
                setattr(self, f"patch_embed{i + 1}", PatchEmbedding(widths[i - 1], widths[i], norm))
            positions = torch.empty(1, _POSITION_SIDES[i], _POSITION_SIDES[i], widths[i])
            setattr(self, f"pos_embed{i + 1}", nn.Parameter(_truncated_normal(positions)))
            settings = zip(self.arch.attention_heads[i], rates, strict=True)
            blocks = nn.ModuleList(InceptionBlock(self.arch, i, *each) for each in settings)
            setattr(self, f"blocks{i + 1}", blocks)

    def _out_norm(self, norm: NormFactory, stage: int) -> nn.Module:
        return ChannelLayerNorm(self.arch.channels[stage])

    @staticmethod
    def _initialise(module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d | nn.Linear):
            _truncated_normal(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)

    @staticmethod
    def name_variant(state: Mapping[str, Tensor]) -> str:
        return name_variant(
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
