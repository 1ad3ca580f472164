"""Turns SIGTERM, Ctrl-C and a closed terminal into a request that is honoured between steps."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import Any

_HANG_UP = (signal.SIGHUP,) if hasattr(signal, "SIGHUP") else ()
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_HANG_UP)
# A launcher may pass on a Ctrl-C that the terminal has already delivered.
_DUPLICATE_SIGINT_SECONDS = 1.0
_HAS_SIGWAITINFO = hasattr(signal, "sigwaitinfo")
_FIRST_PARENT = os.getppid()
_POLL_SECONDS = 0.2


class TrainingStopped(SystemExit):
    """A signal ended the run, after ``checkpoint`` was saved. Exits with 128 + its number."""

    def __init__(self, signal_number: int, checkpoint: Path) -> None:
        super().__init__(128 + signal_number)
        self.checkpoint = checkpoint


class StopRequest:
    """A context that records a stop signal in ``signal_number`` (0 for none) and does not exit."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._received_at = 0.0
        self._owner_pid = os.getpid()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            # Under nohup, SIGHUP is ignored and must stay so.
            ignored = [number for number in _HANG_UP if signal.getsignal(number) is signal.SIG_IGN]
            numbers = [number for number in _STOP_SIGNALS if number not in ignored]
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner_pid:  # A forked child inherited this handler.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not self.signal_number:
            self.signal_number = number
            self._received_at = time.monotonic()
            # Avoid logging: the signal may have interrupted a write to its stream.
            with suppress(OSError):
                os.write(2, b"\nFinishing this step, then saving. Ctrl-C now quits unsaved.\n")
        elif (
            number == signal.SIGINT
            and time.monotonic() - self._received_at > _DUPLICATE_SIGINT_SECONDS
        ):
            raise KeyboardInterrupt


@contextmanager
def stop_signals_deferred() -> Iterator[None]:
    """Block stop signals for a while, so that workers started meanwhile inherit the block."""
    if not _HAS_SIGWAITINFO:
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class ShieldedWorkerInit:
    """A ``worker_init_fn`` that keeps a data worker alive when the whole job is signalled."""

    def __init__(self, inner: Callable[[int], None] | None = None) -> None:
        self.inner = inner

    def __call__(self, worker_id: int) -> None:
        # Under a fork server, which Python 3.14 uses by default, that is not ``os.getppid()``.
        owner = multiprocessing.parent_process()
        assert owner is not None
        for number in (signal.SIGINT, *_HANG_UP):
            signal.signal(number, signal.SIG_IGN)
        if _HAS_SIGWAITINFO:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            signal.signal(signal.SIGTERM, lambda *_: None)
            threading.Thread(target=_exit_on_sigterm_from, args=[owner], daemon=True).start()
        elif hasattr(os, "setpgrp"):
            os.setpgrp()
        threading.Thread(target=_exit_if_orphaned, args=[owner, os.getppid()], daemon=True).start()
        if self.inner is not None:
            self.inner(worker_id)


def ignoring_stop_signals(worker_init: Callable[[int], None] | None) -> ShieldedWorkerInit:
    if isinstance(worker_init, ShieldedWorkerInit):
        return worker_init
    return ShieldedWorkerInit(worker_init)


def stop_with_launcher() -> None:
    """Under torchrun, send this process SIGTERM if torchrun is killed and cannot pass that on."""

    def watch() -> None:
        while os.getppid() == _FIRST_PARENT:
            time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, daemon=True).start()


def _exit_on_sigterm_from(owner: BaseProcess) -> None:
    # Ignoring SIGTERM outright would hang the loader's process, which ends its workers with it.
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != owner.pid:
        pass
    os._exit(0)


def _exit_if_orphaned(owner: BaseProcess, parent: int) -> None:
    # A worker blocked on a full pipe would keep a killed parent's sockets and lock open forever.
    # A fork server outlives its owner. Without one, other forks can make the owner seem alive.
    while owner.is_alive() and os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(0)
