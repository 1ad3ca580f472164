"""The SCFormer backbone."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.model import BaseModule, initialize
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import ConfigError
from ..weights import load_backbone
from . import contract
from .layers import Downsample
from .norms import norm_factory
from .scformer_arch import SCFORMER_VARIANTS, name_variant, resolve_arch
from .scformer_stage import Stage


@MODELS.register_module()
class SCFormer(BaseModule):
    """SCFormer: Spatial Coordination for Efficient and Robust Vision Transformers.

    Maps (B, in_channels, H, W) of any size to a tuple of contiguous NCHW maps, with
    ``out_channels`` channels at ``out_strides`` (sizes rounded up).

    Args:
        arch: xxs, xs, s, m, ml or l in any letter case, or a dict of ``SCFormerArch``'s fields.
        in_channels: Channels of the input.
        out_indices: Stages to return, from 0 to 3. Stages past the last one are not built.
        out_norm: Whether each returned map passes through a norm of its own.
        drop_path_rate: Stochastic depth in the last block; it rises linearly from 0.
        frozen_stages: -1 freezes nothing, 0 the stem, n the stem and n stages with their
            output norms.
        norm_eval: Whether BatchNorms keep their statistics during training.
        norm_cfg: ``dict(type=...)`` with BN (the default), SyncBN or GN.
        with_cp: Whether to save memory by computing each block again in the backward pass.
        init_cfg: ``dict(type='Pretrained', checkpoint=...)``, which ``init_weights()`` loads.
        pretrained: Must be None. It is here to explain the error when mmseg passes it on.
    """

    is_init: bool
    # Of the maps inside; see docs/results.md. On torch 2.1 channels-last trains far slower.
    memory_format = torch.channels_last if torch.__version__ >= "2.2" else torch.contiguous_format
    first_conv_key = "stem.0.conv.weight"
    name_variant = staticmethod(name_variant)

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "l",
        in_channels: int = 3,
        out_indices: int | Sequence[int] = (0, 1, 2, 3),
        out_norm: bool = True,
        drop_path_rate: float = 0.0,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        norm_cfg: Mapping[str, Any] | None = None,
        with_cp: bool = False,
        init_cfg: contract.InitCfg = None,
        *,
        pretrained: None = None,
    ) -> None:
        if pretrained is not None:
            raise ConfigError(
                f"SCFormer got pretrained={pretrained!r}, which mmseg's base configs set for their "
                "own backbones. Write model = dict(pretrained=None, ...), and give weights as "
                "init_cfg=dict(type='Pretrained', checkpoint=FILE)."
            )
        contract.check_arguments(in_channels, drop_path_rate, frozen_stages)
        contract.check_switches(out_norm=out_norm, norm_eval=norm_eval, with_cp=with_cp)
        contract.split_init_cfg(init_cfg)
        super().__init__(init_cfg)
        self.arch = resolve_arch(arch)
        self.in_channels = in_channels
        self.out_indices = contract.resolve_out_indices(out_indices)
        self.out_channels = tuple(self.arch.channels[i] for i in self.out_indices)
        self.out_strides = tuple(contract.STRIDES[i] for i in self.out_indices)
        self.frozen_stages = frozen_stages
        self.norm_eval = norm_eval
        self.with_cp = with_cp
        self.has_loaded_weights = False

        norm = norm_factory(norm_cfg)
        width = self.arch.channels[0]
        self.stem = nn.Sequential(
            Downsample(in_channels, width // 2, norm), Downsample(width // 2, width, norm)
        )
        last_block = sum(self.arch.depths) - 1
        rates = (drop_path_rate * block / last_block for block in range(last_block + 1))
        self.stages = nn.ModuleList(
            Stage(self.arch, i, norm, [next(rates) for _ in range(self.arch.depths[i])])
            for i in range(max(self.out_indices) + 1)
        )
        self.out_norms = nn.ModuleDict(
            {str(i): norm(self.arch.channels[i]) for i in sorted(self.out_indices) if out_norm}
        )
        self.apply(_initialise)
        self.train()

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        try:
            return self._feature_maps(x)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(
                f"An input of shape {tuple(x.shape)} leaves BatchNorm one value a channel to train "
                "on. Use a batch of 2 or more, a larger picture, or norm_cfg=dict(type='GN')."
            ) from error

    def _feature_maps(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.stem(x.contiguous(memory_format=self.memory_format))
        recompute = self.with_cp and torch.is_grad_enabled()
        maps = {}
        for i, stage in enumerate(self.stages):
            x = stage(x, recompute and i >= self.frozen_stages)
            if i in self.out_indices:
                maps[i] = self.out_norms[str(i)](x) if self.out_norms else x
        # Compiled mmcv's RoIAlign misreads channels-last maps, and necks keep their input's layout.
        return tuple(maps[i].clone(memory_format=torch.contiguous_format) for i in self.out_indices)

    def train(self, mode: bool = True) -> "SCFormer":
        super().train(mode)
        if self.frozen_stages >= 0:
            norms = [norm for i, norm in self.out_norms.items() if int(i) < self.frozen_stages]
            for part in (self.stem, *list(self.stages)[: self.frozen_stages], *norms):
                part.eval().requires_grad_(False)
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def init_weights(self) -> None:
        """Apply ``init_cfg``, once, unless weights have already been loaded."""
        if not self.is_init and not self.has_loaded_weights:
            pretrained, others = contract.split_init_cfg(self.init_cfg)
            initialize(self, others)
            if pretrained:
                load_backbone(self, pretrained["checkpoint"], pretrained.get("prefix"))
                self._warn_of_fixed_new_norms()
            elif self.norm_eval or self.frozen_stages >= 0:
                print_log(
                    f"SCFormer has norm_eval={self.norm_eval} and frozen_stages="
                    f"{self.frozen_stages} over random weights, which can then never be learnt. "
                    "Unless a checkpoint is loaded next, give it weights or turn both off.",
                    "current",
                    logging.WARNING,
                )
        self.is_init = True

    def _warn_of_fixed_new_norms(self) -> None:
        fixed = [
            index
            for index, norm in self.out_norms.items()
            if isinstance(norm, _BatchNorm)
            and (self.norm_eval or int(index) < self.frozen_stages)
            and norm.running_mean is not None
            and not norm.running_mean.any()
        ]
        if fixed:
            print_log(
                f"The output norms of stages {', '.join(fixed)} have no statistics, and norm_eval "
                "or frozen_stages keeps it so: those maps will not be normalised.",
                "current",
                logging.WARNING,
            )

    @property
    def arch_record(self) -> dict[str, Any]:
        """The network's family, variant (None if custom) and shape, as plain data."""
        variant = next(
            (name for name, arch in SCFORMER_VARIANTS.items() if arch == self.arch), None
        )
        return json.loads(json.dumps({"type": "SCFormer", "name": variant, **asdict(self.arch)}))

    def builds(self, key: str) -> bool:
        """Whether a state-dict key belongs to a part that this instance has."""
        part, index, *_ = [*key.split("."), ""]
        if part == "stages":
            return not index.isdigit() or int(index) < len(self.stages)
        return part == "stem" or (part == "out_norms" and index in self.out_norms)

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Both PyTorch's and mmengine's loaders come through here, for a parent model too.
        first_conv = state_dict.get(prefix + self.first_conv_key)
        if first_conv is not None:
            self.has_loaded_weights |= (
                first_conv.shape == self.get_parameter(self.first_conv_key).shape
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _initialise(module: nn.Module) -> None:
    """Start the layers that mix channels small. Spatial convs keep PyTorch's fan-in scaling."""
    if isinstance(module, nn.Conv2d | nn.Linear):
        if isinstance(module, nn.Linear) or module.kernel_size == (1, 1):
            nn.init.normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
