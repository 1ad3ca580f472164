"""The networks. They need PyTorch and mmengine, but neither mmcv nor a toolbox."""

from collections.abc import Mapping
from typing import Any

from .scformer import SCFormer
from .scformer_arch import SCFORMER_VARIANTS, SCFormerArch

__all__ = ["ARCH_NAMES", "SCFORMER_VARIANTS", "SCFormer", "SCFormerArch", "backbone_config"]

ARCH_NAMES = tuple(SCFORMER_VARIANTS)


def backbone_config(arch: str | Mapping[str, Any]) -> dict[str, Any]:
    """The config of the backbone that a command's ``--arch`` names."""
    return dict(type="SCFormer", arch=arch)
