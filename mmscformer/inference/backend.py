"""The interface of the Predictor's two backends, and helpers for the model files they load."""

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
REPORT_JSON = "report.json"
_CONFIG_SUFFIXES = (".py", ".json", ".yaml", ".yml")
_MODEL_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".onnx")


class Backend(Protocol):
    model: Any
    task: str  # detector, segmentor or classifier.
    classes: list[str]
    white: int  # The 16-bit value that becomes 255.
    ignore_exif: bool  # Whether the model was trained on images as they are stored.
    tile: int  # The size of the tiles that the model was trained on, or 0.
    is_on_gpu: bool
    streams: int  # How many threads may run the model at once.
    score_threshold: float  # The requested threshold, with 'best' resolved to a number.

    def predict(
        self, images: Sequence[np.ndarray], score_threshold: float, top_k: int
    ) -> list[Prediction]:
        """Predict on BGR images. An image's result does not depend on the rest of the batch."""


def group_by_shape(shapes: Sequence[tuple[int, ...]]) -> list[list[int]]:
    """Return the indices that can share a batch. Padding would change the backbones' outputs."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, shape in enumerate(shapes):
        groups.setdefault(shape, []).append(index)
    return list(groups.values())


def _suffix(source: object) -> str:
    return Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else ""


def is_onnx(source: object) -> bool:
    return _suffix(source) == ".onnx"


def has_model_suffix(source: object) -> bool:
    return _suffix(source) in _MODEL_SUFFIXES


def is_model(source: object) -> bool:
    """Return whether an argument names a file of weights or a graph, and not a config."""
    if not isinstance(source, str | os.PathLike) or _suffix(source) in _CONFIG_SUFFIXES:
        return False
    name = os.fspath(source)
    return has_model_suffix(name) or "://" in name or Path(name).is_file()


def weights_among(model: Any, checkpoint: Any) -> Any:
    """Return the file of weights among (CONFIG, CHECKPOINT) or (MODEL, None), without torch."""
    if checkpoint is not None:
        return checkpoint
    if not is_model(model):
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else "This"
        raise ConfigError(
            f"{name} is not a model file. Give a checkpoint or an .onnx file, or a config and then "
            "its checkpoint."
        )
    return model


def file_sha256(checkpoint: Path) -> str:
    return hashlib.sha256(checkpoint.read_bytes()).hexdigest()


def reported_threshold(checkpoint: PathLike) -> float | None:
    """Return the best threshold from the report next to this checkpoint, if one was made for it."""
    path = Path(checkpoint)
    with suppress(OSError, ValueError, LookupError, TypeError):
        figures = json.loads(path.with_name(REPORT_JSON).read_bytes())
        if figures["checkpoint_sha256"] == file_sha256(path):
            return float(figures["score_threshold"] or 0)  # Only detectors have one.
    return None


def best_threshold(path: PathLike, stored: float | None = None) -> float:
    """Return the threshold that ``export`` ``stored`` in the file, or else the report's."""
    threshold = reported_threshold(path) if stored is None else stored
    if threshold is None:
        raise ConfigError(
            f"The best threshold is read from the {REPORT_JSON} next to {path}, but there is no "
            "report for this file. Run `mmscformer report` on its folder with it as --checkpoint, "
            "before you export it, or give the threshold as a number."
        )
    return threshold
