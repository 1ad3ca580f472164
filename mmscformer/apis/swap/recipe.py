"""What a config says for the old backbone's sake: weights, colours, optimiser.

Each function changes the settings that it is given, and yields what it did, in words.
"""

from collections.abc import Iterator

from ...errors import ConfigError
from ...optim import StagedLayerDecay, is_stock_layer_decay
from .backbone import BackboneSlot
from .source import Settings, as_list, dicts_in, type_of

_MEAN, _DEVIATION = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]  # ImageNet's, in RGB.
_ADAMW = dict(type="AdamW", lr=2e-4, weight_decay=0.05)
_ADAPTIVE = ("Adam", "AdamW", "MuonWithAdamW")
_RATES_IN_SCHEDULERS = ("eta_min", "eta_max")
_BGR_LOADERS = ("LoadImageFromFile", "LoadImageFromNDArray", "LoadMultiChannelImageFromFiles")
_IMPORTS = ("mmscformer", "mmscformer.engine")
_RUNNER = "MMSCFormerRunner"


def clear_old_weights(cfg: Settings, trunk: BackboneSlot) -> Iterator[str]:
    cleared = []
    if cfg.get("load_from"):
        cfg["load_from"] = None
        cleared.append("load_from")
    holders = {"model": cfg["model"], trunk.path: trunk.model}
    for path, holder in (holders | {f"{trunk.path}.backbone": trunk.wrapper or {}}).items():
        is_loaded = any(type_of(each) == "Pretrained" for each in as_list(holder.get("init_cfg")))
        for key in ["pretrained"] * bool(holder.get("pretrained")) + ["init_cfg"] * is_loaded:
            holder[key] = None
            cleared.append(f"{path}.{key}")
    if cleared:
        yield f"cleared {' and '.join(cleared)}: those weights are the old backbone's"


def feed_rgb(cfg: Settings, trunk: BackboneSlot) -> Iterator[str]:
    """Starting weights expect RGB of about unit deviation. A user's own statistics stay."""
    outer = cfg["model"].get("data_preprocessor") or cfg.get("data_preprocessor") or {}
    settings = outer.get("data_preprocessor", outer)
    if trunk.in_channels != 3 or not settings:
        return
    before = dict(settings)
    switch = "to_rgb" if type_of(settings) == "ReIDDataPreprocessor" else "bgr_to_rgb"
    if not settings.get(switch):
        if settings.get("rgb_to_bgr"):
            settings["rgb_to_bgr"] = False
        elif loader := _own_loader(cfg):
            yield f"left the colours alone: {loader} may give RGB. If not, set {switch}=True"
            return
        else:
            settings[switch] = True
        settings |= {key: list(settings[key])[::-1] for key in ("mean", "std") if settings.get(key)}
        yield "the model gets RGB, not BGR"
    if set(settings.get("std") or [1]) in ({1}, {255}):
        settings.update(mean=_MEAN, std=_DEVIATION)
        yield "images are normalised with ImageNet's mean and deviation"
    if settings != before and any(key.startswith("teacher") for key in trunk.model):
        raise ConfigError("its teacher shares the input, and expects other colours than we do.")


def _own_loader(cfg: Settings) -> str | None:
    """A step that reads images, in a colour order that we do not know."""
    for _, part in dicts_in(cfg.get("train_dataloader"), ""):
        first = type_of(next(iter(as_list(part.get("pipeline"))), None))
        if first.startswith("Load") and first not in _BGR_LOADERS:
            return first
    return None


def suit_optimiser(cfg: Settings, has_weights: bool) -> Iterator[str]:
    wrapper = cfg.get("optim_wrapper") or {}
    if not (optimizer := wrapper.get("optimizer")):
        return
    by_parameter = wrapper.get("paramwise_cfg") or {}
    if type_of(optimizer) not in _ADAPTIVE:
        wrapper["optimizer"] = dict(_ADAMW)
        by_parameter.pop("bias_lr_mult", None)
        by_parameter.update(norm_decay_mult=0.0, bias_decay_mult=0.0)
        wrapper["paramwise_cfg"] = by_parameter
        yield f"AdamW at a rate of {_ADAMW['lr']}, in place of {type_of(optimizer)}"
        yield from _scale_schedule(cfg, _ADAMW["lr"] / optimizer["lr"])

    keys = by_parameter.get("custom_keys") or {}
    for key in [key for key in keys if key.startswith("backbone.")]:  # They name the old layers.
        del keys[key]
    if not has_weights and keys.get("backbone", {}).get("lr_mult", 1) != 1:
        keys["backbone"]["lr_mult"] = 1.0
        yield "the backbone learns at the full rate, as it starts at random"
    if is_stock_layer_decay(wrapper) or wrapper.get("constructor") == StagedLayerDecay.__name__:
        wrapper["constructor"] = StagedLayerDecay.__name__
        if not has_weights:
            by_parameter["decay_rate"] = 1.0
        yield "layer-wise rates " + (
            "follow our layers" if has_weights else "are off (decay_rate=1)"
        )


def _scale_schedule(cfg: Settings, factor: float) -> Iterator[str]:
    """mmseg's floor of 1e-4 is a hundredth of SGD's rate, and would be half of ours."""
    for scheduler in as_list(cfg.get("param_scheduler")):
        for key in _RATES_IN_SCHEDULERS:
            if scheduler.get(key) and type_of(scheduler).endswith("LR"):
                scheduler[key] = float(f"{scheduler[key] * factor:.3g}")
                yield f"{type_of(scheduler)}'s {key} is scaled with it, to {scheduler[key]}"


def use_pytorchs_sync_norm(cfg: Settings) -> Iterator[str]:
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
