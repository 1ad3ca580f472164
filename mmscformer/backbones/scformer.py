"""The SCFormer backbone."""

import re
from collections.abc import Mapping
from typing import Any, cast

from mmengine.registry import MODELS
from torch import Tensor, nn

from .archs import name_variant, shape_in
from .contract import STRIDES
from .layers import Downsample
from .norms import NormFactory
from .scformer_arch import SCFORMER_VARIANTS
from .scformer_stage import Stage
from .staged import StagedBackbone

_LAST_BIAS = r"stages\.(\d+)\.blocks\.(\d+)\.ffn\.reduce\.bias"


@MODELS.register_module()
class SCFormer(StagedBackbone):
    """SCFormer: Spatial Coordination for Efficient and Robust Vision Transformers.

    ``arch`` is xxs, xs, s, m, ml or l, or a dict of ``SCFormerArch``'s fields. See
    ``StagedBackbone`` for the other arguments.
    """

    family = "SCFormer"
    variants = SCFORMER_VARIANTS
    first_conv_key = "stem.0.conv.weight"
    output_strides = (8, 16, 32)

    @property
    def smallest_export(self) -> int:  # type: ignore[override]
        """Below it, some pool is shrunk to fit its map."""
        pools = self.arch.pool_sizes[: self.num_stages]
        return max((max(map(max, sizes)) - 1) * (4 << i) + 1 for i, sizes in enumerate(pools))

    def _build_trunk(self, norm: NormFactory, drop_path_rates: list[list[float]]) -> None:
        width = self.arch.channels[0]
        self.stem = nn.Sequential(
            Downsample(self.in_channels, width // 2, norm), Downsample(width // 2, width, norm)
        )
        self.stages: Any = nn.ModuleList(
            Stage(self.arch, i, norm, rates) for i, rates in enumerate(drop_path_rates)
        )
        dilations = [full // kept for full, kept in zip(STRIDES, self.strides, strict=True)]
        for i in range(self.num_stages):
            if dilations[i] > 1:
                cast(Stage, self.stages[i]).dilate(dilations[i])

    @staticmethod
    def _initialise(module: nn.Module) -> None:
        """Start the layers that mix channels small. Spatial convs keep PyTorch's scaling."""
        if isinstance(module, nn.Conv2d | nn.Linear):
            if isinstance(module, nn.Linear) or module.kernel_size == (1, 1):
                nn.init.normal_(module.weight, std=0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)

    @staticmethod
    def name_variant(state: Mapping[str, Tensor]) -> str:
        return name_variant(state, _LAST_BIAS, SCFORMER_VARIANTS, "SCFormer")

    @staticmethod
    def variant_in(state: Mapping[str, Tensor]) -> str | None:
        """The variant whose four stages a state dict holds."""
        shapes = {(arch.channels, arch.depths): name for name, arch in SCFORMER_VARIANTS.items()}
        return shapes.get(shape_in(state, _LAST_BIAS))

    def stage_of(self, key: str) -> int | None:
        if match := re.match(r"stages\.(\d+)(\.|$)", key):
            return int(match[1])
        return -1 if key.partition(".")[0] == "stem" else None

    def stem_module(self) -> nn.Module:
        return self.stem

    def enter_stage(self, stage: int, x: Tensor) -> Tensor:
        return self.stages[stage].downsample(x)

    def blocks_of(self, stage: int) -> nn.ModuleList:
        return self.stages[stage].blocks
