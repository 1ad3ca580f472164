"""Shares things that only one thread may use at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Lender(Generic[Item]):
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
