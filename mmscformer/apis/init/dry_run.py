"""Tries a new config on this machine: what it loads from a source, its memory and its speed."""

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
from ...device import device_type
from ...engine.config_keys import ConfigKey
from ...engine.datasets import build_dataset
from ...errors import ConfigError
from ...inference.load_model import build_model, quiet_log
from ...inference.measure import peak_memory_mb
from ...tasks import task_of

_TIMED_STEPS = 9
_TIMED_IMAGES = 3
_MEASURED_STEPS = 3
_MEMORY_FRACTION = 0.7  # The rest is for fragmentation, and for images with more objects.
_MAX_SECONDS = 8  # Each of the two timings ends early after this long.


@contextmanager
def dry_run_model(cfg: Config) -> Iterator[BaseModel]:
    """Build the config's model, inside its registry scope and with logging silenced."""
    with quiet_log(), DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = build_model(cfg)
        model.init_weights()
        yield model


def load_source(source: Checkpoint, model: BaseModel, cfg: Config) -> list[str]:
    """Load the source checkpoint as training will, and return messages on what was loaded."""
    heads_only = bool(ConfigKey.HEADS_FROM.get(cfg))
    source, messages = transfer.adapt_checkpoint(
        source, model, cfg.classes, cfg.class_layers, heads_only
    )
    state = source.state if heads_only else state_for_model(model, source, allow_new_heads=True)
    if not heads_only:
        new = {key: tensor for key, tensor in model.state_dict().items() if key not in state}
        messages.append(f"Layers that start new: {', '.join(transfer.layers_of(new)) or 'none'}.")
    model.load_state_dict(state, strict=False)
    return messages


def training_step(model: BaseModel, cfg: Config) -> Callable[[], None]:
    """Return a function that loads a random batch, of the size now in ``cfg``, and trains on it."""
    model.to(device_type()).train()
    optimiser = build_optim_wrapper(model, cfg.optim_wrapper)
    dataset = build_dataset(cfg.train_dataloader.dataset)
    rng = np.random.default_rng(0)

    def step() -> None:
        indices = rng.integers(len(dataset), size=cfg.train_dataloader.batch_size).tolist()
        logs = model.train_step(pseudo_collate([dataset[i] for i in indices]), optimiser)
        logs["loss"].item()  # Waits for a GPU.

    return step


def largest_batch(model: BaseModel, cfg: Config, size: int) -> int:
    """Halve ``size`` until a training step leaves some of the GPU's memory spare, or down to 2."""
    step = training_step(model, cfg)
    budget_mb = _MEMORY_FRACTION * torch.cuda.mem_get_info()[0] / 1e6
    device = next(model.parameters()).device
    while True:
        cfg.train_dataloader.batch_size = size
        try:
            peak_mb = max(peak_memory_mb(step, device) for _ in range(_MEASURED_STEPS))
        except torch.cuda.OutOfMemoryError as error:
            if size <= 2:
                raise ConfigError(
                    "The GPU's free memory does not hold a batch of 2. Give a smaller --size or "
                    "--arch, or end the other programs that use it."
                ) from error
        else:
            if peak_mb <= budget_mb or size <= 2:
                return size
        size = max(2, size // 2)


def time_training(model: BaseModel, cfg: Config) -> tuple[float, float]:
    """Return the seconds per training step, data loading included, and per whole validation."""
    dataset = build_dataset(cfg.val_dataloader.dataset)
    rng = np.random.default_rng(0)

    @torch.no_grad()
    def validate() -> None:
        sample = dataset[int(rng.integers(len(dataset)))]
        model.val_step(pseudo_collate([sample]))[0].cpu()

    step_seconds = _median_seconds(training_step(model, cfg), _TIMED_STEPS)
    model.eval()
    with task_of(cfg).saving_memory(model):
        return step_seconds, len(dataset) * _median_seconds(validate, _TIMED_IMAGES)


def _median_seconds(action: Callable[[], None], count: int) -> float:
    action()  # Warm-up.
    times: list[float] = []
    while len(times) < count and sum(times) < _MAX_SECONDS:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return median(times)
