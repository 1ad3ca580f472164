"""Tries a new config on this machine: what it takes from an earlier model, and how long it runs."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.logging import MMLogger
from mmengine.model import BaseModel
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope

from ..engine.datasets import build_dataset
from ..loading.from_config import build_model
from ..weights import Checkpoint, transfer
from ..weights.whole_model import state_for

_STEPS, _PICTURES, _SECONDS = 9, 3, 8  # Timed of each, unless that takes longer than this.


@dataclass(frozen=True)
class Pace:
    """In seconds: a training step with its loading, and one validation of all the pictures."""

    step: float
    validation: float


@contextmanager
def rehearsed_model(cfg: Config) -> Iterator[BaseModel]:
    """The config's model, in its scope. The log is quiet: ``init`` has its own account."""
    logger = MMLogger.get_current_instance()
    logger.addFilter(quiet := lambda record: record.levelno >= logging.ERROR)
    try:
        with DefaultScope.overwrite_default_scope(cfg.default_scope):
            model = build_model(cfg)
            model.init_weights()
            yield model
    finally:
        logger.removeFilter(quiet)


def take_from(earlier: Checkpoint, model: BaseModel, cfg: Config) -> list[str]:
    """Load it as training will, and say what was taken."""
    state, kept = transfer.with_classes_matched(earlier, model, cfg.classes, cfg.class_layers)
    if cfg.get("heads_from"):
        state = transfer.borrowed_heads(earlier.with_state(state), model)
        account = f"taken from {earlier.name}: {', '.join(transfer.layers_of(state))}"
    else:
        state = state_for(model, earlier.with_state(state), allow_new_heads=True)
        new = {key: tensor for key, tensor in model.state_dict().items() if key not in state}
        account = f"layers that start new: {', '.join(transfer.layers_of(new)) or 'none'}"
    model.load_state_dict(state, strict=False)
    return [account, transfer.describe_match(kept, cfg.classes)]


def time_training(model: BaseModel, cfg: Config) -> Pace:
    model.to(get_device())
    optimiser = build_optim_wrapper(model, cfg.optim_wrapper)
    training, validation = (build_dataset(cfg[f"{s}_dataloader"].dataset) for s in ("train", "val"))
    draw = np.random.default_rng(0).integers

    def step() -> None:
        chosen = draw(len(training), size=cfg.train_dataloader.batch_size).tolist()
        logs = model.train_step(pseudo_collate([training[i] for i in chosen]), optimiser)
        logs["loss"].item()  # Waits for a GPU.

    @torch.no_grad()
    def validate() -> None:
        model.val_step(pseudo_collate([validation[int(draw(len(validation)))]]))[0].cpu()

    model.train()
    step_seconds = _median_seconds(step, _STEPS)
    model.eval()
    return Pace(step_seconds, len(validation) * _median_seconds(validate, _PICTURES))


def _median_seconds(action: Callable[[], None], count: int) -> float:
    action()  # The first call also prepares the kernels.
    times: list[float] = []
    while len(times) < count and sum(times) < _SECONDS:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return median(times)
