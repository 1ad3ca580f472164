"""Tries a new config on this machine: what it loads from a source model, and how fast it runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseModel
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope

from ...checkpoint import transfer
from ...checkpoint.loading import state_for_model
from ...checkpoint.reading import Checkpoint
from ...device import device_kind
from ...engine.cpu import optimize_for_cpu_training
from ...engine.datasets import build_dataset
from ...inference.load_model import build_model, quiet_log

_STEPS, _IMAGES = 9, 3  # How many training steps and validation images are timed.
_SECONDS = 8  # Each of the two timings ends early after this long.


@contextmanager
def dry_run_model(cfg: Config) -> Iterator[BaseModel]:
    """The config's model, in its scope, with the log quiet."""
    with quiet_log(), DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = build_model(cfg)
        model.init_weights()
        yield model


def load_source(source: Checkpoint, model: BaseModel, cfg: Config) -> list[str]:
    """Load it as training will, and say what was taken."""
    heads_only = bool(cfg.get("heads_from"))
    source, account = transfer.adapted(source, model, cfg.classes, cfg.class_layers, heads_only)
    state = source.state if heads_only else state_for_model(model, source, allow_new_heads=True)
    if not heads_only:
        new = {key: tensor for key, tensor in model.state_dict().items() if key not in state}
        account.append(f"Layers that start new: {', '.join(transfer.layers_of(new)) or 'none'}.")
    model.load_state_dict(state, strict=False)
    return account


def training_step(model: BaseModel, cfg: Config) -> Callable[[], None]:
    """Each call loads a random batch and trains on it."""
    model.to(device_kind()).train()
    optimize_for_cpu_training(model)
    optimiser = build_optim_wrapper(model, cfg.optim_wrapper)
    training, draw = build_dataset(cfg.train_dataloader.dataset), np.random.default_rng(0).integers

    def step() -> None:
        chosen = draw(len(training), size=cfg.train_dataloader.batch_size).tolist()
        logs = model.train_step(pseudo_collate([training[i] for i in chosen]), optimiser)
        logs["loss"].item()  # Waits for a GPU.

    return step


def time_training(model: BaseModel, cfg: Config) -> tuple[float, float]:
    """Return the seconds of a training step with its loading, and of a whole validation."""
    validation, draw = build_dataset(cfg.val_dataloader.dataset), np.random.default_rng(0).integers

    @torch.no_grad()
    def validate() -> None:
        model.val_step(pseudo_collate([validation[int(draw(len(validation)))]]))[0].cpu()

    step_seconds = _median_seconds(training_step(model, cfg), _STEPS)
    model.eval()
    return step_seconds, len(validation) * _median_seconds(validate, _IMAGES)


def _median_seconds(action: Callable[[], None], count: int) -> float:
    action()  # The first call also prepares the kernels.
    times: list[float] = []
    while len(times) < count and sum(times) < _SECONDS:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return median(times)
