"""What the Predictor's two backends share."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..data.predictions import Prediction
from ..errors import ConfigError
from ..fileio import PathLike

WHITE_OPTION = "+test_dataloader.dataset.white"
_CONFIGS = (".py", ".json", ".yaml", ".yml")
_MODELS = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".onnx")
FIGURES_NAME = "report.json"


class Backend(Protocol):
    model: Any
    task: str  # detector, segmentor or classifier.
    classes: list[str]
    white: int
    is_on_gpu: bool
    streams: int  # How many threads may be at the model at once.
    score_threshold: float  # As it was asked for, with 'best' looked up.

    def predict(
        self, images: Sequence[np.ndarray], score_threshold: float, top_k: int
    ) -> list[Prediction]:
        """On BGR images. Each comes out as it would alone."""


def by_shape(shapes: Sequence[tuple[int, ...]]) -> list[list[int]]:
    """The places that can share a batch. Padding would change what our backbones see."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for place, shape in enumerate(shapes):
        groups.setdefault(shape, []).append(place)
    return list(groups.values())


def _suffix(source: object) -> str:
    return Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else ""


def is_onnx(source: object) -> bool:
    return _suffix(source) == ".onnx"


def is_model(source: object) -> bool:
    if not isinstance(source, str | os.PathLike) or _suffix(source) in _CONFIGS:
        return False
    name = os.fspath(source)
    return _suffix(name) in _MODELS or "://" in name or Path(name).is_file()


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


def digest_of(checkpoint: Path) -> str:
    return hashlib.sha256(checkpoint.read_bytes()).hexdigest()


def reported_threshold(checkpoint: PathLike) -> float | None:
    path = Path(checkpoint)
    with suppress(OSError, ValueError, LookupError, TypeError):
        figures = json.loads(path.with_name(FIGURES_NAME).read_bytes())
        if figures["checkpoint_sha256"] == digest_of(path):
            return float(figures["score_threshold"] or 0)  # Only detectors have one.
    return None


def best_threshold(path: PathLike, stored: float | None = None) -> float:
    """``stored`` is the one that ``export`` put into the file."""
    if (threshold := reported_threshold(path) if stored is None else stored) is not None:
        return threshold
    raise ConfigError(
        f"The best threshold comes from a {FIGURES_NAME} beside {path}, made for that very file, "
        "and there is none. Run `mmscformer report` on its folder, with it as --checkpoint, "
        "before any export; or give a number."
    )
