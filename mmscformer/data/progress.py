"""Progress for loops that may take long."""

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from mmengine.dist import is_main_process

T = TypeVar("T")
_INTERVAL_SECONDS = 5


def with_progress(items: Collection[T], doing: str) -> Iterator[T]:
    """Yield the items, with a line on stderr every few seconds; a quick loop prints nothing."""
    started = reported = time.monotonic()
    for done, item in enumerate(items):
        if (now := time.monotonic()) - reported > _INTERVAL_SECONDS and done and is_main_process():
            left = (now - started) / done * (len(items) - done)
            print(f"{doing}: {done:,} of {len(items):,}, {left:.0f} s left", file=sys.stderr)
            reported = now
        yield item
