"""The backbones that configs name: the networks, with checked arguments, ``init_cfg`` and freezing.

They need mmengine, but neither mmcv nor a toolbox.
"""

import copy
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from mmengine.logging import print_log
from mmengine.model import initialize
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..checkpoint.initial_weights import STARTER_WEIGHTS, InitialWeights
from ..checkpoint.loading import load_backbone
from ..checkpoint.records import ArchRecord, InitialWeightsRecord
from ..checkpoint.trained_on import TrainedOn
from ..errors import ConfigError
from . import iformer, scformer
from .arguments import (
    InitCfg,
    check_arguments,
    check_booleans,
    check_output_stride,
    describe_variant,
    resolve_arch,
    resolve_out_indices,
    split_init_cfg,
    stage_shapes,
)
from .fuse import fuse_in_place
from .norms import PooledLayerNorm, norm_layer_of
from .scformer import NormLayer

_Self = TypeVar("_Self", bound="StagedBackbone")

# Not in norms.py, which would then be half imported when mmengine imports this file.
MODELS.register_module(module=PooledLayerNorm)


class StagedBackbone(nn.Module):
    """A mixin, which goes before one of the plain networks in a registered class's bases.

    The network's docstring describes its outputs and the arguments that are not listed here.

    Args:
        arch: A variant's name in any letter case, or a dict of the arch's fields.
        frozen_stages: -1 freezes nothing, 0 the stem, n the stem and n stages with their
            output norms.
        norm_eval: Whether BatchNorms keep their statistics fixed during training.
        norm_cfg: ``dict(type=...)`` with BN (the default), SyncBN or GN, in place of
            ``norm_layer``.
        init_cfg: ``dict(type='Pretrained', checkpoint=...)``, which ``init_weights()`` loads. The
            checkpoint 'starter' is the variant's starter weights.
        pretrained: Whether to load the starter weights now.
    """

    family: ClassVar[str]
    variants: ClassVar[Mapping[str, Any]]
    output_strides: ClassVar[tuple[int, ...]]  # The supported values of output_stride.
    first_conv_key: ClassVar[str]
    block_bias_pattern: ClassVar[str]  # Matches one key a block, and captures stage and position.
    is_fused = False
    __jit_unused_properties__ = ["arch_record", "memory_format", "stages"]
    if TYPE_CHECKING:
        with_cp: bool
        channels_last: bool

        def __getattr__(self, name: str) -> Any: ...  # The network sets most attributes.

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
        pretrained: bool | None = None,
        output_stride: int = 32,
        norm_layer: NormLayer | None = None,
    ) -> None:
        if pretrained not in (None, True, False):
            raise ConfigError(
                f"{self.family} got pretrained={pretrained!r}, and takes only True, for its "
                "starter weights. Give a file as init_cfg=dict(type='Pretrained', checkpoint=FILE)"
                ". If an mmseg base config set it, write model = dict(pretrained=None, ...)."
            )
        weights_cfg, other_initialisers = split_init_cfg(init_cfg)
        if pretrained and (weights_cfg or other_initialisers):
            raise ConfigError("pretrained=True and init_cfg both set the weights. Give only one.")
        if norm_layer is not None and norm_cfg is not None:
            raise ConfigError("norm_layer and norm_cfg both choose the norm. Give only one.")
        check_arguments(in_channels, drop_path_rate, frozen_stages)
        check_booleans(out_norm=out_norm, norm_eval=norm_eval, with_cp=with_cp)
        check_output_stride(output_stride, self.output_strides, self.family)
        super().__init__(
            arch=resolve_arch(arch, self.variants, self.family),
            in_channels=in_channels,
            out_indices=resolve_out_indices(out_indices),
            out_norm=out_norm,
            drop_path_rate=drop_path_rate,
            norm_layer=norm_layer or norm_layer_of(norm_cfg),
            with_cp=bool(with_cp),
            output_stride=int(output_stride),
        )
        self.frozen_stages = frozen_stages
        self.norm_eval = norm_eval
        self.init_cfg = copy.deepcopy(init_cfg)
        self.is_init = False
        self.has_loaded_weights = False
        self.initial_weights: InitialWeightsRecord | None = None
        self.trained_on = TrainedOn()  # The images that those weights have seen.
        self.register_forward_hook(_give_every_parameter_a_gradient)
        self.train()
        if pretrained:
            self._load_initial_weights(STARTER_WEIGHTS)

    def stage_of(self, key: str) -> int | None:
        """Return the stage of a state-dict key: -1 for the stem, None if it is in no stage."""
        raise NotImplementedError

    def blocks_of(self, stage: int) -> Sequence[Any]:
        """Return a stage's blocks. Each maps NCHW to NCHW, and has a ``mixer``."""
        raise NotImplementedError

    def stem_module(self) -> nn.Module:
        return self.get_submodule(self.first_conv_key.partition(".")[0])

    @property
    def memory_format(self) -> torch.memory_format:
        """The layout of the internal feature maps. docs/speed.md lists the exceptions."""
        return torch.channels_last if self.channels_last else torch.contiguous_format

    @memory_format.setter
    def memory_format(self, layout: torch.memory_format) -> None:
        self.channels_last = layout == torch.channels_last

    def reparameterize(self) -> None:
        """Fuse this backbone for inference. timm's ``reparameterize_model`` calls this."""
        fuse_in_place(self)

    # Freezing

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
                weights = InitialWeights.parse(pretrained["checkpoint"])
                self._load_initial_weights(weights, pretrained.get("prefix"))
            elif self.norm_eval or self.frozen_stages >= 0:
                print_log(
                    f"{self.family} has norm_eval={self.norm_eval} and frozen_stages="
                    f"{self.frozen_stages} over random weights, which will never be trained. "
                    "Unless a checkpoint is loaded next, give it weights or turn both off.",
                    "current",
                    logging.WARNING,
                )
        self.is_init = True

    def _load_initial_weights(self, weights: InitialWeights, prefix: str | None = None) -> None:
        checkpoint = weights.read(self.arch_record)
        load_backbone(self, checkpoint, prefix)
        self.initial_weights = weights.record(checkpoint)
        self.trained_on = checkpoint.trained_on
        self._warn_about_frozen_new_norms()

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

    @classmethod
    def describe_variant(cls, state: Mapping[str, Tensor]) -> str:
        """Name the variant whose stages a state dict holds, for messages."""
        return describe_variant(state, cls.block_bias_pattern, cls.variants, cls.family)

    @classmethod
    def variant_in(cls, state: Mapping[str, Tensor]) -> str | None:
        """Return the name of the variant whose four stages the state dict holds, if any."""
        names = {(arch.channels, arch.depths): name for name, arch in cls.variants.items()}
        return names.get(stage_shapes(state, cls.block_bias_pattern))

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


def _give_every_parameter_a_gradient(
    backbone: Any, inputs: tuple[Tensor], outputs: list[Tensor]
) -> None:
    """Add a zero that depends on every parameter to each output.

    DDP waits for every parameter's gradient, even if the model uses only some of the outputs.
    """
    if not torch.jit.is_scripting():
        _add_zero(backbone, outputs)


def _add_zero(backbone: StagedBackbone, outputs: Sequence[Tensor]) -> None:
    is_learning = backbone.training and torch.is_grad_enabled()
    if not is_learning or len(outputs) == 1 or isinstance(outputs[0], torch.fx.Proxy):
        return
    deepest = outputs[backbone.out_indices.index(backbone.num_stages - 1)]
    # Sum empty slices, because multiplying by 0 would turn an overflow into NaN.
    parts = [deepest, *backbone.out_norms.parameters()]
    zero = torch.stack([part[:0].sum(dtype=deepest.dtype) for part in parts]).sum()
    for output in outputs:
        output.add_(zero)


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
