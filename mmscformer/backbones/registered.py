"""The backbones that configs name. They need mmengine, but neither mmcv nor a toolbox."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.registry import MODELS
from torch import nn

from . import iformer, scformer
from .base import StagedBackbone


@MODELS.register_module()
class SCFormer(StagedBackbone, scformer.SCFormer):
    """The SCFormer backbone: the network of scformer.py, with ``StagedBackbone``'s arguments.

    ``arch`` is xxs, xs, s, m, ml or l, or a dict of ``SCFormerArch``'s fields.
    """

    family = "SCFormer"
    variants = scformer.SCFORMER_VARIANTS
    output_strides = (8, 16, 32)
    first_conv_key = "stem.0.conv.weight"
    block_bias_pattern = r"stages\.(\d+)\.blocks\.(\d+)\.ffn\.reduce\.bias"

    def stage_of(self, key: str) -> int | None:
        match = re.match(r"stages\.(\d+)(\.|$)", key)
        if match:
            return int(match[1])
        return -1 if key.partition(".")[0] == "stem" else None

    def blocks_of(self, stage: int) -> Sequence[Any]:
        return list(self.stages[stage].blocks)


@MODELS.register_module()
class IFormer(StagedBackbone, iformer.IFormer):
    """The iFormer backbone: the network of iformer.py, with ``StagedBackbone``'s arguments.

    ``arch`` is s, b or l, or a dict of ``IFormerArch``'s fields.
    """

    family = "IFormer"
    variants = iformer.IFORMER_VARIANTS
    output_strides = (32,)
    first_conv_key = "patch_embed.proj1.weight"
    block_bias_pattern = r"blocks(\d)\.(\d+)\.mlp\.fc2\.bias"

    def stage_of(self, key: str) -> int | None:
        match = re.match(r"(?:patch_embed|pos_embed|blocks)(\d?)(\.|$)", key)
        return int(match[1] or 0) - 1 if match else None

    def blocks_of(self, stage: int) -> Sequence[Any]:
        return list(self.stages[stage])


# Every variant's class and arch, by the name that it has in configs' file names and in timm.
BACKBONES: dict[str, tuple[type[StagedBackbone], str]] = {
    f"{family.family.lower()}_{arch}": (family, arch)
    for family in (SCFormer, IFormer)
    for arch in family.variants
}
# The choices of --arch. SCFormer's variants need no prefix.
ARCH_NAMES = tuple(name.removeprefix("scformer_") for name in BACKBONES)


def backbone_config(arch: str | Mapping[str, Any]) -> dict[str, Any]:
    """Return the backbone config for an ``--arch`` value. A dict describes an SCFormer."""
    family, variant = BACKBONES.get(str(arch).lower(), (SCFormer, arch))
    return dict(type=family.family, arch=variant)


def backbones_in(model: nn.Module) -> list[StagedBackbone]:
    return [module for module in model.modules() if isinstance(module, StagedBackbone)]
