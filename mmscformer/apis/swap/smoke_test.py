"""One training step and one prediction on dummy images, to show that a config works."""

import traceback
from pathlib import Path
from typing import NamedTuple

import torch
from mmengine.config import Config
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from mmengine.optim import build_optim_wrapper

from ...backbones import backbones_in
from ...errors import CheckpointError, ConfigError, UserError
from ...inference.load_model import build_model
from ...tasks import PredictionTask, task_of
from ...text import format_list
from .backbone import find_backbone, without_weights
from .source import Settings, dicts_in, plain

# The smallest is quickest, but a re-identifier pools a standing person's shape, and SSD shrinks its
# maps many times.
_SIZES = ((128, 128), (256, 128), (256, 256), (512, 512))
_FEW_BOXES = 16


class _Failure(NamedTuple):
    has_trained: bool
    reason: str


class _PredictionError(Exception):
    """Holds what a prediction raised."""


def smoke_test(cfg: Config, original: Settings | None = None) -> list[str]:
    """Raises ConfigError, with what went wrong, and whether ``original`` fails like that too.

    Returns:
        A warning, if both train and neither predicts. Random weights alone can cause that.
    """
    if not (failure := _failure_of(cfg)):
        return []
    if not original or _failure_of(Config(without_weights(original))) != failure:
        raise ConfigError(f"with our backbone in it, a trial step fails. {failure.reason}")
    if not failure.has_trained:
        raise ConfigError(f"it does not run here with its own backbone either. {failure.reason}")
    return [
        f"WARNING: it trains, but a trial prediction fails with either backbone. {failure.reason}"
    ]


def in_words(error: Exception) -> str:
    """The toolboxes' bare assertions have only their place to go by."""
    if isinstance(error, UserError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:300] or f"{Path(place.filename).name}: {place.line}"
    return f"{type(error).__name__}: {text}"


def _failure_of(cfg: Config) -> _Failure | None:
    for size in _SIZES:
        try:
            _step_and_predict(cfg, size)
            return None
        except CheckpointError:
            raise
        except Exception as error:  # It is the toolbox's code, or the user's.
            has_trained = isinstance(error, _PredictionError)
            cause = error.args[0] if has_trained else error
            failure = _Failure(has_trained, in_words(cause))
            if isinstance(cause, UserError) or not isinstance(cause, RuntimeError | ValueError):
                break
    return failure


def _step_and_predict(cfg: Config, size: tuple[int, int]) -> None:
    trunk = find_backbone(settings := plain(cfg.model))
    small = _lightened(without_weights(settings), size)
    find_backbone(small).replace_backbone(trunk.backbone)  # Its own weights are part of the proof.
    outer = _lightened(plain(cfg.get("data_preprocessor") or {}), size)
    scope = cfg.default_scope
    model = build_model(Config(dict(model=small, data_preprocessor=outer, default_scope=scope)))
    model.init_weights()
    task = task_of(cfg)
    assert isinstance(task, PredictionTask)
    training, testing = task.dummy_batches(model, (trunk.in_channels, *size))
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
    optimiser = build_optim_wrapper(model, wrapper)
    learning = {
        name: parameter
        for backbone in backbones_in(model)
        for name, parameter in backbone.named_parameters()
        if parameter.requires_grad
    }
    hub = MessageHub.get_current_instance()
    for key in ("epoch", "iter"):  # TOOD and YOLOX ask a Runner for these.
        hub.update_info(key, hub.get_info(key, 0))
    model.train()
    loss = model.train_step(batch, optimiser)["loss"]
    if not (loss.isfinite() and all(each.isfinite().all() for each in learning.values())):
        raise ConfigError(f"It diverges, at a loss of {loss:.3g}.")
    if idle := [name for name, each in learning.items() if each not in optimiser.optimizer.state]:
        raise ConfigError(f"It leaves the backbone's {format_list(idle)} unchanged.")


def _lightened(settings: Settings, size: tuple[int, int]) -> Settings:
    """With small padding and few boxes. What reads the backbone stays as it is."""
    if "num_queries" in settings:  # V3Det's 900, of 13,204 classes each, would take over 17 GB.
        settings["num_queries"] = 2 * _FEW_BOXES
        settings["test_cfg"] = {**(settings.get("test_cfg") or {}), "max_per_img": _FEW_BOXES}
    for path, part in dicts_in(settings, ""):
        is_padding = "mean" in part or "batch_augments" in path
        if is_padding and part.get("size"):
            part["size"] = size
        if part.get("test_cfg") and "mean" in part:
            part["test_cfg"] = None
        if "max_per_img" in part and path.endswith(("rpn", "rpn_proposal")):
            part["max_per_img"] = _FEW_BOXES
        if part.get("mode") == "slide":
            part.update(crop_size=size, stride=size)
    return settings
