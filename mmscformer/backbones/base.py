"""What the backbones share: their arguments, outputs, freezing and loading."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, TypeVar

import torch
from mmengine.logging import print_log
from mmengine.model import BaseModule, initialize
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..checkpoint.loading import load_backbone, read_for
from ..checkpoint.records import ArchRecord, InitialWeights
from ..errors import ConfigError
from .arguments import (
    InitCfg,
    check_arguments,
    check_booleans,
    resolve_arch,
    resolve_out_indices,
    split_init_cfg,
    stage_strides,
)
from .layers import (
    NormFactory,
    is_single_value_norm_error,
    norm_factory,
    run_with_recompute,
)

Stem = Callable[[Tensor], Tensor]
_Self = TypeVar("_Self", bound="StagedBackbone")


class StagedBackbone(BaseModule):
    """Maps (B, in_channels, H, W) of any size to a tuple of contiguous NCHW feature maps.

    The outputs have ``out_channels`` channels and strides ``out_strides``. Sizes are rounded up.

    Args:
        arch: A variant's name in any letter case, or a dict of the arch's fields.
        in_channels: Channels of the input.
        out_indices: Stages to return, from 0 to 3. Stages past the last one are not built.
        out_norm: Whether each returned feature map passes through a norm of its own.
        drop_path_rate: Stochastic depth in the last block; it rises linearly from 0.
        frozen_stages: -1 freezes nothing, 0 the stem, n the stem and n stages with their
            output norms.
        norm_eval: Whether BatchNorms keep their statistics fixed during training.
        norm_cfg: ``dict(type=...)`` with BN (the default), SyncBN or GN.
        with_cp: Whether to save memory with gradient checkpointing of each block.
        init_cfg: ``dict(type='Pretrained', checkpoint=...)``, which ``init_weights()`` loads. The
            checkpoint 'starter' is the variant's starter weights.
        pretrained: Must be None. It is here to explain the error when mmseg passes it on.
        output_stride: The largest stride. Later stages are dilated, and keep the same weights.
    """

    family: ClassVar[str]
    variants: ClassVar[Mapping[str, Any]]
    first_conv_key: ClassVar[str]
    output_strides: ClassVar[tuple[int, ...]] = (32,)  # The supported values of output_stride.
    min_export_size: ClassVar[int]  # A graph traced at this side or more works for every size.
    # The layout of internal feature maps (docs/speed.md). Channels-last trains slowly on torch 2.1.
    memory_format = torch.channels_last if torch.__version__ >= "2.2" else torch.contiguous_format
    is_init: bool
    is_fused = False
    initial_weights: InitialWeights | None = None  # What ``init_cfg`` has loaded.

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
        init_cfg: InitCfg = None,
        *,
        pretrained: None = None,
        output_stride: int = 32,
    ) -> None:
        if pretrained is not None:
            raise ConfigError(
                f"{self.family} got pretrained={pretrained!r}, which mmseg's base configs set for "
                "their own backbones. Write model = dict(pretrained=None, ...), and give weights "
                "as init_cfg=dict(type='Pretrained', checkpoint=FILE)."
            )
        check_arguments(in_channels, drop_path_rate, frozen_stages)
        check_booleans(out_norm=out_norm, norm_eval=norm_eval, with_cp=with_cp)
        split_init_cfg(init_cfg)  # Fails now if it is malformed.
        super().__init__(init_cfg)
        self.arch = resolve_arch(arch, self.variants, self.family)
        self.in_channels = in_channels
        self.out_indices = resolve_out_indices(out_indices)
        self.out_channels = tuple(self.arch.channels[i] for i in self.out_indices)
        self.strides = stage_strides(output_stride, self.output_strides, self.family)
        self.out_strides = tuple(self.strides[i] for i in self.out_indices)
        self.num_stages = max(self.out_indices) + 1
        self.frozen_stages = frozen_stages
        self.norm_eval = norm_eval
        self.with_cp = with_cp
        self.has_loaded_weights = False

        norm = norm_factory(norm_cfg)
        last_block = sum(self.arch.depths) - 1
        rates = (drop_path_rate * block / last_block for block in range(last_block + 1))
        depths = self.arch.depths[: self.num_stages]
        self._build_stages(norm, [[next(rates) for _ in range(depth)] for depth in depths])
        self.out_norms = nn.ModuleDict(
            {str(i): self._out_norm(norm, i) for i in sorted(self.out_indices) if out_norm}
        )
        self.apply(self._init_module)
        self.train()

    # Methods that subclasses implement

    def _build_stages(self, norm: NormFactory, drop_path_rates: list[list[float]]) -> None:
        raise NotImplementedError

    def _out_norm(self, norm: NormFactory, stage: int) -> nn.Module:
        return norm(self.arch.channels[stage])

    @staticmethod
    def _init_module(module: nn.Module) -> None:
        raise NotImplementedError

    @classmethod
    def describe_variant(cls, state: Mapping[str, Tensor]) -> str:
        """Name the variant whose stages a state dict holds, for messages."""
        raise NotImplementedError

    def stage_of(self, key: str) -> int | None:
        """Return the stage of a state-dict key: -1 for the stem, None if it is in no stage."""
        raise NotImplementedError

    def stem_module(self) -> nn.Module:
        raise NotImplementedError

    def enter_stage(self, stage: int, x: Tensor) -> Tensor:
        """Turn the output of the stem or the previous stage into the input of a stage's blocks."""
        raise NotImplementedError

    def blocks_of(self, stage: int) -> nn.ModuleList:
        """Return a stage's blocks. Each maps NCHW to NCHW, and has a ``mixer``."""
        raise NotImplementedError

    # Forward pass and freezing

    def forward(self, x: Tensor, stem: Stem | None = None) -> tuple[Tensor, ...]:
        """Return the feature maps of ``out_indices``. ``stem``, if given, replaces the stem."""
        try:
            maps = {
                i: self.out_norms[str(i)](feature_map) if self.out_norms else feature_map
                for i, feature_map in enumerate(self.stage_maps(x, stem))
                if i in self.out_indices
            }
        except ValueError as error:
            if not is_single_value_norm_error(error):
                raise
            raise ConfigError(
                f"An input of shape {tuple(x.shape)} gives BatchNorm only one value per channel. "
                "Use a batch of 2 or more, a larger image, or norm_cfg=dict(type='GN')."
            ) from error
        # Compiled mmcv's RoIAlign misreads channels-last input, and necks keep their layout.
        outputs = [maps[i].clone(memory_format=torch.contiguous_format) for i in self.out_indices]
        if self.training and len(maps) > 1 and torch.is_grad_enabled():
            zero = self._zero_from_every_parameter(maps[self.num_stages - 1])
            outputs = [output.add_(zero) for output in outputs]
        return tuple(outputs)

    def _zero_from_every_parameter(self, deepest: Tensor) -> Tensor:
        """Return a zero that depends on every parameter.

        DDP waits for every parameter's gradient, even if the model uses only some of the outputs.
        """
        # Sum empty slices, because multiplying by 0 would turn an overflow into NaN.
        parts = [deepest, *self.out_norms.parameters()]
        return torch.stack([part[:0].sum(dtype=deepest.dtype) for part in parts]).sum()

    def stage_maps(self, x: Tensor, stem: Stem | None = None) -> Iterator[Tensor]:
        """Yield each stage's feature map, before any output norm."""
        recompute = self.with_cp and torch.is_grad_enabled()

        def run(module: nn.Module, x: Tensor, stage: int) -> Tensor:
            is_trained = stage >= self.frozen_stages
            return run_with_recompute(module, x) if recompute and is_trained else module(x)

        x = x.contiguous(memory_format=self.layout_for(x.device, x.dtype))
        x = stem(x) if stem else run(self.stem_module(), x, -1)
        for stage in range(self.num_stages):
            x = self.enter_stage(stage, x)
            for block in self.blocks_of(stage):
                x = run(block, x, stage)
            yield x

    def layout_for(self, device: torch.device, dtype: torch.dtype) -> torch.memory_format:
        """Return ``memory_format``, or NCHW where channels-last is wrong or slow."""
        if device.type == "mps":  # Its gradients are reported to be wrong: PyTorch's bug 175190.
            return torch.contiguous_format
        if device.type == "cuda" and dtype == torch.float32 and not torch.is_autocast_enabled():
            # cuDNN would spend seconds preparing its depthwise convs for each new image size.
            return torch.contiguous_format
        return self.memory_format

    def train(self: _Self, mode: bool = True) -> _Self:
        if mode and self.is_fused:
            raise ConfigError("A fused model has no norms left to train. Train the original.")
        super().train(mode)
        if self.frozen_stages >= 0:
            for key, module in self.named_modules():
                if self._is_frozen(key):
                    module.training = False
            for key, parameter in self.named_parameters():
                if self._is_frozen(key):
                    parameter.requires_grad_(False)
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def _is_frozen(self, key: str) -> bool:
        part, index, *_ = [*key.split("."), ""]
        stage = int(index) if part == "out_norms" and index else self.stage_of(key)
        return stage is not None and stage < self.frozen_stages

    # Layer-wise learning rates

    def get_layer_depth(self, param_name: str, prefix: str = "") -> tuple[int, int]:
        """Return a parameter's layer index and the number of layers, for mmpretrain's layer decay.

        The stem is layer 0, each block is one layer, and everything else is in the last layer.
        """
        depths = [len(self.blocks_of(stage)) for stage in range(self.num_stages)]
        count = sum(depths) + 2
        key = param_name.removeprefix(prefix)
        stage = self.stage_of(key) if param_name.startswith(prefix) else None
        if stage is None:
            return count - 1, count
        if stage < 0:
            return 0, count
        # A stage's downsampling and position embedding belong to its first block's layer.
        block = re.search(r"blocks\d?\.(\d+)\.", key)
        return 1 + sum(depths[:stage]) + (int(block[1]) if block else 0), count

    # Loading

    def init_weights(self) -> None:
        """Apply ``init_cfg``, once, unless weights have already been loaded."""
        if not self.is_init and not self.has_loaded_weights:
            pretrained, others = split_init_cfg(self.init_cfg)
            initialize(self, others)
            if pretrained:
                source = pretrained["checkpoint"]
                checkpoint = read_for(self, source)
                load_backbone(self, checkpoint, pretrained.get("prefix"))
                self.initial_weights = checkpoint.as_initial_weights(str(source))
                self._warn_about_frozen_new_norms()
            elif self.norm_eval or self.frozen_stages >= 0:
                print_log(
                    f"{self.family} has norm_eval={self.norm_eval} and frozen_stages="
                    f"{self.frozen_stages} over random weights, which will never be trained. "
                    "Unless a checkpoint is loaded next, give it weights or turn both off.",
                    "current",
                    logging.WARNING,
                )
        self.is_init = True

    def _warn_about_frozen_new_norms(self) -> None:
        frozen = [
            index
            for index, norm in self.out_norms.items()
            if isinstance(norm, _BatchNorm)
            and (self.norm_eval or int(index) < self.frozen_stages)
            and norm.running_mean is not None
            and not norm.running_mean.any()
        ]
        if frozen:
            print_log(
                f"The output norms of stages {', '.join(frozen)} have no statistics, and norm_eval "
                "or frozen_stages stops them from collecting any. Those feature maps will not be "
                "normalised.",
                "current",
                logging.WARNING,
            )

    @property
    def arch_record(self) -> ArchRecord:
        """The network's family, variant (None if custom) and shape, as plain data."""
        variant = next((name for name, arch in self.variants.items() if arch == self.arch), None)
        shape = {key: value for key, value in asdict(self.arch).items() if value is not None}
        return json.loads(json.dumps({"type": self.family, "name": variant, **shape}))

    def builds(self, key: str) -> bool:
        """Return whether a state-dict key belongs to a part that this instance has."""
        part, index, *_ = [*key.split("."), ""]
        if part == "out_norms":
            return index in self.out_norms
        stage = self.stage_of(key)
        return stage is not None and stage < self.num_stages

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Both PyTorch's and mmengine's loaders call this, also when they load a parent model.
        first_conv = state_dict.get(prefix + self.first_conv_key)
        if first_conv is not None:
            if self.is_fused:
                raise ConfigError("A fused model takes no checkpoint. Load first, then fuse.")
            self.has_loaded_weights |= (
                first_conv.shape == self.get_parameter(self.first_conv_key).shape
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
