"""Predicts on many pictures, and writes the results: what the ``predict`` command calls."""

import signal
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.reading import ConfigSource
from ..data.inputs import find_inputs, output_stems
from ..data.progress import with_progress
from ..engine.signals import StopRequest
from ..errors import DataError
from ..files import PathLike, path_list, sole_use_of
from ..inference.output_folder import OutputFolder
from ..inference.predictor import Predictor


@dataclass(frozen=True)
class PredictionRun:
    """``coco`` is what predictions.json holds; ``failures`` has a message for each bad input."""

    coco: dict[str, Any]
    failures: list[str]


def predict(
    config: ConfigSource,
    checkpoint: PathLike,
    inputs: PathLike | Iterable[PathLike],
    out_dir: PathLike,
    *,
    device: str | None = None,
    score_threshold: float | str = 0.3,
    top_k: int = 5,
    fuse: bool = True,
    cfg_options: Mapping[str, Any] | None = None,
) -> PredictionRun:
    """Write ``overlays/``, ``labels/`` and ``predictions.json`` for files, folders and globs.

    A picture that cannot be read is reported on stderr and in the result, and the rest go on.
    An earlier run's results are moved into a subfolder. The other arguments are ``Predictor``'s.
    """
    out = OutputFolder(Path(out_dir).expanduser())
    pictures, empty = find_inputs(path_list(inputs), excluded=out.earlier_outputs())
    if not pictures:
        raise DataError(f"There are no pictures at {', '.join(empty)}. Check the path.")
    out.refuse_overwriting(pictures)
    predictor = Predictor(
        config,
        checkpoint,
        device=device,
        score_threshold=score_threshold,
        top_k=top_k,
        fuse=fuse,
        cfg_options=cfg_options,
    )
    run = PredictionRun(out.coco, [])
    for given in empty:
        _fail(run, f"There are no pictures at {given}.")
    work = list(zip(pictures, output_stems(pictures.values()), strict=True))
    left = len(work)
    with sole_use_of(out.path, "--out-dir"), StopRequest() as stop:
        out.begin(predictor.classes)
        try:
            for path, stem in with_progress(work, "Predicting"):
                if stop.signal_number:
                    break
                try:
                    out.add(predictor(path), pictures[path].as_posix(), stem)
                except DataError as error:
                    _fail(run, str(error))
                left -= 1
        finally:
            out.end(left)
    if stop.signal_number:
        signal.raise_signal(stop.signal_number)  # It now does what it would have done.
    return run


def _fail(run: PredictionRun, message: str) -> None:
    run.failures.append(message)
    print(f"error: {message}", file=sys.stderr)
