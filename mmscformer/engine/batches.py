"""Training batches that can start at any step without loading the ones before it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple, cast

from mmengine.dist import get_rank, get_world_size
from torch.utils.data import DataLoader, Dataset

from ..errors import DataError
from ..process.signals import shielded, stop_signals_deferred
from .seeding import Purpose, reseed

Indices = list[Any]
Batch = Any  # Whatever the loader's collate_fn gives.
LoaderSource = DataLoader | dict[str, Any]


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


def batch_size_of(loader: DataLoader) -> int:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1)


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
        worker_init_fn=shielded(loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
    )
    with stop_signals_deferred():
        return _whole_steps(iter(feed))
