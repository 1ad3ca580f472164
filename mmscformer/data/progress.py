"""Progress for loops that may take long."""

import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from .log import is_main_process

T = TypeVar("T")
_INTERVAL_SECONDS = 5
_BARS: list[Progress] = []
_BARS_LOCK = threading.RLock()


def with_progress(items: Collection[T], doing: str) -> Iterator[T]:
    """Yield the items, with a bar on a terminal, and a line every few seconds in a log."""
    console = Console(stderr=True)
    if not is_main_process():
        yield from items
    elif console.is_interactive:
        yield from _with_bar(items, doing, console)
    else:  # Where rich would show nothing until the end.
        yield from _logged(items, doing)


def _with_bar(items: Collection[T], doing: str, console: Console) -> Iterator[T]:
    """A loop inside another adds a bar under that one's."""
    with _BARS_LOCK:
        if not _BARS:
            _BARS.append(Progress(console=console, transient=True))
            _BARS[0].start()
        bars = _BARS[0]
        task = bars.add_task(escape(doing), total=len(items))
    try:
        for item in items:
            yield item
            bars.advance(task)
    finally:
        with _BARS_LOCK:
            bars.remove_task(task)
            if not bars.tasks:
                _BARS.pop().stop()


def _logged(items: Collection[T], doing: str) -> Iterator[T]:
    started = reported = time.monotonic()
    for done, item in enumerate(items):
        if (now := time.monotonic()) - reported > _INTERVAL_SECONDS and done:
            left = (now - started) / done * (len(items) - done)
            print(f"{doing}: {done:,} of {len(items):,}, {left:.0f} s left", file=sys.stderr)
            reported = now
        yield item
