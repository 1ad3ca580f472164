"""Importing this registers the backbones with timm, as scformer_xxs ... iformer_large.

A model's state dict has the keys of the bundled ImageNet configs, so weights move both ways.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import print_log
from torch import Tensor, nn

from .backbones import BACKBONES
from .backbones.iformer import IFormer
from .backbones.layers import PooledLayerNorm
from .checkpoint.loading import load_backbone
from .checkpoint.reading import Checkpoint
from .checkpoint.starter import starter_file
from .checkpoint.state import matching_tensors
from .errors import ConfigError
from .extras import require

_timm, _features = require("timm.models"), require("timm.models._features")
# timm has an iformer_s and an iformer_l of its own, from another paper. These are the authors'.
_RENAMED = {"iformer_s": "iformer_small", "iformer_b": "iformer_base", "iformer_l": "iformer_large"}
_MODELS = {_RENAMED.get(name, name): variant for name, variant in BACKBONES.items()}
Indices = int | Sequence[int] | None


class TimmClassifier(nn.Module):
    """One of our backbones under timm's interface.

    Args:
        name: Its name in timm.
        num_classes: 0 for no linear layer.
        in_chans: Channels of the input.
        global_pool: 'avg', or '' to keep the map.
        drop_rate: Dropout before the linear layer.
        options: For the backbone, such as ``drop_path_rate`` or ``output_stride``.
    """

    def __init__(
        self,
        name: str,
        num_classes: int = 1000,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__()
        family, arch = _MODELS[name]
        self._settings = {"arch": arch, "in_channels": in_chans, "out_norm": False, **options}
        self.backbone = family(out_indices=3, **self._settings)
        self.num_features = self.head_hidden_size = self.backbone.out_channels[0]
        self.in_chans = in_chans
        order = (True, 1e-6) if family is IFormer else ()
        self.neck = PooledLayerNorm(self.num_features, *order)
        self.head: Any = nn.Sequential(OrderedDict(drop=nn.Dropout(drop_rate), fc=nn.Identity()))
        self.reset_classifier(num_classes, global_pool)
        names = {module: key for key, module in self.named_modules()}
        self.feature_info = [
            dict(
                num_chs=width,
                reduction=self.backbone.strides[i],
                module=names[self.backbone.blocks_of(i)[-1]],
            )
            for i, width in enumerate(self.backbone.arch.channels)
        ]

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool not in (None, "avg", ""):
            raise ConfigError(f"global_pool must be 'avg' or '', not {global_pool!r}.")
        if global_pool is not None:
            self.global_pool = global_pool
        self.num_classes, self.head.fc = num_classes, nn.Identity()
        if num_classes:
            like = next(self.backbone.parameters())
            self.head.fc = nn.Linear(self.num_features, num_classes).to(like.device, like.dtype)
            nn.init.normal_(self.head.fc.weight, std=0.01)
            nn.init.zeros_(self.head.fc.bias)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.backbone.with_cp = self._settings["with_cp"] = enable

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """For timm's ``layer_decay``: a parameter's layer, or if ``coarse`` its stage."""

        def stage(key: str) -> int:
            found = self.backbone.stage_of(key.removeprefix("backbone."))
            return 1 + (self.backbone.num_stages if found is None else found)

        return stage if coarse else lambda key: self.backbone.get_layer_depth(key, "backbone.")[0]

    def no_weight_decay(self) -> set[str]:
        exempt = ("temperature", "pos_embed")
        return {key for key, _ in self.named_parameters() if any(word in key for word in exempt)}

    def forward_features(self, x: Tensor) -> Tensor:
        return self.backbone(x)[-1]

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.neck([x])[0] if self.global_pool else self.neck.norm(x.movedim(1, -1))
        x = self.head.drop(x) if pre_logits else self.head(x)
        return x.movedim(-1, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_intermediates(
        self,
        x: Tensor,
        indices: Indices = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The stages' maps. ``norm`` changes nothing: the one norm is part of the head."""
        if output_fmt != "NCHW":
            raise ConfigError(f"output_fmt must be 'NCHW', not {output_fmt!r}.")
        taken, last = _features.feature_take_indices(len(self.feature_info), indices)
        stages = range(last + 1 if stop_early else len(self.feature_info))
        maps = [each for _, each in zip(stages, self.backbone.stage_maps(x), strict=False)]
        chosen = [maps[i].clone(memory_format=torch.contiguous_format) for i in taken]
        return chosen if intermediates_only else (maps[-1], chosen)

    def prune_intermediate_layers(
        self, indices: Indices = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Drop what would get no gradient from these stages."""
        taken, last = _features.feature_take_indices(len(self.feature_info), indices)
        if last + 1 < self.backbone.num_stages:
            shorter = type(self.backbone)(out_indices=last, **self._settings)
            shorter.load_state_dict(self.backbone.state_dict(), strict=False)
            self.backbone = shorter.to(next(self.backbone.parameters())).train(self.training)
        if prune_head:
            self.num_features = self.head_hidden_size = self.backbone.out_channels[0]
            self.reset_classifier(0, "")
            self.neck.norm = nn.Identity()  # type: ignore[assignment]
        return taken


class _Features(_features.FeatureGetterNet):  # type: ignore[name-defined]
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.model.set_grad_checkpointing(enable)


def _read_pretrained(model: TimmClassifier, cfg: Mapping[str, Any]) -> Checkpoint:
    """What the overlay names, or else the starter weights."""
    if cfg.get("state_dict"):
        return Checkpoint("the state dict", cfg["state_dict"])
    source = cfg.get("file") or cfg.get("url")
    if source and Path(source).is_dir():
        source = Path(source, "model.safetensors")
    if not source and cfg.get("hf_hub_id"):
        source = f"hf://{cfg['hf_hub_id']}/{cfg.get('hf_hub_filename') or 'model.safetensors'}"
    return Checkpoint.read(source or starter_file(model.backbone.arch_record))


def _load_pretrained(model: TimmClassifier, checkpoint: Checkpoint) -> None:
    """The whole backbone, from a model of any task, and what fits of the head."""
    load_backbone(model.backbone, checkpoint)
    head = [key for key in model.state_dict() if not key.startswith("backbone.")]
    given = {key: tensor for key, tensor in checkpoint.state.items() if key in head}
    model.load_state_dict(fitting := matching_tensors(given, model, checkpoint.name), strict=False)
    if new := [key for key in head if key not in fitting]:
        message = f"These start new, as {checkpoint.name} has none of their shape: {new}."
        print_log(message, "current")


def _entry_point(name: str) -> Callable[..., nn.Module]:
    def create(pretrained: bool = False, out_indices: Indices = (0, 1, 2, 3), **kwargs: Any) -> Any:
        model = _timm.build_model_with_cfg(
            TimmClassifier,
            name,
            False,
            feature_cfg=dict(out_indices=out_indices, feature_cls=_Features),
            name=name,
            **kwargs,
        )
        if pretrained:
            # Not timm's loader, which drops a head unless it has 1,000 classes.
            classifier = getattr(model, "model", model)
            _load_pretrained(classifier, _read_pretrained(classifier, model.pretrained_cfg))
        return model

    create.__name__ = create.__qualname__ = name
    return create


def _default_cfg(name: str) -> dict[str, Any]:
    first_conv = _MODELS[name][0].first_conv_key.removesuffix(".weight")
    return dict(
        input_size=(3, 224, 224),
        pool_size=(7, 7),
        crop_pct=0.9,
        interpolation="bicubic",
        first_conv=f"backbone.{first_conv}",
        classifier="head.fc",
    )


# timm looks this name up in the module of each entry point.
default_cfgs = _timm.generate_default_cfgs({name: _default_cfg(name) for name in _MODELS})
for _name in _MODELS:
    globals()[_name] = _timm.register_model(_entry_point(_name))
