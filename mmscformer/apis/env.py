"""Describes the installation, for bug reports and for checking a new machine."""

import platform
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec

import torch

from ..compat import start_up_file
from ..device import cuda_problem
from ..ops import has_compiled_ops
from ..ops.common import FALLBACK_OPS
from ..version import __version__

_PACKAGES = {
    "torch": ["torch"],
    "torchvision": ["torchvision"],
    "numpy": ["numpy"],
    "opencv": ["opencv-python-headless", "opencv-python", "opencv-contrib-python"],
    "mmengine": ["mmengine", "mmengine-lite", "onedl-mmengine"],
    "mmcv": ["mmcv", "mmcv-lite", "onedl-mmcv"],
    "mmdet": ["mmdet", "onedl-mmdetection"],
    "mmsegmentation": ["mmsegmentation", "onedl-mmsegmentation"],
    "mmpretrain": ["mmpretrain", "onedl-mmpretrain"],
    "pycocotools": ["pycocotools"],
}


def describe_environment() -> dict[str, str]:
    """Return the versions, the device and which ops are in use. Imports no toolbox."""
    return {
        "mmscformer": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{name: _versions(name, distributions) for name, distributions in _PACKAGES.items()},
        "device": _device(),
        "ops": _ops(),
    }


def _versions(name: str, distributions: list[str]) -> str:
    found = []
    for distribution in distributions:
        with suppress(metadata.PackageNotFoundError):
            build = f" ({distribution})" if distribution != name else ""
            found.append(metadata.version(distribution) + build)
    return ", ".join(found) or "not installed"


def _device() -> str:
    problem = cuda_problem()
    if problem:
        return problem
    if not torch.cuda.is_available():
        return f"cpu ({torch.get_num_threads()} threads); no CUDA GPU"
    names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    return f"cuda {torch.version.cuda}: {', '.join(names)}"


def _ops() -> str:
    if find_spec("mmcv") is None:
        return "none: mmcv is not installed"
    if has_compiled_ops():
        return "compiled mmcv"
    scope = "in every program" if start_up_file().is_file() else "after `import mmscformer`"
    return f"fallback ({', '.join(FALLBACK_OPS)}), {scope}"
