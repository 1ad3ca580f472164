"""Starts the processes of a distributed job, keeps them in sync, and detects failed ones."""

import atexit
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from enum import IntEnum
from functools import cache
from typing import Any, TypeVar

import torch
from mmengine import dist
from mmengine.dist import get_world_size

from ..errors import ConfigError, UserError
from ..signals import TrainingStopped

T = TypeVar("T")
_LAUNCHER_VARIABLES = {
    "pytorch": ("RANK", "torchrun or tools/dist_train.sh"),
    "slurm": ("SLURM_PROCID", "srun"),
    "mpi": ("OMPI_COMM_WORLD_LOCAL_RANK", "mpirun"),
}
_LONG_TIMEOUT = timedelta(days=7)
_HEARTBEAT_SECONDS = 0.5
_GRACE_SECONDS = 10
_EXIT_PAUSE_SECONDS = 0.3
_ON_ALL_RANKS = ContextVar("on_all_ranks", default=False)


def check_launcher(launcher: str) -> None:
    if launcher not in _LAUNCHER_VARIABLES:
        raise ConfigError(f"Unknown launcher {launcher!r}. Use none, pytorch, slurm or mpi.")
    variable, starter = _LAUNCHER_VARIABLES[launcher]
    if variable not in os.environ:
        raise ConfigError(
            f"The launcher is {launcher!r}, but {variable} is not set. Start the job with "
            f"{starter}, or leave --launcher out."
        )


def start_cpu_group(launcher: str, dist_cfg: Mapping[str, Any]) -> None:
    """Join the other processes over gloo. mmengine's launchers all assume a GPU."""
    if launcher == "mpi":
        raise ConfigError("The mpi launcher needs GPUs. On CPUs use torchrun or slurm.")
    if launcher == "slurm":
        _translate_slurm_variables(dist_cfg.get("port"))
    timeout = timedelta(seconds=dist_cfg["timeout"])
    torch.distributed.init_process_group("gloo", timeout=timeout)
    _pause_at_exit()


@cache
def _pause_at_exit() -> None:
    """Give gloo's threads time to free the last collective's tensors before Python shuts down.

    That needs the GIL, and a thread that asks for it too late aborts the process. Destroying the
    group does not wait for them while anything, such as a model's wrapper, still refers to it.
    """
    atexit.register(time.sleep, _EXIT_PAUSE_SECONDS)


def _translate_slurm_variables(port: int | None) -> None:
    env = os.environ
    env["RANK"], env["WORLD_SIZE"] = env["SLURM_PROCID"], env["SLURM_NTASKS"]
    env["LOCAL_RANK"] = env.get("SLURM_LOCALID", "0")
    env["MASTER_PORT"] = str(port or env.get("MASTER_PORT", 29500))
    if "MASTER_ADDR" not in env:
        command = ["scontrol", "show", "hostname", env["SLURM_NODELIST"]]
        env["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]


def max_over_ranks(*values: int) -> list[int]:
    """Return each value's maximum over the processes. All of them must call it."""
    if dist.get_world_size() == 1:
        return list(values)
    tensor = torch.tensor(values)
    dist.all_reduce(tensor, "max")
    return tensor.tolist()


def on_main_rank(action: Callable[[], T]) -> T:
    """Run ``action`` on rank 0, and give every rank its result or its UserError."""
    outcome: list[Any] = [None, None]  # The result and the error.
    if dist.is_main_process():
        try:
            outcome[0] = action()
        except UserError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


class _Health(IntEnum):
    RUNNING = 0
    FINISHED = 1
    FAILED = 2


def _new_gloo_group() -> Any:
    _pause_at_exit()
    interface = os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")
    if interface and interface in (name for _, name in socket.if_nameindex()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    try:
        return torch.distributed.new_group(backend="gloo", timeout=_LONG_TIMEOUT)
    except RuntimeError as error:
        raise ConfigError(
            f"The processes cannot reach each other over gloo: {str(error)[:200]}\nSet "
            "GLOO_SOCKET_IFNAME to the network interface that connects the machines."
        ) from error


@contextmanager
def on_all_ranks() -> Iterator[None]:
    """Mark code that every rank runs, so that inside it one rank may do work for the others."""
    token = _ON_ALL_RANKS.set(get_world_size() > 1)
    try:
        yield
    finally:
        _ON_ALL_RANKS.reset(token)


def holds_on_all_ranks(condition: bool) -> bool:
    """Return ``condition``. Inside ``on_all_ranks``, it must hold on every rank."""
    if not _ON_ALL_RANKS.get():
        return condition
    return not max_over_ranks(int(not condition))[0]


@contextmanager
def long_timeout_group() -> Iterator["torch.distributed.ProcessGroup | None"]:
    """Yield a process group without NCCL's ten-minute timeout, or None outside ``on_all_ranks``."""
    if not _ON_ALL_RANKS.get():
        yield None
        return
    group = _new_gloo_group()
    try:
        yield group
    finally:
        torch.distributed.destroy_process_group(group)


@contextmanager
def exit_if_a_rank_fails() -> Iterator[None]:
    """Run a watchdog thread that exits this process if another rank fails.

    Without it the process would hang: NCCL keeps waiting for the dead rank, and the training loop
    treats the launcher's SIGTERM as a request to finish the step and save.
    """
    if get_world_size() == 1:
        yield
        return
    group = _new_gloo_group()
    is_done = threading.Event()
    health = _Health.RUNNING

    def watch() -> None:
        worst = torch.zeros((), dtype=torch.int64)
        try:
            while worst == _Health.RUNNING:
                is_done.wait(_HEARTBEAT_SECONDS)
                torch.distributed.all_reduce(
                    worst.fill_(health), torch.distributed.ReduceOp.MAX, group
                )
        except RuntimeError:
            worst.fill_(_Health.FAILED)
        # If all ranks hit the same error, give this one time to raise it by itself.
        if worst == _Health.FAILED and not is_done.wait(_GRACE_SECONDS):
            with suppress(OSError):
                os.write(2, b"error: Another process of this job failed. See its message.\n")
            os._exit(1)

    watchdog = threading.Thread(target=watch, daemon=True)
    watchdog.start()
    try:
        yield
        health = _Health.FINISHED
    except TrainingStopped:
        health = _Health.FINISHED
        raise
    finally:
        if health == _Health.RUNNING:
            health = _Health.FAILED
        is_done.set()
        watchdog.join(_GRACE_SECONDS)
