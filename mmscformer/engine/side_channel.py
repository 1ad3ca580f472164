"""Talk between the ranks over gloo, which can wait for days and notices a dead process."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import get_world_size

from ..errors import ConfigError
from ..process.signals import TrainingStopped

_PATIENCE = timedelta(days=7)
_BEAT_SECONDS, _GRACE_SECONDS = 0.5, 10
_ALL_RANKS_ARE_HERE = ContextVar("all_ranks_are_here", default=False)


class _Health(IntEnum):
    RUNNING = 0
    FINISHED = 1
    FAILED = 2


def _new_group() -> Any:
    if (interface := os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")) and interface in (
        name for _, name in socket.if_nameindex()
    ):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    try:
        return dist.new_group(backend="gloo", timeout=_PATIENCE)
    except RuntimeError as error:
        raise ConfigError(
            f"The processes cannot reach each other over gloo: {str(error)[:200]}\nSet "
            "GLOO_SOCKET_IFNAME to the network interface that joins the machines."
        ) from error


@contextmanager
def all_ranks_here() -> Iterator[None]:
    """Marks code that every rank runs, within which one may work for all."""
    token = _ALL_RANKS_ARE_HERE.set(get_world_size() > 1)
    try:
        yield
    finally:
        _ALL_RANKS_ARE_HERE.reset(token)


@contextmanager
def patient_group() -> Iterator["dist.ProcessGroup | None"]:
    """A group without NCCL's limit of ten minutes; None outside ``all_ranks_here``."""
    if not _ALL_RANKS_ARE_HERE.get():
        yield None
        return
    group = _new_group()
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


@contextmanager
def exit_if_a_rank_fails() -> Iterator[None]:
    """NCCL waits for a dead rank, and takes the launcher's SIGTERM for a request to save first."""
    if get_world_size() == 1:
        yield
        return
    group = _new_group()
    has_left, own = threading.Event(), _Health.RUNNING

    def watch() -> None:
        worst = torch.zeros((), dtype=torch.int64)
        try:
            while worst == _Health.RUNNING:
                has_left.wait(_BEAT_SECONDS)
                dist.all_reduce(worst.fill_(own), dist.ReduceOp.MAX, group)
        except RuntimeError:
            worst.fill_(_Health.FAILED)
        # An error that all the ranks share needs a moment to reach each.
        if worst == _Health.FAILED and not has_left.wait(_GRACE_SECONDS):
            with suppress(OSError):
                os.write(2, b"error: Another process of this job failed. See its message.\n")
            os._exit(1)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
        own = _Health.FINISHED
    except TrainingStopped:
        own = _Health.FINISHED
        raise
    finally:
        own = own or _Health.FAILED
        has_left.set()
        watcher.join(_GRACE_SECONDS)
