"""Progress for loops that may take long."""

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from mmengine.dist import is_main_process
from rich.console import Console
from rich.markup import escape
from rich.progress import track

T = TypeVar("T")
_INTERVAL_SECONDS = 5


def with_progress(items: Collection[T], doing: str) -> Iterator[T]:
    """Yield the items, with a bar on a terminal, and a line every few seconds in a log."""
    console = Console(stderr=True)
    if not is_main_process():
        yield from items
    elif console.is_interactive:
        yield from track(items, escape(doing), console=console, transient=True)
    else:  # Where rich would show nothing until the end.
        yield from _logged(items, doing)


def _logged(items: Collection[T], doing: str) -> Iterator[T]:
    started = reported = time.monotonic()
    for done, item in enumerate(items):
        if (now := time.monotonic()) - reported > _INTERVAL_SECONDS and done:
            left = (now - started) / done * (len(items) - done)
            print(f"{doing}: {done:,} of {len(items):,}, {left:.0f} s left", file=sys.stderr)
            reported = now
        yield item
