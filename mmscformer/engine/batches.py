"""Loads training batches that are seeded per step, and accumulates gradients over them."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from enum import IntEnum
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from mmengine.dist import get_rank, get_world_size
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from torch.utils.data import DataLoader, Dataset

from ..errors import ConfigError, DataError
from ..signals import ignoring_stop_signals, stop_signals_deferred
from .config_keys import ConfigKey
from .runner_utils import (
    bare_model,
    batch_size_of,
    begin_update,
    recipe_batch,
    replace_train_loader,
)

Indices = list[Any]
Batch = Any  # Whatever the loader's collate_fn returns.
LoaderSource = DataLoader | dict[str, Any]
CANNOT_ACCUMULATE = (
    "--accumulate needs a built-in epoch or iteration loop, and cannot be combined with "
    "optim_wrapper.accumulative_counts. Remove one or the other."
)


class Purpose(IntEnum):
    """Separates the random streams. The values are part of the checkpoint format."""

    SAMPLER = 0
    BATCH = 1
    STEP = 2


def reseed(seed: int, purpose: Purpose, rank: int, step: int, micro_batch: int = 0) -> None:
    """Seed Python's, NumPy's and PyTorch's global generators."""
    entropy = [seed, int(purpose), rank, step]
    if micro_batch:
        entropy.append(micro_batch)
    words = np.random.SeedSequence(entropy).generate_state(6)
    python_seed, _, torch_seed = words.view(np.uint64).tolist()
    random.seed(python_seed)
    np.random.seed(words[2:4])
    torch.default_generator.manual_seed(torch_seed)
    if purpose is Purpose.STEP and torch.cuda.is_initialized():
        torch.cuda.manual_seed(torch_seed)


class _MicroBatch(NamedTuple):
    """The samples of one micro-batch. Workers load these, as a whole step can take gigabytes."""

    step: int
    number: int
    is_last: bool
    indices: Indices


class MicroBatches(list[Batch]):
    """The batches of one update. ``sizes`` holds their numbers of samples."""

    def __init__(self) -> None:
        self.sizes: list[int] = []


class _SeededBatches(Dataset[tuple[Batch, int, bool]]):
    """Maps a micro-batch to (its data, its size, whether it ends the step), in any process."""

    def __init__(self, dataset: Dataset, collate: Callable[..., Batch], seed: int) -> None:
        self.dataset = dataset
        self.collate = collate
        self.seed = seed
        self.rank = get_rank()

    def __getitem__(self, key: _MicroBatch) -> tuple[Batch, int, bool]:
        reseed(self.seed, Purpose.BATCH, self.rank, key.step, key.number)
        samples = [self.dataset[index] for index in key.indices]
        return self.collate(samples), len(samples), key.is_last


def _split_steps(steps: Iterable[tuple[int, Indices]], size: int) -> Iterator[_MicroBatch]:
    """Split each step's indices into micro-batches of at most ``size`` (0 for no limit).

    They are interleaved, as among ranks, to separate RepeatAugSampler's consecutive copies.
    """
    for step, indices in steps:
        count = math.ceil(len(indices) / size) if size else 1
        for number in range(count):
            yield _MicroBatch(step, number, number == count - 1, indices[number::count])


def _group_by_step(loaded: Iterator[tuple[Batch, int, bool]]) -> Iterator[MicroBatches]:
    batches = MicroBatches()
    for batch, size, is_last in loaded:
        batches.append(batch)
        batches.sizes.append(size)
        if is_last:
            yield batches
            batches = MicroBatches()


def _identity(batch: Batch) -> Batch:
    return batch


def epoch_indices(loader: DataLoader, epoch: int) -> Iterator[Indices]:
    """Yield the sample indices of each step of an epoch."""
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        set_epoch = getattr(sampler, "set_epoch", None)
        if set_epoch:
            set_epoch(epoch)
    is_empty = True
    for indices in loader.batch_sampler or ():
        is_empty = False
        yield indices
    if is_empty:
        raise dataset_too_small_error(loader)


def dataset_too_small_error(loader: DataLoader) -> DataError:
    samples = len(cast(Sized, loader.dataset))
    processes = get_world_size()
    available = len(cast(Sized, loader.sampler))
    problem = (
        f"The training set has {samples} samples, fewer than the total batch of "
        f"{batch_size_of(loader) * processes}, and the loader drops incomplete batches."
    )
    return DataError(
        f"{problem} For a trial on so few, give both --accumulate 1 and --cfg-options "
        f"train_dataloader.batch_size={max(1, min(available, 32))}."
    )


def endless_indices(loader: DataLoader) -> Iterator[Indices]:
    """Yield the sample indices of each step, epoch after epoch."""
    for epoch in itertools.count():
        yield from epoch_indices(loader, epoch)


class _ShieldedLoader(DataLoader):
    def __iter__(self) -> Any:
        # A thread that a library starts at the fork could otherwise swallow the parent's SIGTERM.
        with stop_signals_deferred():
            return super().__iter__()


def shielded(loader: DataLoader) -> DataLoader:
    """Make a loader's workers outlive a signal to the whole job, but end with their parent."""
    loader.worker_init_fn = ignoring_stop_signals(loader.worker_init_fn)
    loader.__class__ = _ShieldedLoader  # mmengine's builder takes no other class.
    return loader


def load_batches(
    loader: DataLoader, indices: Iterable[Indices], first_step: int, seed: int, accumulate: int
) -> Iterator[MicroBatches]:
    """Load each step's samples with ``loader``'s settings, as up to ``accumulate`` batches."""
    step_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 0)
    micro_batch_size = math.ceil(step_size / accumulate) if accumulate > 1 else 0
    prefetch = loader.prefetch_factor
    if loader.num_workers:  # The whole next step should load while this one is computed.
        prefetch = max(prefetch or 0, math.ceil(accumulate / loader.num_workers))
    seeded_loader = DataLoader(
        _SeededBatches(loader.dataset, loader.collate_fn, seed),
        batch_size=None,
        sampler=_split_steps(enumerate(indices, first_step), micro_batch_size),
        collate_fn=_identity,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=prefetch,
    )
    return _group_by_step(iter(shielded(seeded_loader)))


def with_accumulation(runner: Runner, loader: LoaderSource) -> tuple[LoaderSource, int]:
    """Return a loader sized to one process's part of an update, and its micro-batch count."""
    requested = ConfigKey.ACCUMULATE.get(runner.cfg)
    total = _default_total_batch(runner, loader) if requested is None else None
    if total is None and requested in (None, 1):
        return loader, 1
    if not isinstance(loader, dict) or _uses_stock_accumulation(runner):
        raise ConfigError(CANNOT_ACCUMULATE)
    size = loader.get("batch_size", 1)
    if requested == "auto":
        total = recipe_batch(runner)
        if total is None:
            raise ConfigError(
                "accumulate='auto' needs the recipe's total batch, but the config has no "
                "auto_scale_lr.base_batch_size. Set that, or set accumulate to a number."
            )
    if total is not None:
        per_process = max(1, round(total / runner.world_size))
    elif type(requested) is int and requested > 0:
        per_process = size * requested
    else:
        raise ConfigError(f"accumulate must be 'auto' or a positive integer, not {requested!r}.")
    resized = {**loader, "batch_size": per_process}
    replace_train_loader(runner, resized)
    needs_whole_batch = getattr(bare_model(runner), "needs_whole_batch", False)
    return resized, 1 if needs_whole_batch else math.ceil(per_process / size)


def _default_total_batch(runner: Runner, loader: LoaderSource) -> int | None:
    """Return the total batch to accumulate to by default, or None if the user chose another.

    A recipe's config repeats its batch size as ``default_batch_size``. Any other size is only a way
    to fit the device, unless it takes the processes beyond the recipe's total.
    """
    default_size = ConfigKey.DEFAULT_BATCH_SIZE.get(runner.cfg)
    total = recipe_batch(runner)
    if not (isinstance(loader, dict) and default_size and total):
        return None
    if runner.auto_scale_lr.get("enable") or _uses_stock_accumulation(runner):
        return None
    size = loader.get("batch_size", 1)
    if size != default_size and getattr(bare_model(runner), "needs_whole_batch", False):
        return None
    if size > default_size and size * runner.world_size > total:
        return None
    plan = getattr(runner, "start_plan", None)  # mmengine's Runner has none.
    return plan.total_batch if plan and plan.resume_from else total


def _uses_stock_accumulation(runner: Runner) -> bool:
    return (runner.cfg.get("optim_wrapper") or {}).get("accumulative_counts", 1) > 1


def accumulated_step(
    model: BaseModel, micro_batches: MicroBatches, wrapper: OptimWrapper
) -> dict[str, torch.Tensor]:
    """Make one update from all the micro-batches, and return the means of the logged values.

    Each micro-batch counts by its number of samples.
    """
    count = len(micro_batches)
    begin_update(wrapper, count)  # An epoch's last update may have fewer.
    logs: dict[str, list[torch.Tensor]] = {}
    for micro_batch, size in zip(micro_batches, micro_batches.sizes, strict=True):
        weight = size * count / sum(micro_batches.sizes)
        weighted = wrapper if weight == 1 else _WeightedWrapper(wrapper, weight)
        for name, value in model.train_step(micro_batch, optim_wrapper=weighted).items():
            logs.setdefault(name, []).append(
                weight * torch.as_tensor(value).detach().float().mean()
            )
    begin_update(wrapper, 1)
    return {name: torch.stack(values).mean() for name, values in logs.items()}


class _WeightedWrapper:
    """Stands for an OptimWrapper in ``train_step``, and multiplies the loss that it is given."""

    def __init__(self, wrapper: OptimWrapper, weight: float) -> None:
        self.wrapper = wrapper
        self.weight = weight

    def update_params(self, loss: torch.Tensor, **options: Any) -> None:
        self.wrapper.update_params(self.weight * loss, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapper, name)


def is_between_updates(wrapper: OptimWrapper) -> bool:
    """Return whether mmengine's own accumulation holds gradients, which a checkpoint would lose."""
    return not getattr(wrapper, "should_update", lambda: True)()
