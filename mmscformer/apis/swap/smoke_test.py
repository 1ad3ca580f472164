"""Checks a config with one training step and one prediction on dummy images."""

import traceback
from pathlib import Path
from typing import NamedTuple

import torch
from mmengine.config import Config
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from mmengine.optim import build_optim_wrapper

from ...backbones.registered import backbones_in
from ...errors import CheckpointError, ConfigError, UserError
from ...inference.load_model import build_model
from ...tasks import PredictionTask, task_of
from ...text import format_list
from .backbone import find_backbone, without_weights
from .source import Settings, dicts_in, plain_copy

# Input sizes to try, fastest first. A re-identification model needs a tall image, and SSD needs a
# large one because it downsamples many times.
_SIZES = ((128, 128), (256, 128), (256, 256), (512, 512))
_MAX_BOXES = 16


class _Failure(NamedTuple):
    has_trained: bool
    reason: str


class _PredictionError(Exception):
    """Wraps an error from the prediction, to tell it from an error in training."""


def smoke_test(cfg: Config, original: Settings | None = None) -> list[str]:
    """Run one training step and one prediction with ``cfg``.

    Returns:
        A warning if ``cfg`` and ``original`` both train but fail to predict in the same way, which
        random weights alone can cause. Otherwise an empty list.

    Raises:
        ConfigError: Any other failure. The message says whether ``original`` fails that way too.
    """
    failure = _find_failure(cfg)
    if not failure:
        return []
    if not original or _find_failure(Config(without_weights(original))) != failure:
        raise ConfigError(f"the smoke test fails with the new backbone. {failure.reason}")
    if not failure.has_trained:
        raise ConfigError(f"it does not run here with its own backbone either. {failure.reason}")
    return [
        f"WARNING: it trains, but a test prediction fails with either backbone. {failure.reason}"
    ]


def describe_error(error: Exception) -> str:
    """Return a one-line summary. An error without a message is described by its source line."""
    if isinstance(error, UserError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:300] or f"{Path(frame.filename).name}: {frame.line}"
    return f"{type(error).__name__}: {text}"


def _find_failure(cfg: Config) -> _Failure | None:
    for size in _SIZES:
        try:
            _step_and_predict(cfg, size)
            return None
        except CheckpointError:
            raise
        except Exception as error:  # The toolbox's or the user's code can raise anything.
            has_trained = isinstance(error, _PredictionError)
            cause = error.args[0] if has_trained else error
            failure = _Failure(has_trained, describe_error(cause))
            if isinstance(cause, UserError) or not isinstance(cause, RuntimeError | ValueError):
                break  # Another input size would not help.
    return failure


def _step_and_predict(cfg: Config, size: tuple[int, int]) -> None:
    settings = plain_copy(cfg.model)
    slot = find_backbone(settings)
    small = _shrink(without_weights(settings), size)
    find_backbone(small).replace_backbone(slot.backbone)  # Test loading its weights too.
    outer = _shrink(plain_copy(cfg.get("data_preprocessor") or {}), size)
    scope = cfg.default_scope
    model = build_model(Config(dict(model=small, data_preprocessor=outer, default_scope=scope)))
    model.init_weights()
    task = task_of(cfg)
    assert isinstance(task, PredictionTask)
    training, testing = task.dummy_batches(model, (slot.in_channels, *size))
    if cfg.get("optim_wrapper"):
        _train_once(model, cfg, training)
    model.eval()
    try:
        with torch.no_grad():
            model.test_step(testing)
    except Exception as error:
        raise _PredictionError(error) from error


def _train_once(model: BaseModel, cfg: Config, batch: object) -> None:
    wrapper = {**cfg.optim_wrapper, "type": "OptimWrapper", "accumulative_counts": 1}
    for key in ("loss_scale", "dtype", "use_fsdp"):  # Mixed precision needs a GPU.
        wrapper.pop(key, None)
    optim_wrapper = build_optim_wrapper(model, wrapper)
    trainable = {
        name: param
        for backbone in backbones_in(model)
        for name, param in backbone.named_parameters()
        if param.requires_grad
    }
    hub = MessageHub.get_current_instance()
    for key in ("epoch", "iter"):  # TOOD and YOLOX expect a Runner to set these.
        hub.update_info(key, hub.get_info(key, 0))
    model.train()
    loss = model.train_step(batch, optim_wrapper)["loss"]
    if not (loss.isfinite() and all(param.isfinite().all() for param in trainable.values())):
        raise ConfigError(f"It diverges, at a loss of {loss:.3g}.")
    state = optim_wrapper.optimizer.state
    not_updated = [name for name, param in trainable.items() if param not in state]
    if not_updated:
        raise ConfigError(f"It does not update the backbone's {format_list(not_updated)}.")


def _shrink(settings: Settings, size: tuple[int, int]) -> Settings:
    """Reduce the padding and the number of boxes in place. No layer's input channels change."""
    if "num_queries" in settings:  # V3Det's 900 queries of 13,204 classes would need over 17 GB.
        settings["num_queries"] = 2 * _MAX_BOXES
        settings["test_cfg"] = {**(settings.get("test_cfg") or {}), "max_per_img": _MAX_BOXES}
    for path, part in dicts_in(settings, ""):
        is_padding = "mean" in part or "batch_augments" in path
        if is_padding and part.get("size"):
            part["size"] = size
        if part.get("test_cfg") and "mean" in part:
            part["test_cfg"] = None
        if "max_per_img" in part and path.endswith(("rpn", "rpn_proposal")):
            part["max_per_img"] = _MAX_BOXES
        if part.get("mode") == "slide":
            part.update(crop_size=size, stride=size)
    return settings
