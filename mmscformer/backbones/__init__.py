"""The networks. They need PyTorch and mmengine, but neither mmcv nor a toolbox."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .base import StagedBackbone
from .iformer import IFORMER_VARIANTS, IFormer, IFormerArch
from .layers import PooledLayerNorm
from .scformer import SCFORMER_VARIANTS, SCFormer, SCFormerArch

__all__ = [
    "ARCH_NAMES",
    "BACKBONES",
    "IFORMER_VARIANTS",
    "SCFORMER_VARIANTS",
    "IFormer",
    "IFormerArch",
    "PooledLayerNorm",
    "SCFormer",
    "SCFormerArch",
    "StagedBackbone",
    "backbone_config",
    "backbones_in",
]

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
