"""Writes a graph in int8, and measures what that costs and gains on the config's data."""

import copy
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope

from ..console import warn, with_progress
from ..data.images import read_as_dataset
from ..engine.datasets import build_dataset, leaf_datasets
from ..errors import ConfigError, ExportError, UserError
from ..fileio import atomic_write
from ..inference.measure import time_interleaved
from ..inference.onnx_backend import OnnxBackend
from ..inference.quantize import quantize
from ..inference.runtimes import Session, import_runtime
from .common import check_data_exists, require_parts
from .export_onnx import Exported, Int8Trial, with_metadata
from .test import score_onnx

_CALIBRATION_IMAGES = 64
_TIMED_INPUTS = 3
_TIMING_ROUNDS = 9
_MAX_POINTS_LOST = 1.0
# The headline metrics, by name suffix, and the factors that scale them to points out of 100.
_POINTS_FACTORS = {
    "_mAP": 100,
    "voc/mAP": 100,
    "mIoU": 1,
    "mDice": 1,
    "accuracy/top1": 1,
    "multi-label/mAP": 1,
}


def check_int8_possible(cfg: Config, runtime: str) -> None:
    """Fail before any slow work if the runtime, a part of the config or the data is missing."""
    import_runtime(runtime)
    require_parts(cfg, "export in int8", "train_dataloader", "test_dataloader", "test_evaluator")
    check_data_exists(cfg, ("train", "test"))


def export_int8(
    cfg: Config, write_float: Callable[[Path], Exported], path: Path, runtime: str
) -> Exported:
    with tempfile.TemporaryDirectory() as folder:
        float_path, int8_path = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        written = write_float(float_path)
        metadata = {**(written.metadata or {}), "int8_for": runtime}
        reason = metadata.get("not_for_predict")
        if reason:
            raise ConfigError(f"An int8 graph must be scored, and this one cannot be: {reason}.")
        images = _calibration_images(cfg)
        float_backend = OnnxBackend(float_path, runtime, score_threshold=1, white=None)
        try:
            inputs = _graph_inputs(float_backend, with_progress(images, "Calibrating"))
            graph = quantize(float_path.read_bytes(), inputs, runtime)
            int8_path.write_bytes(with_metadata(graph, metadata))
            timed = list(islice(_graph_inputs(float_backend, images), _TIMED_INPUTS))
            int8_backend = OnnxBackend(int8_path, runtime, score_threshold=1, white=None)
            milliseconds = _median_times(float_backend, int8_backend, timed)
        except UserError:
            raise
        except Exception as error:  # The runtimes' errors share no base class.
            raise ExportError(
                f"This model cannot be run in int8 by {runtime}: {error!s:.300}\nNothing was "
                "written. Try the other --runtime, or leave out --int8."
            ) from error
        float_scores = _scores_in_points(copy.deepcopy(cfg), float_path, runtime)
        int8_scores = _scores_in_points(copy.deepcopy(cfg), int8_path, runtime)
        with atomic_write(path) as file:
            file.write(int8_path.read_bytes())
    # An evaluator returns no score at all if the model detects nothing.
    scores = {name: (score, int8_scores.get(name, 0.0)) for name, score in float_scores.items()}
    trial = Int8Trial(runtime, len(images), scores, milliseconds)
    for drawback in drawbacks(trial):
        warn(f"{path} {drawback}. Export without --int8 unless you accept that.")
    return replace(written, path=path, metadata=metadata, int8=trial)


def drawbacks(trial: Int8Trial) -> Iterator[str]:
    if not any(before for before, _ in trial.scores.values()):
        yield "may have lost any amount: the test data gave no mAP, mIoU or accuracy to compare"
    for name, (before, after) in trial.scores.items():
        if before - after > _MAX_POINTS_LOST:
            yield f"loses {before - after:.1f} points of {name}, from {before:.1f} to {after:.1f}"
    before, after = trial.milliseconds
    if after >= before:
        yield f"is no faster here: {after:.1f} ms, against {before:.1f} in float32"


def _calibration_images(cfg: Config) -> list[Callable[[], np.ndarray]]:
    """Return loaders for evenly spaced training images. The test images are kept for scoring."""
    samples = []
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        for settings in leaf_datasets(cfg.train_dataloader):
            dataset = build_dataset(settings)
            samples += [(settings, dataset, index) for index in range(len(dataset))]
    count = min(len(samples), _CALIBRATION_IMAGES)
    chosen = [samples[number * len(samples) // count] for number in range(count)]
    return [
        partial(read_as_dataset, settings, dataset.get_data_info(index)["img_path"])
        for settings, dataset, index in chosen
    ]


def _graph_inputs(
    backend: OnnxBackend, images: Iterable[Callable[[], np.ndarray]]
) -> Iterator[np.ndarray]:
    """Yield what ``predict`` feeds the graph: resized, padded, and cut into sliding windows."""
    recorded: list[np.ndarray] = []

    def record_input(pixels: np.ndarray) -> Sequence[np.ndarray]:
        recorded.append(pixels)
        return backend.model(pixels)

    recorder = copy.copy(backend)
    recorder.model = record_input
    for read in images:
        recorder.predict([read()], score_threshold=1, top_k=1)
        yield from recorded
        recorded.clear()


def _median_times(
    before: OnnxBackend, after: OnnxBackend, inputs: Sequence[np.ndarray]
) -> tuple[float, float]:
    def run_all(session: Session) -> None:
        for pixels in inputs:
            session(pixels)

    calls = {backend: partial(run_all, backend.model) for backend in (before, after)}
    quartiles, errors = time_interleaved(calls, torch.device("cpu"), _TIMING_ROUNDS)
    if errors:
        raise next(iter(errors.values()))
    return quartiles[before][1] / len(inputs), quartiles[after][1] / len(inputs)


def _scores_in_points(cfg: Config, path: Path, runtime: str) -> dict[str, float]:
    return {
        name: float(value) * factor
        for name, value in score_onnx(cfg, path, runtime).items()
        for suffix, factor in _POINTS_FACTORS.items()
        if name.endswith(suffix) and value >= 0  # An undefined metric is NaN, or -1 in COCO.
    }
