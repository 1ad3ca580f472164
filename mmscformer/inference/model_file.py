"""Tells a model's file from a config, where a command takes either first."""

import os
from pathlib import Path
from typing import Any

from ..errors import ConfigError

_CONFIGS = (".py", ".json", ".yaml", ".yml")
_MODELS = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".onnx")


def _suffix(source: object) -> str:
    return Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else ""


def is_onnx(source: object) -> bool:
    return _suffix(source) == ".onnx"


def is_model(source: object) -> bool:
    if not isinstance(source, str | os.PathLike) or _suffix(source) in _CONFIGS:
        return False
    name = os.fspath(source)
    return _suffix(name) in _MODELS or "://" in name or Path(name).expanduser().is_file()


def config_and_model(first: Any, second: Any) -> tuple[Any, Any]:
    """From (CONFIG, CHECKPOINT), or from (MODEL, None) to (None, MODEL)."""
    if second is not None:
        return first, second
    if not is_model(first):
        name = os.fspath(first) if isinstance(first, str | os.PathLike) else "This"
        raise ConfigError(
            f"{name} is no model's file. Give a checkpoint or an .onnx file, or a config and then "
            "its checkpoint."
        )
    return None, first
