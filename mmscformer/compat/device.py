"""Lets a job choose its device. Delete this when mmengine's Runner takes one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from mmengine.device import get_device
from mmengine.device import utils as mmengine_choice

from ..errors import ConfigError
from .cuda_build import cuda_problem

_CHOSEN: ContextVar[torch.device | None] = ContextVar("device", default=None)


def device_kind() -> str:
    """The running job's, or else the best here. Apple's MPS is untried, so only on request."""
    if chosen := _CHOSEN.get():
        return chosen.type
    return "cpu" if get_device() == "mps" else get_device()


def gets_gpu_plan() -> bool:
    return device_kind() not in ("cpu", "mps")


def check_gpu_works(index: int = 0) -> None:
    """Refuse to go on where there is a GPU that this build of PyTorch cannot use."""
    if problem := cuda_problem(index):
        raise ConfigError(
            f"{problem} To use the CPU, give --device cpu or set CUDA_VISIBLE_DEVICES=-1."
        )


def checked_device(name: str | None) -> torch.device:
    """The device that ``name`` gives; by default a GPU if there is one."""
    try:
        device = torch.device(name or _CHOSEN.get() or device_kind())
        if device.type == "cuda":
            check_gpu_works(device.index or 0)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ConfigError(f"Cannot use the device {name!r}: {reason}. Try --device cpu.") from error
    return device


@contextmanager
def running_on(name: str | None) -> Iterator[None]:
    """Make mmengine, and our own plans, use that device."""
    # The default is not touched here: each rank has yet to be given its own GPU.
    is_default = name in (None, device_kind())
    device = (_CHOSEN.get() or torch.device(device_kind())) if is_default else checked_device(name)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # For good: the model's inputs will go to plain "cuda".
    found, token = mmengine_choice.DEVICE, _CHOSEN.set(device)
    mmengine_choice.DEVICE = device.type
    try:
        yield
    finally:
        mmengine_choice.DEVICE = found
        _CHOSEN.reset(token)
