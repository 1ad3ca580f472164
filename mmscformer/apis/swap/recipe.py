"""Adapts the settings that depend on the backbone: weights, preprocessing, optimiser and runner.

Each public function edits the config in place, and yields a description of each change.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...engine.config_keys import ConfigKey
from ...engine.freezing import restore_backbone_lr
from ...engine.schedule import outline_schedule
from ...errors import ConfigError
from ...optim import StagedLayerDecay, is_stock_layer_decay
from ...text import format_list
from .backbone import BackboneSlot, has_pretrained_init
from .source import Settings, as_list, dicts_in, type_of

_MEAN = [123.675, 116.28, 103.53]  # ImageNet's statistics, in RGB order.
_STD = [58.395, 57.12, 57.375]
_LR = 2e-4
_WEIGHT_DECAY = 0.05
_USUAL_GPUS = {"mmdet": 8, "mmseg": 4}
_MMDET_DEFAULT_TOTAL = 16
_GPUS_AND_BATCH = re.compile(r"_(\d+)xb(\d+)")  # As in segformer_mit-b0_8xb2-160k_ade20k.py.
_SEGMENTOR_HEAD_LR_MULT = 10  # A higher rate did not help a detector: see docs/results.md.
_ADAPTIVE_OPTIMIZERS = ("Adam", "AdamW", "MuonWithAdamW")
_SCHEDULER_LR_KEYS = ("eta_min", "eta_max")
_BGR_LOADERS = ("LoadImageFromFile", "LoadImageFromNDArray", "LoadMultiChannelImageFromFiles")
_IMPORTS = ("mmscformer", "mmscformer.engine")
_RUNNER = "MMSCFormerRunner"


def clear_old_weights(cfg: Settings, slot: BackboneSlot) -> Iterator[str]:
    cleared = []
    if cfg.get("load_from"):
        cfg["load_from"] = None
        cleared.append("load_from")
    holders = {"model": cfg["model"], slot.path: slot.model}
    if slot.wrapper:
        holders[f"{slot.path}.backbone"] = slot.wrapper
    for path, holder in holders.items():
        if holder.get("pretrained"):
            holder["pretrained"] = None
            cleared.append(f"{path}.pretrained")
        if has_pretrained_init(holder):
            holder["init_cfg"] = None
            cleared.append(f"{path}.init_cfg")
    if cleared:
        yield f"cleared {' and '.join(cleared)}: those weights are the old backbone's"


def use_rgb_input(cfg: Settings, slot: BackboneSlot) -> Iterator[str]:
    """Use RGB input with a std near 1, as pretrained weights expect. Custom statistics stay."""
    outer = cfg["model"].get("data_preprocessor") or cfg.get("data_preprocessor") or {}
    settings = outer.get("data_preprocessor", outer)
    if slot.in_channels != 3 or not settings:
        return
    before = dict(settings)
    rgb_key = "to_rgb" if type_of(settings) == "ReIDDataPreprocessor" else "bgr_to_rgb"
    if not settings.get(rgb_key):
        loader = _custom_loader(cfg)
        if settings.get("rgb_to_bgr"):
            settings["rgb_to_bgr"] = False
        elif loader:
            yield f"kept the channel order: {loader} may give RGB. If not, set {rgb_key}=True"
            return
        else:
            settings[rgb_key] = True
        settings |= {key: list(settings[key])[::-1] for key in ("mean", "std") if settings.get(key)}
        yield "the model gets RGB, not BGR"
    if set(settings.get("std") or [1]) in ({1}, {255}):
        settings.update(mean=_MEAN, std=_STD)
        yield "images are normalised with ImageNet's mean and std"
    if settings != before and any(key.startswith("teacher") for key in slot.model):
        raise ConfigError("its teacher shares the input, but needs different preprocessing.")


def _custom_loader(cfg: Settings) -> str | None:
    """Return the type of an image loader whose channel order is unknown, if the config has one."""
    for _, part in dicts_in(cfg.get("train_dataloader"), ""):
        first = type_of(next(iter(as_list(part.get("pipeline"))), None))
        if first.startswith("Load") and first not in _BGR_LOADERS:
            return first
    return None


def adapt_optimizer(cfg: Settings, has_weights: bool) -> Iterator[str]:
    wrapper = cfg.get("optim_wrapper") or {}
    optimizer = wrapper.get("optimizer")
    if not optimizer:
        return
    if type_of(optimizer) not in _ADAPTIVE_OPTIMIZERS:
        yield from _use_adamw(cfg)
    paramwise = wrapper.get("paramwise_cfg") or {}
    keys = paramwise.get("custom_keys") or {}
    old_layers = [key for key in keys if key.startswith("backbone.") and key != "backbone."]
    for key in old_layers:
        del keys[key]
    if old_layers:
        yield f"dropped the custom_keys of the old backbone's layers: {format_list(old_layers)}"
    if not has_weights and restore_backbone_lr(wrapper):
        yield "the backbone gets the full learning rate, because it starts from random weights"
    if is_stock_layer_decay(wrapper) or wrapper.get("constructor") == StagedLayerDecay.__name__:
        wrapper["constructor"] = StagedLayerDecay.__name__
        if has_weights:
            yield "layer-wise learning rate decay follows the new backbone's layers"
        else:
            paramwise["decay_rate"] = 1.0
            yield "layer-wise learning rate decay is off (decay_rate=1)"


def _use_adamw(cfg: Settings) -> Iterator[str]:
    wrapper = cfg["optim_wrapper"]
    old = wrapper["optimizer"]
    paramwise = wrapper["paramwise_cfg"] = wrapper.get("paramwise_cfg") or {}
    wrapper["optimizer"] = dict(type="AdamW", lr=_LR, weight_decay=0.0)
    yield f"AdamW at a learning rate of {_LR}, in place of {type_of(old)} at {old['lr']}"
    if old.get("weight_decay"):
        wrapper["optimizer"]["weight_decay"] = _WEIGHT_DECAY
        yield f"its decoupled weight decay is {_WEIGHT_DECAY}, in place of {old['weight_decay']}"
        for part in ("norm", "bias"):
            if f"{part}_decay_mult" not in paramwise:
                paramwise[f"{part}_decay_mult"] = 0.0
                yield f"{part}_decay_mult is 0"
    if paramwise.pop("bias_lr_mult", None) is not None:
        yield "dropped bias_lr_mult, which was for SGD"
    if "decode_head" in cfg["model"] and not paramwise.get("custom_keys"):
        if any(type_of(item) == "OneCycleLR" for item in as_list(cfg.get("param_scheduler"))):
            yield "the heads get the backbone's learning rate, because OneCycleLR ignores lr_mult"
        else:
            paramwise["custom_keys"] = dict(head=dict(lr_mult=_SEGMENTOR_HEAD_LR_MULT))
            yield f"the heads get {_SEGMENTOR_HEAD_LR_MULT} times that learning rate"
    yield from _scale_schedule(cfg, _LR / old["lr"])


def _scale_schedule(cfg: Settings, factor: float) -> Iterator[str]:
    """Scale the schedulers' absolute learning rates by ``factor``.

    mmseg's ``eta_min`` of 1e-4 is 1% of SGD's learning rate, but would be half of AdamW's.
    """
    for scheduler in as_list(cfg.get("param_scheduler")):
        for key in _SCHEDULER_LR_KEYS:
            if scheduler.get(key) and type_of(scheduler).endswith("LR"):
                scheduler[key] = float(f"{scheduler[key] * factor:.3g}")
                yield f"{type_of(scheduler)}'s {key} is scaled to match, to {scheduler[key]}"


def keep_recipe(cfg: Settings, files: Sequence[Path]) -> Iterator[str]:
    """Record the total batch and the length, so that they hold on any number of devices.

    Args:
        cfg: The config.
        files: The source config, and then its bases.
    """
    loader = cfg.get("train_dataloader")
    if not loader:
        return
    if outline_schedule(cfg) and "recipe_schedule" not in cfg:
        cfg["recipe_schedule"] = outline_schedule(cfg)
        yield "the schedule follows a change of the run's length"
    scaling = cfg.get("auto_scale_lr") or {}
    has_own_plan = (
        scaling.get("enable")
        or ConfigKey.ACCUMULATE.get(cfg)
        or ConfigKey.DEFAULT_BATCH_SIZE.get(cfg)
        or (cfg.get("optim_wrapper") or {}).get("accumulative_counts", 1) > 1
    )
    if has_own_plan:
        return
    size = loader.get("batch_size", 1)
    total, origin = _total_batch(cfg, files)
    cfg["auto_scale_lr"] = {**scaling, "enable": False, "base_batch_size": total}
    cfg["default_batch_size"] = size
    yield f"the total batch is {total} on any number of devices, {origin}"


def _total_batch(cfg: Settings, files: Sequence[Path]) -> tuple[int, str]:
    """Return the source's total batch, and where that figure comes from."""
    stated = (cfg.get("auto_scale_lr") or {}).get("base_batch_size")
    size = cfg["train_dataloader"].get("batch_size", 1)
    for file in files:
        match = _GPUS_AND_BATCH.search(file.name)
        # Some of mmdet's configs inherit a base_batch_size that their own name contradicts.
        if match and (not stated or (int(match[2]) == size and stated == _MMDET_DEFAULT_TOTAL)):
            return int(match[1]) * int(match[2]), f"as the name {file.name} says"
    if stated:
        return stated, "as auto_scale_lr.base_batch_size says"
    gpus = _USUAL_GPUS[cfg["default_scope"]]
    return gpus * size, (
        f"from {cfg['default_scope']}'s usual {gpus} GPUs. The source does not state it: if it is "
        "another, set auto_scale_lr.base_batch_size"
    )


def use_torch_sync_bn(cfg: Settings) -> Iterator[str]:
    norms = [part for _, part in dicts_in(cfg["model"], "") if part.get("type") == "MMSyncBN"]
    for norm in norms:
        norm["type"] = "SyncBN"
    if norms:
        yield "SyncBN in place of MMSyncBN, which needs compiled mmcv"


def use_our_runner(cfg: Settings) -> Iterator[str]:
    imports = cfg.get("custom_imports") or {}
    names = list(dict.fromkeys([*as_list(imports.get("imports")), *_IMPORTS]))
    cfg["custom_imports"] = {**imports, "imports": names}
    runner = cfg.get("runner_type") or "Runner"
    if runner == "Runner":
        cfg["runner_type"] = _RUNNER
        yield "it runs on our Runner, whose checkpoints open on current PyTorch"
    elif runner != _RUNNER:
        yield f"kept your {runner}; with runner_type='{_RUNNER}' checkpoints open and resume safely"
    if cfg.get("work_dir"):
        cfg["work_dir"] = None
        yield "cleared work_dir, so that the old model's runs are not mixed with this one's"
