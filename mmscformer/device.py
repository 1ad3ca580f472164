"""Chooses the device, and explains a GPU that this build of PyTorch cannot use."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from mmengine.device import get_device
from mmengine.device import utils as device_utils

from .errors import ConfigError

Capability = tuple[int, int]
# The oldest Linux driver for each major version of CUDA.
_MIN_DRIVER = {11: 450, 12: 525, 13: 580}
# The GPUs that PyTorch's CUDA 12.6 build supports: Maxwell to Hopper.
_CU126_RANGE = (5, 0), (9, 0)
_CURRENT_DEVICE: ContextVar[torch.device | None] = ContextVar("device", default=None)


def cuda_problem(index: int = 0) -> str | None:
    """Return why PyTorch cannot use the GPU and how to fix it. None if it works or is absent."""
    if torch.cuda.is_available():
        return _missing_kernels(index) if torch.version.cuda else None  # ROCm has no such version.
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    gpu = _gpu_seen_by_driver()
    if not gpu:
        return None
    name, driver, capability = gpu
    needed = _MIN_DRIVER.get(int((torch.version.cuda or "0").partition(".")[0]), 0)
    if not torch.version.cuda:
        cause = f"this machine has a GPU ({name}), but this PyTorch is built without CUDA"
    elif driver < needed:
        cause = (
            f"it is built for CUDA {torch.version.cuda}, which needs NVIDIA's driver {needed} or "
            f"later, and the {name} has driver {driver}"
        )
    else:
        return None
    return f"PyTorch cannot use the GPU: {cause}. {_remedy(capability, driver)}"


def _missing_kernels(index: int) -> str | None:
    major, minor = capability = torch.cuda.get_device_capability(index)
    built_for = torch.cuda.get_arch_list()
    for kind, built_major, built_minor in re.findall(r"(sm|compute)_(\d+)(\d)", str(built_for)):
        # A binary kernel runs within its major version, and PTX on any later GPU.
        is_old_enough = (int(built_major), int(built_minor)) <= capability
        if is_old_enough and (kind == "compute" or int(built_major) == major):
            return None
    if not built_for:
        return None
    return (
        f"PyTorch cannot use the GPU: the {torch.cuda.get_device_name(index)} is sm_{major}{minor}"
        f", and this build has kernels for {', '.join(built_for)}. {_remedy(capability)}"
    )


def _remedy(capability: Capability | None, driver: int | None = None) -> str:
    if capability and capability < _CU126_RANGE[0]:
        return "No current build of PyTorch supports this GPU."
    cuda, build = (13, "cu130") if capability and capability > _CU126_RANGE[1] else (12, "cu126")
    action = "Install"
    if driver is not None and driver < _MIN_DRIVER[cuda]:
        action = f"Update the driver to {_MIN_DRIVER[cuda]} or later, and install"
    return (
        f"{action} PyTorch's {build} build: `make install TORCH_BUILD={build}` in mmscformer's "
        "checkout, or see docs/install.md for pip."
    )


@cache
def _gpu_seen_by_driver() -> tuple[str, int, Capability | None] | None:
    """Return the first GPU's name, major driver version and compute capability."""
    name = _query_nvidia_smi("name")
    driver = _query_nvidia_smi("driver_version").partition(".")[0]
    if not (name and driver.isdecimal()):
        return None
    # Old drivers lack this field.
    version = re.fullmatch(r"(\d+)\.(\d)", _query_nvidia_smi("compute_cap"))
    return name, int(driver), (int(version[1]), int(version[2])) if version else None


def _query_nvidia_smi(field: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ""
    return result.stdout.partition("\n")[0].strip()


def device_type() -> str:
    """Return the type of the device in use, or else of the best one available.

    Apple's MPS is untested, so it is used only on request.
    """
    current = _CURRENT_DEVICE.get()
    if current:
        return current.type
    return "cpu" if get_device() == "mps" else get_device()


def trains_on_gpu() -> bool:
    return device_type() not in ("cpu", "mps")


def check_gpu_works(index: int = 0) -> None:
    """Raise ConfigError if there is a GPU that this build of PyTorch cannot use."""
    problem = cuda_problem(index)
    if problem:
        raise ConfigError(
            f"{problem} To use the CPU, give --device cpu or set CUDA_VISIBLE_DEVICES=-1."
        )


def checked_device(name: str | None) -> torch.device:
    """Return the named device, after checking that it works. The default is a GPU, if any."""
    try:
        device = torch.device(name or _CURRENT_DEVICE.get() or device_type())
        if device.type == "cuda":
            check_gpu_works(device.index or 0)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ConfigError(f"Cannot use the device {name!r}: {reason}. Try --device cpu.") from error
    return device


@contextmanager
def use_device(name: str | None) -> Iterator[None]:
    """Make mmengine and ``device_type`` use the named device inside the block."""
    if name in (None, device_type()):
        # Do not allocate on the default device: each rank has yet to be given its own GPU.
        device = _CURRENT_DEVICE.get() or torch.device(device_type())
    else:
        device = checked_device(name)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # Never undone, as later inputs are sent to plain "cuda".
    previous = device_utils.DEVICE
    token = _CURRENT_DEVICE.set(device)
    device_utils.DEVICE = device.type
    try:
        yield
    finally:
        device_utils.DEVICE = previous
        _CURRENT_DEVICE.reset(token)
