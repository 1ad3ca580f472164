"""Imports an optional package, or says how to install it."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from .errors import MissingDependencyError

_EXTRA_BY_MODULE = {
    "torch": "all",  # The ONNX-only install lacks it.
    "mmengine": "all",
    "cv2": "all",  # Any toolbox brings these two, so none is installed.
    "PIL": "all",
    "mmdet": "det",
    "mmseg": "seg",
    "ftfy": "seg",
    "regex": "seg",
    "mmpretrain": "cls",
    "timm": "timm",
    "onnx": "export",
    "onnxruntime": "export",
    "pytorch_grad_cam": "analysis",
    "sklearn": "analysis",
    "mmcv": "lite",
    "huggingface_hub": "hub",
    "requests": "hub",
    "safetensors": "hub",
}
# These are installed by name, because an extra would install or overwrite more than is missing.
_REQUIREMENT_BY_MODULE = {
    "pkg_resources": "setuptools<81",
    "pycocotools": "pycocotools",
    "torchvision": "torchvision",
    "av": "av",
    "openvino": "openvino",
    "simplejpeg": "simplejpeg",
    "tensorboard": "tensorboard",
    "tifffile": "tifffile",
    "yaml": "pyyaml",
}


def require(module: str) -> ModuleType:
    """Import ``module``. If it or something that it needs is missing, say what installs it."""
    with explain_missing_packages(), gc_disabled():
        return importlib.import_module(module)


@contextmanager
def gc_disabled() -> Iterator[None]:
    """Pause garbage collection, which large imports and label files trigger often and in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def explain_missing_packages() -> Iterator[None]:
    """Turn the ImportError of a known package into an error that says how to install it."""
    try:
        yield
    except ImportError as error:
        if error.name == "cv2" and error.path:  # Installed, but system libraries are missing.
            raise MissingDependencyError(
                f"OpenCV's desktop build cannot load here ({error}). Swap it for the headless one:"
                "\n  pip uninstall -y opencv-python"
                "\n  pip install --force-reinstall --no-deps opencv-python-headless"
            ) from error
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        missing = (absent or "").partition(".")[0]
        if missing in _EXTRA_BY_MODULE:
            remedy = f'In mmscformer\'s checkout, run: pip install ".[{_EXTRA_BY_MODULE[missing]}]"'
        elif missing in _REQUIREMENT_BY_MODULE:
            remedy = f'Run: pip install "{_REQUIREMENT_BY_MODULE[missing]}"'
        else:
            raise
        raise MissingDependencyError(f"{missing} is not installed. {remedy}") from error
