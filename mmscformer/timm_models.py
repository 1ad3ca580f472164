"""Importing this registers the backbones with timm, as scformer_xxs ... iformer_large.

A model's state dict has the keys of the bundled ImageNet configs, so weights move both ways.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import print_log
from torch import Tensor, nn

from .backbones.norms import PooledLayerNorm
from .backbones.registered import BACKBONES, IFormer
from .checkpoint.loading import load_backbone
from .checkpoint.reading import Checkpoint
from .checkpoint.starter import FOLDER, starter_file
from .checkpoint.state import matching_tensors
from .data.classes import NUM_IMAGENET_CLASSES
from .errors import CheckpointError, ConfigError
from .extras import require
from .remote import TIMM_WEIGHT_FILES, timm_weights_in

_timm = require("timm.models")
_features = require("timm.models._features")
_layers = require("timm.layers")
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
        norm_layer: Replaces BatchNorm. A class, or a name that timm knows.
        options: The backbone's arguments, such as ``drop_path_rate`` or ``output_stride``.
    """

    def __init__(
        self,
        name: str,
        num_classes: int = 1000,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        norm_layer: str | Callable[[int], nn.Module] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.name = name
        family, arch = _MODELS[name]
        self._settings = {"arch": arch, "in_channels": in_chans, "out_norm": False, **options}
        self._settings["norm_layer"] = _layers.get_norm_layer(norm_layer)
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
                module=names[self.backbone.stages[i]],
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
        is_pooled = self.global_pool == "avg"
        x = self.neck([x])[0] if is_pooled else self.neck.norm(x.permute(0, 2, 3, 1))
        x = self.head.drop(x)
        if not pre_logits:
            x = self.head.fc(x)
        return x if is_pooled else x.permute(0, 3, 1, 2)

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
        stem_output = self.backbone.forward_stem(x)
        feature_maps = self.backbone.forward_stages(stem_output, last if stop_early else 3)
        chosen = _contiguous_copies(feature_maps, selected)
        return chosen if intermediates_only else (feature_maps[-1], chosen)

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


def _contiguous_copies(feature_maps: list[Tensor], indices: list[int]) -> list[Tensor]:
    return [feature_maps[index].clone(memory_format=torch.contiguous_format) for index in indices]


class _Features(_features.FeatureGetterNet):  # type: ignore[name-defined]
    """What ``features_only`` gives. Unlike timm's class, this one can be scripted."""

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.model.set_grad_checkpointing(enable)

    def feature_maps(self, x: Tensor) -> list[Tensor]:
        stem_output = self.model.backbone.forward_stem(x)
        return _contiguous_copies(self.model.backbone.forward_stages(stem_output), self.out_indices)

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.feature_maps(x)


class _FeatureDict(_Features):
    """Returns the feature maps by name, as timm's ``FeatureDictNet`` does."""

    def __init__(self, model: TimmClassifier, **options: Any) -> None:
        super().__init__(model, **options)
        self.names = [str(name) for name in self.out_map or self.out_indices]

    def forward(self, x: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        named: dict[str, Tensor] = OrderedDict()
        for index, feature_map in enumerate(self.feature_maps(x)):
            named[self.names[index]] = feature_map
        return named


_FEATURE_CLASSES = {"list": _Features, "getter": _Features, "dict": _FeatureDict}


def _read_pretrained(model: TimmClassifier, cfg: Any) -> Checkpoint:
    """Read the checkpoint that a ``PretrainedCfg`` names, or else the starter weights."""
    if cfg.state_dict:
        return Checkpoint("the state dict", cfg.state_dict)
    # An overlay keeps the default cfg's file, which must not hide the overlay's URL or hub name.
    if cfg.file and cfg.file != _default_cfg(model.name).get("file"):
        return Checkpoint.read(timm_weights_in(Path(cfg.file)))
    if cfg.url:
        return Checkpoint.read(cfg.url)
    if cfg.hf_hub_id:
        return _read_from_hub(cfg.hf_hub_id, cfg.hf_hub_filename)
    return Checkpoint.read(starter_file(model.backbone.arch_record))


def _read_from_hub(repository: str, filename: str | None) -> Checkpoint:
    errors = []
    for name in [filename] if filename else TIMM_WEIGHT_FILES:
        try:
            return Checkpoint.read(f"hf://{repository}/{name}")
        except CheckpointError as error:
            errors.append(error)
    raise errors[0]


def _load_pretrained(model: TimmClassifier, checkpoint: Checkpoint, with_head: bool) -> None:
    """Load the whole backbone from a model of any task, and the head's tensors that fit."""
    load_backbone(model.backbone, checkpoint)
    if not with_head:
        return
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
        cfg = _timm.resolve_pretrained_cfg(
            name, kwargs.get("pretrained_cfg"), kwargs.get("pretrained_cfg_overlay")
        )

        def build_classifier(**options: Any) -> TimmClassifier:
            classifier = TimmClassifier(name, **options)
            if pretrained:
                # timm's own loader would drop any head that does not have 1,000 classes.
                checkpoint = _read_pretrained(classifier, cfg)
                _load_pretrained(classifier, checkpoint, not kwargs.get("features_only"))
            return classifier.to(device=device, dtype=dtype)

        return _timm.build_model_with_cfg(
            build_classifier, name, False, feature_cfg=feature_cfg, **kwargs
        )

    create.__name__ = create.__qualname__ = name
    return create


def _default_cfg(name: str) -> dict[str, Any]:
    first_conv = _MODELS[name][0].first_conv_key.removesuffix(".weight")
    cfg = dict(
        input_size=(3, 224, 224),
        pool_size=(7, 7),
        crop_pct=0.9,
        interpolation="bicubic",
        first_conv=f"backbone.{first_conv}",
        classifier="head.fc",
    )
    starter = FOLDER / f"{name}.pth"
    if starter.is_file():
        cfg["file"] = str(starter)
    return cfg


# timm looks this name up in the module of each entry point.
default_cfgs = _timm.generate_default_cfgs({name: _default_cfg(name) for name in _MODELS})
for _name in _MODELS:
    globals()[_name] = _timm.register_model(_entry_point(_name))
