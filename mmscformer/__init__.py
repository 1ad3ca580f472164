"""The SCFormer backbone for OpenMMLab. Importing this package registers it."""

import importlib
from typing import Any

from . import compat
from .backbones import SCFormer
from .version import __version__

compat.apply()

# The commands as functions. Imported on first use: the backbone needs neither them nor OpenCV.
_MODULE_BY_FUNCTION = {
    "describe_environment": "environment",
    "load_config": "engine.config",
    "run_demo": "demo",
    "test": "jobs",
    "train": "jobs",
}

__all__ = ["SCFormer", "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_FUNCTION:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULE_BY_FUNCTION[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_BY_FUNCTION]
