"""Tries a new config on this machine: what it takes from an earlier model, and how long it runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseModel
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope

from ..compat.device import device_kind
from ..engine.datasets import build_dataset
from ..loading.from_config import build_model, quiet_log
from ..optim.adamw import with_our_adamw
from ..tasks import task_of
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
    """The config's model, in its scope, with the log quiet."""
    with quiet_log(), DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = build_model(cfg)
        model.init_weights()
        yield model


def take_from(earlier: Checkpoint, model: BaseModel, cfg: Config) -> list[str]:
    """Load it as training will, and say what was taken."""
    heads_only = bool(cfg.get("heads_from"))
    earlier, account = transfer.adapted(earlier, model, cfg.classes, cfg.class_layers, heads_only)
    state = earlier.state if heads_only else state_for(model, earlier, allow_new_heads=True)
    if not heads_only:
        new = {key: tensor for key, tensor in model.state_dict().items() if key not in state}
        account.append(f"Layers that start new: {', '.join(transfer.layers_of(new)) or 'none'}.")
    model.load_state_dict(state, strict=False)
    return account


def training_step(model: BaseModel, cfg: Config) -> Callable[[], None]:
    """Each call loads a random batch and trains on it."""
    model.to(device_kind()).train()
    task_of(cfg).quicken_training(model)
    optimiser = build_optim_wrapper(model, with_our_adamw(cfg.optim_wrapper))
    training, draw = build_dataset(cfg.train_dataloader.dataset), np.random.default_rng(0).integers

    def step() -> None:
        chosen = draw(len(training), size=cfg.train_dataloader.batch_size).tolist()
        logs = model.train_step(pseudo_collate([training[i] for i in chosen]), optimiser)
        logs["loss"].item()  # Waits for a GPU.

    return step


def time_training(model: BaseModel, cfg: Config) -> Pace:
    validation, draw = build_dataset(cfg.val_dataloader.dataset), np.random.default_rng(0).integers

    @torch.no_grad()
    def validate() -> None:
        model.val_step(pseudo_collate([validation[int(draw(len(validation)))]]))[0].cpu()

    step_seconds = _median_seconds(training_step(model, cfg), _STEPS)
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
