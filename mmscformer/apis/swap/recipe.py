"""Adapts the settings that depend on the backbone: weights, preprocessing, optimiser and runner.

Each public function edits the config in place, and yields a description of each change.
"""

from collections.abc import Iterator

from ...errors import ConfigError
from ...optim import StagedLayerDecay, is_stock_layer_decay
from .backbone import BackboneSlot, has_pretrained_init
from .source import Settings, as_list, dicts_in, type_of

_MEAN = [123.675, 116.28, 103.53]  # ImageNet's statistics, in RGB order.
_STD = [58.395, 57.12, 57.375]
_ADAMW = dict(type="AdamW", lr=2e-4, weight_decay=0.05)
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
    paramwise = wrapper.get("paramwise_cfg") or {}
    if type_of(optimizer) not in _ADAPTIVE_OPTIMIZERS:
        wrapper["optimizer"] = dict(_ADAMW)
        paramwise.pop("bias_lr_mult", None)
        paramwise.update(norm_decay_mult=0.0, bias_decay_mult=0.0)
        wrapper["paramwise_cfg"] = paramwise
        yield f"AdamW at a learning rate of {_ADAMW['lr']}, in place of {type_of(optimizer)}"
        if "decode_head" in cfg["model"] and not paramwise.get("custom_keys"):
            paramwise["custom_keys"] = dict(head=dict(lr_mult=_SEGMENTOR_HEAD_LR_MULT))
            yield f"the heads get {_SEGMENTOR_HEAD_LR_MULT} times that learning rate"
        yield from _scale_schedule(cfg, _ADAMW["lr"] / optimizer["lr"])

    keys = paramwise.get("custom_keys") or {}
    for key in [key for key in keys if key.startswith("backbone.")]:  # They name the old layers.
        del keys[key]
    if not has_weights and keys.get("backbone", {}).get("lr_mult", 1) != 1:
        keys["backbone"]["lr_mult"] = 1.0
        yield "the backbone gets the full learning rate, because it starts from random weights"
    if is_stock_layer_decay(wrapper) or wrapper.get("constructor") == StagedLayerDecay.__name__:
        wrapper["constructor"] = StagedLayerDecay.__name__
        if has_weights:
            yield "layer-wise learning rate decay follows the new backbone's layers"
        else:
            paramwise["decay_rate"] = 1.0
            yield "layer-wise learning rate decay is off (decay_rate=1)"


def _scale_schedule(cfg: Settings, factor: float) -> Iterator[str]:
    """Scale the schedulers' absolute learning rates by ``factor``.

    mmseg's ``eta_min`` of 1e-4 is 1% of SGD's learning rate, but would be half of AdamW's.
    """
    for scheduler in as_list(cfg.get("param_scheduler")):
        for key in _SCHEDULER_LR_KEYS:
            if scheduler.get(key) and type_of(scheduler).endswith("LR"):
                scheduler[key] = float(f"{scheduler[key] * factor:.3g}")
                yield f"{type_of(scheduler)}'s {key} is scaled to match, to {scheduler[key]}"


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
