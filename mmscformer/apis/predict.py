"""Predicts on many images, and writes the results: what the ``predict`` command calls."""

import signal
import sys
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..console import with_progress
from ..data.images import IMAGE_SUFFIXES
from ..data.layout import VIDEO_SUFFIXES, find_inputs, output_stems
from ..data.predictions import Prediction
from ..errors import ConfigError, DataError
from ..fileio import PathLike, expands_home, lock_folder, path_list
from ..inference.backend import config_and_model
from ..inference.output import OutputFolder, read_ids
from ..inference.predictor import Predictor
from ..inference.streams import MAX_STREAMS, batched, ordered_map
from ..inference.video import predict_video
from ..signals import StopRequest

if TYPE_CHECKING:
    from ..engine.config import ConfigSource


@dataclass(frozen=True)
class PredictionRun:
    """``coco`` is what predictions.json holds; ``failures`` has a message for each bad input.

    ``frames`` has the number predicted in each video, by its name.
    """

    coco: dict[str, Any]
    failures: list[str]
    frames: dict[str, int] = field(default_factory=dict)


@expands_home
def predict(
    config: "ConfigSource",
    checkpoint: Any = None,
    inputs: PathLike | Iterable[PathLike] | None = None,
    out_dir: PathLike | None = None,
    *,
    ids_from: PathLike | None = None,
    **options: Any,
) -> PredictionRun:
    """Write ``overlays/``, ``labels/``, ``videos/`` and ``predictions.json``.

    Call it as ``predict(model, inputs, out_dir)``, or with a config and its checkpoint for the
    model. Inputs are files, folders and globs. One that cannot be read is reported on stderr and
    in the result, and the rest go on. An earlier run's results are moved into a subfolder.

    ``ids_from`` is a COCO file whose image and category ids the results take; they are then also
    in ``coco_results.json``, for pycocotools. The ``options`` are ``Predictor``'s, but ``streams``
    is by default as many as the work can keep busy, up to 4.
    """
    if inputs is None:
        checkpoint, inputs = None, checkpoint
    elif out_dir is None:
        checkpoint, inputs, out_dir = None, checkpoint, inputs
    if inputs is None or out_dir is None:
        raise ConfigError("predict needs a model, inputs and an out_dir.")
    config_and_model(config, checkpoint)
    out = OutputFolder(Path(out_dir))
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    names, empty = find_inputs(path_list(inputs), out.earlier_outputs(), suffixes)
    if not names:
        raise DataError(f"There are no images at {', '.join(empty)}. Check the path.")
    videos = {path for path in names if path.suffix.lower() in VIDEO_SUFFIXES}
    out.refuse_overwriting(names, bool(videos))
    if options.get("streams") is None:
        enough = MAX_STREAMS if videos or options.get("tile") else len(names) // 2
        options["streams"] = max(1, min(MAX_STREAMS, enough))
    predictor = Predictor(config, checkpoint, **options)
    images = [path for path in names if path not in videos]
    ids = read_ids(Path(ids_from), images, predictor.classes) if ids_from else None
    run = PredictionRun(out.coco, [])
    for given in empty:
        _fail(run, f"There are no images at {given}.")
    stems: dict[Path, str] = {}
    for kind in (images, sorted(videos)):
        stems.update(zip(kind, output_stems(map(names.__getitem__, kind)), strict=True))
    left = len(stems)
    ready = _predicted(predictor, images)
    with lock_folder(out.path, "--out-dir"), StopRequest() as stop, closing(ready):
        out.begin(predictor.classes, ids and ids.categories)
        try:
            for path, stem in with_progress(stems.items(), "Predicting"):
                if stop.signal_number:
                    break
                name = names[path].as_posix()
                try:
                    if path in videos:
                        place, is_stopped = out.videos / stem, lambda: stop.signal_number
                        run.frames[name] = predict_video(predictor, path, place, is_stopped)
                    elif isinstance(outcome := next(ready), DataError):
                        raise outcome
                    else:
                        out.add(outcome, name, stem, ids and ids.images[path])
                except DataError as error:
                    _fail(run, str(error))
                left -= not (path in videos and stop.signal_number)
        finally:
            out.end(left)
    if stop.signal_number:
        signal.raise_signal(stop.signal_number)  # It now does what it would have done.
    return run


def _predicted(
    predictor: Predictor, images: list[Path]
) -> Generator[Prediction | DataError, None, None]:
    batches = batched(images, predictor.batch_size)
    work = partial(_outcomes, predictor)
    with closing(ordered_map(work, batches, predictor.image_streams)) as done:
        for outcomes in done:
            yield from outcomes


def _outcomes(predictor: Predictor, images: list[Path]) -> list[Prediction | DataError]:
    """After a fault in a batch, each is tried alone."""
    try:
        return list(predictor(images)) if len(images) > 1 else [predictor(images[0])]
    except DataError as error:
        if len(images) == 1:
            return [error]
    return [each for path in images for each in _outcomes(predictor, [path])]


def _fail(run: PredictionRun, message: str) -> None:
    run.failures.append(message)
    print(f"error: {message}", file=sys.stderr)
