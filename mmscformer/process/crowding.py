"""Stops PyTorch's idle threads from spinning while other programs want the cores.

GNU OpenMP spins for milliseconds at each barrier, and so waits out another program's turn at every
operation. Never spinning can halve the speed of an idle virtual machine, and fewer threads would
change the results. But it spins only briefly while it has more threads than cores, so we give it a
spare, sleeping team whenever our threads have had to queue.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_WATCH_SECONDS, _YIELD_SECONDS = 0.25, 10
_CROWDED = 0.25  # Time in the queue, over time on a core.


def _running_and_queued() -> tuple[float, float]:
    """Seconds so far, over this process's threads. Both are 0 where Linux does not say."""
    running = queued = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, ValueError):  # The thread has ended.
            on_core, in_queue, _ = map(int, path.read_bytes().split())
            running, queued = running + on_core, queued + in_queue
    return running / 1e9, queued / 1e9


def _hold_spare_team(done: threading.Event) -> None:
    """OpenMP keeps a team until the thread that made it ends."""
    library = getattr(sys.modules.get("torch._C"), "__file__", None)
    if library and (parallel := getattr(ctypes.CDLL(library), "GOMP_parallel", None)):
        parallel(ctypes.CDLL(None).getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
    done.wait(_YIELD_SECONDS)


def _watch(done: threading.Event) -> None:
    while True:
        before = _running_and_queued()
        if done.wait(_WATCH_SECONDS):
            return
        running, queued = (
            now - then for now, then in zip(_running_and_queued(), before, strict=True)
        )
        if queued > _CROWDED * max(running, _WATCH_SECONDS):
            holder = threading.Thread(target=_hold_spare_team, args=[done], daemon=True)
            holder.start()
            holder.join()


@contextmanager
def sharing_cores() -> Iterator[None]:
    """On Linux, unless the user has said how OpenMP should wait, or has given it one thread."""
    done = threading.Event()
    is_settled = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
    if sys.platform == "linux" and not is_settled and os.environ.get("OMP_NUM_THREADS") != "1":
        threading.Thread(target=_watch, args=[done], daemon=True).start()
    try:
        yield
    finally:
        done.set()
