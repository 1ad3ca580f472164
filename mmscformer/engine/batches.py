"""Training batches: seeded by step, resumable at any step, and accumulated."""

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
from .runner_utils import (
    bare_model,
    batch_size_of,
    begin_update,
    recipe_batch,
    replace_train_loader,
)

Indices = list[Any]
Batch = Any  # Whatever the loader's collate_fn gives.
LoaderSource = DataLoader | dict[str, Any]
UNSUITED = (
    "--accumulate needs an epoch or iteration loop of mmengine's or ours, and no "
    "optim_wrapper.accumulative_counts. Remove one or the other."
)


class Purpose(IntEnum):
    """Keeps the streams apart. The values are part of the checkpoint format."""

    SAMPLER = 0
    BATCH = 1
    STEP = 2


def reseed(seed: int, purpose: Purpose, rank: int, step: int, piece: int = 0) -> None:
    """Seed Python's, NumPy's and PyTorch's global generators."""
    place = [seed, int(purpose), rank, step, *([piece] if piece else [])]
    words = np.random.SeedSequence(place).generate_state(6)
    python_seed, _, torch_seed = words.view(np.uint64).tolist()
    random.seed(python_seed)
    np.random.seed(words[2:4])
    torch.default_generator.manual_seed(torch_seed)
    if purpose is Purpose.STEP and torch.cuda.is_initialized():
        torch.cuda.manual_seed(torch_seed)


class _Piece(NamedTuple):
    """One micro-batch of a step. A worker makes one at a time: a whole step can take gigabytes."""

    step: int
    number: int
    is_last: bool
    indices: Indices


class _SeededBatches(Dataset[tuple[Batch, bool]]):
    """Maps a piece to its batch, the same in any process, and whether it ends its step."""

    def __init__(self, dataset: Dataset, collate: Callable[..., Batch], seed: int) -> None:
        self.dataset = dataset
        self.collate = collate
        self.seed = seed
        self.rank = get_rank()

    def __getitem__(self, piece: _Piece) -> tuple[Batch, bool]:
        reseed(self.seed, Purpose.BATCH, self.rank, piece.step, piece.number)
        return self.collate([self.dataset[index] for index in piece.indices]), piece.is_last


def _pieces(steps: Iterable[tuple[int, Indices]], size: int) -> Iterator[_Piece]:
    """Dealt in turn, as among ranks, which parts the copies that RepeatAugSampler puts in a row."""
    for step, indices in steps:
        count = math.ceil(len(indices) / size) if size else 1
        for number in range(count):
            yield _Piece(step, number, number == count - 1, indices[number::count])


def _whole_steps(loaded: Iterator[tuple[Batch, bool]]) -> Iterator[list[Batch]]:
    batches = []
    for batch, is_last in loaded:
        batches.append(batch)
        if is_last:
            yield batches
            batches = []


def _unchanged(batch: Batch) -> Batch:
    return batch


def epoch_indices(loader: DataLoader, epoch: int) -> Iterator[Indices]:
    """The sample indices of each step of an epoch."""
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if set_epoch := getattr(sampler, "set_epoch", None):
            set_epoch(epoch)
    is_empty = True
    for indices in loader.batch_sampler or ():
        is_empty = False
        yield indices
    if is_empty:
        raise too_small_for_a_batch(loader)


def too_small_for_a_batch(loader: DataLoader) -> DataError:
    return DataError(
        f"The training set has {len(cast(Sized, loader.dataset))} samples, fewer than the total "
        f"batch of {batch_size_of(loader) * get_world_size()}, and the loader drops incomplete "
        "batches. Give --accumulate 1, or lower train_dataloader.batch_size."
    )


def endless_indices(loader: DataLoader) -> Iterator[Indices]:
    """The sample indices of each step, epoch after epoch."""
    for epoch in itertools.count():
        yield from epoch_indices(loader, epoch)


def load_batches(
    loader: DataLoader, indices: Iterable[Indices], first_step: int, seed: int, accumulate: int
) -> Iterator[list[Batch]]:
    """Load each step's samples with ``loader``'s settings, as up to ``accumulate`` batches."""
    step_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 0)
    micro_batch_size = math.ceil(step_size / accumulate) if accumulate > 1 else 0
    feed = DataLoader(
        _SeededBatches(loader.dataset, loader.collate_fn, seed),
        batch_size=None,
        sampler=_pieces(enumerate(indices, first_step), micro_batch_size),
        collate_fn=_unchanged,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=ignoring_stop_signals(loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
    )
    with stop_signals_deferred():
        return _whole_steps(iter(feed))


def with_accumulation(runner: Runner, loader: LoaderSource) -> tuple[LoaderSource, int]:
    """The loader for one process's share of an update, and the micro-batches in that share."""
    requested = runner.cfg.get("accumulate")
    total = _default_total_batch(runner, loader) if requested is None else None
    if total is None and requested in (None, 1):
        return loader, 1
    if not isinstance(loader, dict) or _uses_stock_accumulation(runner):
        raise ConfigError(UNSUITED)
    size = loader.get("batch_size", 1)
    if requested == "auto" and (total := recipe_batch(runner)) is None:
        raise ConfigError(
            "accumulate='auto' needs the recipe's total batch, and the config has no "
            "auto_scale_lr.base_batch_size. Set that, or give a number."
        )
    if total is not None:
        share = max(1, round(total / runner.world_size))  # As near as the processes divide it.
    elif type(requested) is int and requested > 0:
        share = size * requested
    else:
        raise ConfigError(f"accumulate must be 'auto' or a positive integer, not {requested!r}.")
    replace_train_loader(runner, resized := {**loader, "batch_size": share})
    needs_whole_batch = getattr(bare_model(runner), "needs_whole_batch", False)
    return resized, 1 if needs_whole_batch else math.ceil(share / size)


def _default_total_batch(runner: Runner, loader: LoaderSource) -> int | None:
    """The total batch to reach unasked, or None where the user has chosen a batch of their own.

    A recipe's config repeats its batch size as ``default_batch_size``, which shows a change.
    """
    is_default = (
        isinstance(loader, dict)
        and loader.get("batch_size", 1) == runner.cfg.get("default_batch_size")
        and not (runner.auto_scale_lr or {}).get("enable")
        and not _uses_stock_accumulation(runner)
    )
    if not is_default:
        return None
    start = getattr(runner, "start", None)  # mmengine's Runner has none.
    return start.total_batch if start and start.resume_from else recipe_batch(runner)


def _uses_stock_accumulation(runner: Runner) -> bool:
    return (runner.cfg.get("optim_wrapper") or {}).get("accumulative_counts", 1) > 1


def accumulated_step(
    model: BaseModel, pieces: list[Batch], wrapper: OptimWrapper
) -> dict[str, torch.Tensor]:
    """Make one update from all the pieces, and return the mean of what they log."""
    begin_update(wrapper, len(pieces))  # An epoch's last update may have fewer pieces.
    logs: dict[str, list[torch.Tensor]] = {}
    for piece in pieces:
        for name, value in model.train_step(piece, optim_wrapper=wrapper).items():
            logs.setdefault(name, []).append(torch.as_tensor(value).detach().float().mean())
    begin_update(wrapper, 1)
    return {name: torch.stack(values).mean() for name, values in logs.items()}


def is_between_updates(wrapper: OptimWrapper) -> bool:
    """Whether mmengine's own accumulation holds gradients, which no checkpoint can."""
    return not getattr(wrapper, "should_update", lambda: True)()
