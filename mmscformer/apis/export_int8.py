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
from .test import score_graph

_CALIBRATION_IMAGES = 64
_TIMED_INPUTS, _ROUNDS = 3, 9
_TOLERATED_POINTS = 1.0
# The headline metrics, by how their names end, and what turns each into points out of 100.
_POINTS = {
    "_mAP": 100,
    "voc/mAP": 100,
    "mIoU": 1,
    "mDice": 1,
    "accuracy/top1": 1,
    "multi-label/mAP": 1,
}


def check_int8_possible(cfg: Config, runtime: str) -> None:
    """Before any slow work."""
    import_runtime(runtime)
    require_parts(cfg, "export in int8", "train_dataloader", "test_dataloader", "test_evaluator")
    check_data_exists(cfg, ("train", "test"))


def export_int8(
    cfg: Config, write_float: Callable[[Path], Exported], path: Path, runtime: str
) -> Exported:
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        written = write_float(before)
        notes = {**(written.metadata or {}), "int8_for": runtime}
        if reason := notes.get("not_for_predict"):
            raise ConfigError(f"An int8 graph must be scored, and this one cannot be: {reason}.")
        images = _training_images(cfg)
        backend = OnnxBackend(before, runtime, 1, None)
        try:
            inputs = _graph_inputs(backend, with_progress(images, "Calibrating"))
            after.write_bytes(with_metadata(quantize(before.read_bytes(), inputs, runtime), notes))
            timed = list(islice(_graph_inputs(backend, images), _TIMED_INPUTS))
            milliseconds = _milliseconds(backend, OnnxBackend(after, runtime, 1, None), timed)
        except UserError:
            raise
        except Exception as error:  # The runtimes' errors share no base class.
            raise ExportError(
                f"This model cannot be run in int8 by {runtime}: {error!s:.300}\nNothing was "
                "written. Try the other --runtime, or leave out --int8."
            ) from error
        old, new = (_points(copy.deepcopy(cfg), each, runtime) for each in (before, after))
        with atomic_write(path) as file:
            file.write(after.read_bytes())
    # An evaluator gives no score at all where nothing is found.
    scores = {name: (score, new.get(name, 0.0)) for name, score in old.items()}
    trial = Int8Trial(runtime, len(images), scores, milliseconds)
    for drawback in drawbacks(trial):
        warn(f"{path} {drawback}. Export without --int8 unless you accept that.")
    return replace(written, path=path, metadata=notes, int8=trial)


def drawbacks(trial: Int8Trial) -> Iterator[str]:
    if not any(before for before, _ in trial.scores.values()):
        yield "may have lost any amount: the test data gave no mAP, mIoU or accuracy to compare"
    for name, (before, after) in trial.scores.items():
        if before - after > _TOLERATED_POINTS:
            yield f"loses {before - after:.1f} points of {name}, from {before:.1f} to {after:.1f}"
    before, after = trial.milliseconds
    if after >= before:
        yield f"is no faster here: {after:.1f} ms, against {before:.1f} in float32"


def _training_images(cfg: Config) -> list[Callable[[], np.ndarray]]:
    """Readers of some, evenly spread. The test images must stay unseen, to be scored on."""
    places = []
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        for settings in leaf_datasets(cfg.train_dataloader):
            dataset = build_dataset(settings)
            places += [(settings, dataset, index) for index in range(len(dataset))]
    count = min(len(places), _CALIBRATION_IMAGES)
    chosen = [places[number * len(places) // count] for number in range(count)]
    return [
        partial(read_as_dataset, settings, dataset.get_data_info(index)["img_path"])
        for settings, dataset, index in chosen
    ]


def _graph_inputs(
    backend: OnnxBackend, images: Iterable[Callable[[], np.ndarray]]
) -> Iterator[np.ndarray]:
    """What ``predict`` gives the graph: resized, padded, and cut into windows if it slides."""
    seen: list[np.ndarray] = []

    def noting(pixels: np.ndarray) -> Sequence[np.ndarray]:
        seen.append(pixels)
        return backend.model(pixels)

    listener = copy.copy(backend)
    listener.model = noting
    for read in images:
        listener.predict([read()], 1, 1)
        yield from seen
        seen.clear()


def _milliseconds(
    before: OnnxBackend, after: OnnxBackend, inputs: Sequence[np.ndarray]
) -> tuple[float, float]:
    def run_all(session: Session) -> None:
        for pixels in inputs:
            session(pixels)

    calls = {backend: partial(run_all, backend.model) for backend in (before, after)}
    quartiles, errors = time_interleaved(calls, torch.device("cpu"), _ROUNDS)
    if errors:
        raise next(iter(errors.values()))
    return quartiles[before][1] / len(inputs), quartiles[after][1] / len(inputs)


def _points(cfg: Config, path: Path, runtime: str) -> dict[str, float]:
    return {
        name: float(value) * factor
        for name, value in score_graph(cfg, path, runtime).items()
        for ending, factor in _POINTS.items()
        if name.endswith(ending) and value >= 0  # An undefined one is NaN, or COCO's -1.
    }
