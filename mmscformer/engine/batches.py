"""Training batches that can start at any step without loading the ones before it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, cast

from mmengine.dist import get_rank, get_world_size
from torch.utils.data import DataLoader, Dataset

from ..errors import DataError
from .seeding import Purpose, reseed
from .signals import shielded, stop_signals_deferred

Indices = list[Any]
Batch = Any  # Whatever the loader's collate_fn gives.
LoaderSource = DataLoader | dict[str, Any]


class _SeededBatches(Dataset[list[Batch]]):
    """Maps (step, sample indices) to that step's micro-batches, the same in any process."""

    def __init__(
        self, dataset: Dataset, collate: Callable[..., Batch], seed: int, micro_batch_size: int
    ) -> None:
        self.dataset = dataset
        self.collate = collate
        self.seed = seed
        self.rank = get_rank()
        self.micro_batch_size = micro_batch_size

    def __getitem__(self, request: tuple[int, Indices]) -> list[Batch]:
        step, indices = request
        reseed(self.seed, Purpose.BATCH, self.rank, step)
        samples = [self.dataset[index] for index in indices]
        size = self.micro_batch_size or len(samples)
        return [self.collate(samples[i : i + size]) for i in range(0, len(samples), size)]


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
        _SeededBatches(loader.dataset, loader.collate_fn, seed, micro_batch_size),
        batch_size=None,
        sampler=enumerate(indices, first_step),
        collate_fn=_unchanged,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=shielded(loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
    )
    with stop_signals_deferred():
        return iter(feed)
