"""Runs images side by side. Cores do more on an image each than together on one."""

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
MAX_STREAMS = 4  # By default. Each holds an image's maps, and all share Python's lock.


def asked_threads() -> int:
    """0 if the user has not said."""
    text = os.environ.get("OMP_NUM_THREADS", "")
    return int(text) if text.isdecimal() else 0


def usable_cores() -> int:
    if asked_threads():
        return asked_threads()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def fitting_streams(most: int, cores: int) -> int:
    """The count that leaves the fewest cores idle, and of those the largest."""
    counts = range(min(most, cores), min(most, cores, 2) - 1, -1)
    return min(counts, key=lambda count: cores % count)


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while some := list(itertools.islice(rest, size)):
        yield some


def ordered_map(
    work: Callable[[Job], Result], jobs: Iterable[Job], streams: int
) -> Generator[Result, None, None]:
    """``map`` on that many threads, which stays only a few jobs ahead of its reader."""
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
    """Lends each of its items to one thread at a time."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._idle: SimpleQueue[Item] = SimpleQueue()
        for item in items:
            self._idle.put(item)

    @contextmanager
    def borrowed(self) -> Iterator[Item]:
        item = self._idle.get()
        try:
            yield item
        finally:
            self._idle.put(item)
