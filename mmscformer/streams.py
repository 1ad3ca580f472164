"""Runs several images in parallel, which uses a CPU better than putting all cores on one image."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
Item = TypeVar("Item")
MAX_STREAMS = 4  # The default limit. Streams hold their own feature maps, and share the GIL.


def requested_threads() -> int:
    """Return OMP_NUM_THREADS, or 0 if it is not set to a number."""
    text = os.environ.get("OMP_NUM_THREADS", "")
    return int(text) if text.isdecimal() else 0


def usable_cores() -> int:
    if requested_threads():
        return requested_threads()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_num_streams(max_streams: int, cores: int) -> int:
    """Return the largest count that leaves the fewest cores idle. It is 1 only if it has to be."""
    largest = min(max_streams, cores)
    counts = range(largest, min(largest, 2) - 1, -1)
    return min(counts, key=lambda count: cores % count)


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def ordered_map(
    work: Callable[[Job], Result], jobs: Iterable[Job], streams: int
) -> Generator[Result, None, None]:
    """Like ``map``, on ``streams`` threads. It runs only a few jobs ahead of the consumer."""
    if streams == 1:
        yield from map(work, jobs)
        return
    pool = ThreadPoolExecutor(streams, "mmscformer")
    ahead: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            ahead.append(pool.submit(work, job))
            if len(ahead) > streams + 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Pool(Generic[Item]):
    """A set of items, which only one thread at a time may use."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._idle: SimpleQueue[Item] = SimpleQueue()
        for item in items:
            self._idle.put(item)

    @contextmanager
    def acquire(self) -> Iterator[Item]:
        item = self._idle.get()
        try:
            yield item
        finally:
            self._idle.put(item)
