"""Makes sure that no part of a backbone is frozen at random weights."""

from typing import Any

from mmengine.config import Config
from torch import nn

from ..backbones.registered import backbones_in
from ..errors import ConfigError


def unfreeze_backbone(cfg: Config) -> list[str]:
    """Undo the settings that protect pre-trained weights, in place, and return the new ones."""
    backbone = cfg.model.backbone
    changes = []
    if backbone.get("frozen_stages", -1) >= 0:
        backbone.frozen_stages = -1
        changes.append("frozen_stages=-1")
    if backbone.get("norm_eval"):
        backbone.norm_eval = False
        changes.append("norm_eval=False")
    if (backbone.get("norm_cfg") or {}).get("requires_grad") is False:
        backbone.norm_cfg = {**backbone.norm_cfg, "requires_grad": True}  # Heads may share it.
        changes.append("norm_cfg.requires_grad=True")
    if restore_backbone_lr(cfg.optim_wrapper):
        changes.append("lr_mult=1")
    return changes


def restore_backbone_lr(optim_wrapper: dict[str, Any]) -> bool:
    """Give the backbone the full learning rate, and return whether that changed the config."""
    custom_keys = (optim_wrapper.get("paramwise_cfg") or {}).get("custom_keys") or {}
    is_changed = False
    for key in ("backbone", "backbone."):
        if custom_keys.get(key, {}).get("lr_mult", 1) != 1:
            custom_keys[key]["lr_mult"] = 1.0
            is_changed = True
    return is_changed


def check_nothing_random_is_frozen(model: nn.Module) -> None:
    for backbone in backbones_in(model):
        if not backbone.has_loaded_weights and (backbone.norm_eval or backbone.frozen_stages >= 0):
            raise ConfigError(
                f"The backbone has random weights, which frozen_stages={backbone.frozen_stages} "
                f"and norm_eval={backbone.norm_eval} would keep from being trained. Give weights "
                "with --pretrained, or add --no-pretrained, which turns both off."
            )
