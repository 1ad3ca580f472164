"""Importing this registers the backbones with timm, as scformer_xxs ... iformer_large.

A model's state dict has the keys of the bundled ImageNet configs, so weights move both ways.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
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
from .data.classes import NUM_IMAGENET_CLASSES
from .errors import ConfigError
from .extras import require

_timm = require("timm.models")
_features = require("timm.models._features")
# timm's own iformer_s and iformer_l are from another paper, so ours use the iFormer authors' names.
_RENAMED = {"iformer_s": "iformer_small", "iformer_b": "iformer_base", "iformer_l": "iformer_large"}
_MODELS = {_RENAMED.get(name, name): variant for name, variant in BACKBONES.items()}
Indices = int | Sequence[int] | None


class TimmClassifier(nn.Module):
    """One of our backbones under timm's interface.

    Args:
        name: Its name in timm.
        num_classes: 0 for no linear layer.
        in_chans: Channels of the input.
        global_pool: 'avg', or '' to keep the feature map.
        drop_rate: Dropout before the linear layer.
        options: The backbone's arguments, such as ``drop_path_rate`` or ``output_stride``.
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
        if family is IFormer:
            self.neck = PooledLayerNorm(self.num_features, norm_first=True, eps=1e-6)
        else:
            self.neck = PooledLayerNorm(self.num_features)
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
        self.num_classes = num_classes
        self.head.fc = nn.Identity()
        if num_classes:
            param = next(self.backbone.parameters())
            self.head.fc = nn.Linear(self.num_features, num_classes).to(param.device, param.dtype)
            nn.init.normal_(self.head.fc.weight, std=0.01)
            nn.init.zeros_(self.head.fc.bias)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.backbone.with_cp = self._settings["with_cp"] = enable

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Return a function from a parameter's name to its layer, or if ``coarse`` its stage."""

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
        """Return the stages' feature maps. ``norm`` is ignored: the only norm is in the head."""
        if output_fmt != "NCHW":
            raise ConfigError(f"output_fmt must be 'NCHW', not {output_fmt!r}.")
        selected, last = _features.feature_take_indices(len(self.feature_info), indices)
        num_stages = last + 1 if stop_early else len(self.feature_info)
        maps = list(islice(self.backbone.stage_maps(x), num_stages))
        chosen = [maps[i].clone(memory_format=torch.contiguous_format) for i in selected]
        return chosen if intermediates_only else (maps[-1], chosen)

    def prune_intermediate_layers(
        self, indices: Indices = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the layers that would get no gradient from the outputs of these stages."""
        selected, last = _features.feature_take_indices(len(self.feature_info), indices)
        if last + 1 < self.backbone.num_stages:
            shorter = type(self.backbone)(out_indices=last, **self._settings)
            shorter.load_state_dict(self.backbone.state_dict(), strict=False)
            self.backbone = shorter.to(next(self.backbone.parameters())).train(self.training)
        if prune_head:
            self.num_features = self.head_hidden_size = self.backbone.out_channels[0]
            self.reset_classifier(0, "")
            self.neck.norm = nn.Identity()  # type: ignore[assignment]
        return selected


class _Features(_features.FeatureGetterNet):  # type: ignore[name-defined]
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.model.set_grad_checkpointing(enable)


class _FeatureDict(_Features):
    """Returns the feature maps by name, as timm's ``FeatureDictNet`` does."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        names = map(str, self.out_map or self.out_indices)
        return OrderedDict(zip(names, super().forward(x), strict=True))


_FEATURE_CLASSES = {"list": _Features, "getter": _Features, "dict": _FeatureDict}


def _read_pretrained(model: TimmClassifier, cfg: Mapping[str, Any]) -> Checkpoint:
    """Read the checkpoint that ``pretrained_cfg_overlay`` names, or else the starter weights."""
    if cfg.get("state_dict"):
        return Checkpoint("the state dict", cfg["state_dict"])
    source = cfg.get("file") or cfg.get("url")
    if source and Path(source).is_dir():
        source = Path(source, "model.safetensors")
    if not source and cfg.get("hf_hub_id"):
        source = f"hf://{cfg['hf_hub_id']}/{cfg.get('hf_hub_filename') or 'model.safetensors'}"
    return Checkpoint.read(source or starter_file(model.backbone.arch_record))


def _load_pretrained(model: TimmClassifier, checkpoint: Checkpoint) -> None:
    """Load the whole backbone from a model of any task, and the head's tensors that fit."""
    load_backbone(model.backbone, checkpoint)
    head = [key for key in model.state_dict() if not key.startswith("backbone.")]
    given = {key: tensor for key, tensor in checkpoint.state.items() if key in head}
    fitting = matching_tensors(given, model, checkpoint.name)
    model.load_state_dict(fitting, strict=False)
    new = [key for key in head if key not in fitting]
    if new:
        message = f"These start new, as {checkpoint.name} has no tensors that fit them: {new}."
        # With the default head, the caller probably expects ImageNet's predictions.
        is_unexpected = model.num_classes == NUM_IMAGENET_CLASSES
        print_log(message, "current", logging.WARNING if is_unexpected else logging.INFO)


def _entry_point(name: str) -> Callable[..., nn.Module]:
    def create(pretrained: bool = False, out_indices: Indices = (0, 1, 2, 3), **kwargs: Any) -> Any:
        device, dtype = kwargs.pop("device", None), kwargs.pop("dtype", None)
        kind = kwargs.pop("feature_cls", None) or "list"
        feature_cls = _FEATURE_CLASSES.get(kind.lower(), kind) if isinstance(kind, str) else kind
        feature_cfg = dict(out_indices=out_indices, feature_cls=feature_cls)
        if "out_map" in kwargs:
            feature_cfg["out_map"] = kwargs.pop("out_map")
        model = _timm.build_model_with_cfg(
            TimmClassifier, name, False, feature_cfg=feature_cfg, name=name, **kwargs
        )
        if pretrained:
            # timm's own loader would drop any head that does not have 1,000 classes.
            classifier = getattr(model, "model", model)
            _load_pretrained(classifier, _read_pretrained(classifier, model.pretrained_cfg))
        return model.to(device=device, dtype=dtype)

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
