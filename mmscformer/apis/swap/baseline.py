"""``train --backbone``: puts a timm model into a config, and leaves its recipe as it is."""

import os
import re
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope

from ...backbones.baseline import TimmBaseline
from ...errors import ConfigError
from ...extras import require
from ...fileio import PathLike
from . import recipe
from .backbone import Probe, find_backbone, fit_widths, without_weights
from .smoke_test import describe_error
from .source import Settings, plain_copy, type_of

# The papers' ResNets are torchvision's. timm's default weights for them are from another recipe.
_TORCHVISION_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_KEPT_SETTINGS = ("drop_path_rate", "with_cp", "norm_eval")
_OUR_VARIANT = re.compile(r"(scformer|iformer)_[a-z]+")


def use_baseline(cfg: Config, name: str, pretrained: PathLike | bool | None) -> None:
    """Replace the config's backbone, in place, and fit the neck and the input's mean and std.

    Args:
        cfg: An mmdet or mmseg config.
        name: A timm model, with or without the tag of its weights.
        pretrained: A file in place of the tag's weights, or False for random ones.
    """
    if cfg.get("default_scope") not in ("mmdet", "mmseg"):
        raise ConfigError("--backbone takes a detector's or a segmentor's config.")
    timm = require("timm")
    name = name.removeprefix("timm/")
    name = f"{name}.tv_in1k" if name in _TORCHVISION_RESNETS else name
    architecture = name.partition(".")[0]
    try:
        timm_cfg = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        raise ConfigError(
            f"--backbone {name}: {error} Give a name from timm.list_models(pretrained=True)."
        ) from error
    if timm_cfg.tag:  # The record then says which weights these were.
        name = f"{architecture}.{timm_cfg.tag}"
    settings = plain_copy({key: cfg.get(key) for key in ("model", "load_from", "train_dataloader")})
    model = settings["model"]
    slot = find_backbone(model)
    old_model, old = plain_copy(slot.model), slot.backbone
    with DefaultScope.overwrite_default_scope(cfg.default_scope), torch.random.fork_rng(devices=[]):
        probe = Probe(slot)
        old_maps = probe.run([old])
        strides = probe.measure(old_maps, type_of(old)).strides
        new: Settings = dict(type=TimmBaseline.__name__, model_name=architecture)
        new["out_strides"] = tuple(strides)
        new |= {key: old[key] for key in _KEPT_SETTINGS if key in old}
        if slot.in_channels != 3:
            new["in_channels"] = slot.in_channels
        if type_of(old.get("norm_cfg")) == "SyncBN":
            new["norm_cfg"] = dict(type="SyncBN")
        if pretrained is not False:
            source = name if pretrained in (None, True) else f"{name}={os.fspath(pretrained)}"
            new["init_cfg"] = dict(type="Pretrained", checkpoint=source)
        slot.replace_backbone(new)
        backbone = MODELS.build(without_weights(new))
        if _leaves_parameters_unused(backbone):
            cfg.find_unused_parameters = True
        fit_widths(slot, probe, old_model, old_maps, list(backbone.out_channels))
    # These two yield descriptions of their changes, which the run's copy of the config shows.
    list(recipe.clear_old_weights(settings, slot))
    list(recipe.use_rgb_input(settings, slot))
    if slot.in_channels == 3 and model.get("data_preprocessor"):
        for key in ("mean", "std"):
            model["data_preprocessor"][key] = [round(255 * x, 3) for x in getattr(timm_cfg, key)]
    cfg.model = model
    cfg.load_from = settings["load_from"]


def baseline_work_dir(config_dir: Path, name: str) -> Path:
    """Return the default work directory of a baseline, given that of the config itself."""
    name = name.removeprefix("timm/")
    renamed, count = _OUR_VARIANT.subn(lambda _: name, config_dir.name, count=1)
    return config_dir.with_name(renamed if count else f"{config_dir.name}_{name}")


def _leaves_parameters_unused(backbone: TimmBaseline) -> bool:
    """Try a training step on an image that is not square, which some networks cannot take."""
    try:
        outputs = backbone(torch.randn(2, backbone.in_channels, 160, 288))
    except (AssertionError, RuntimeError) as error:
        raise ConfigError(
            f"timm's {backbone.model_name} cannot take images of any size, as dense tasks need. "
            f"Choose another network. {describe_error(error)}"
        ) from error
    torch.stack([output.sum() for output in outputs]).sum().backward()
    return any(param.grad is None for param in backbone.parameters() if param.requires_grad)
