"""Warnings and progress bars, also for code that runs without mmengine."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")


def run_logger() -> Any:
    """Return mmengine's current logger, or None if mmengine has not been imported."""
    logging = sys.modules.get("mmengine.logging")
    return logging and logging.MMLogger.get_current_instance()


def warn(message: str) -> None:
    logger = run_logger()
    if logger:
        logger.warning(message)
    else:
        print(f"warning: {message}", file=sys.stderr)


def is_main_process() -> bool:
    distributed = sys.modules.get("mmengine.dist")
    return distributed is None or distributed.is_main_process()


def with_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, and show a progress bar on stderr if that takes over a second."""
    interval = 0.2 if sys.stderr.isatty() else 30  # A log file keeps every update.
    options = dict(leave=False, delay=1, mininterval=interval, maxinterval=interval)
    yield from tqdm(items, description, total, disable=not is_main_process(), **options)
