"""``predict``: runs a model on images and videos, and writes the results to a folder."""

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
from ..data.inputs import VIDEO_SUFFIXES, find_inputs, output_stems
from ..data.predictions import Prediction
from ..errors import ConfigError, DataError
from ..fileio import PathLike, expands_home, lock_folder, path_list
from ..inference.backend import weights_among
from ..inference.output import OutputFolder, read_ids
from ..inference.predictor import DEFAULT_THRESHOLD, Predictor
from ..inference.video import predict_video
from ..signals import StopRequest
from ..streams import MAX_STREAMS, batched, ordered_map

if TYPE_CHECKING:
    from ..engine.config import ConfigSource


@dataclass(frozen=True)
class PredictionRun:
    """What ``predict`` did.

    Attributes:
        coco: The contents of predictions.json.
        failures: One message per bad input.
        frames: The number of predicted frames, by video name.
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
    save_labels: str | None = None,
    **options: Any,
) -> PredictionRun:
    """Write ``overlays/``, ``labels/``, ``videos/`` and ``predictions.json``.

    Call it as ``predict(model, inputs, out_dir)``, or with a config and its checkpoint in place of
    the model. Inputs are files, folders and globs. An unreadable input is skipped, and reported on
    stderr and in the result. A previous run's results are moved into a subfolder.

    ``save_labels`` ('coco', 'yolo', 'voc' or 'labelme') makes ``out_dir`` a dataset in that format.

    ``ids_from`` is a COCO file whose image and category ids the results should use. They are then
    also written to ``coco_results.json``, for pycocotools, by default with every detection that
    ``test`` would score. The ``options`` go to ``Predictor``, but ``streams`` defaults to as many
    as the inputs can keep busy, up to 4.
    """
    if inputs is None:
        checkpoint, inputs = None, checkpoint
    elif out_dir is None:
        checkpoint, inputs, out_dir = None, checkpoint, inputs
    if inputs is None or out_dir is None:
        raise ConfigError("predict needs a model, inputs and an out_dir.")
    weights_among(config, checkpoint)  # Report a wrong model argument before any bad input.
    out = OutputFolder(Path(out_dir), save_labels)
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    names, empty = find_inputs(path_list(inputs), suffixes)
    if not names:
        raise DataError(f"There are no images at {', '.join(empty)}. Check the path.")
    videos = {path for path in names if path.suffix.lower() in VIDEO_SUFFIXES}
    if videos and save_labels:
        raise ConfigError(f"--save-labels takes images. Save the frames of {min(videos)} as such.")
    out.refuse_overwriting(names, bool(videos))
    if options.get("streams") is None:
        useful = MAX_STREAMS if videos or options.get("tile") else len(names) // 2
        options["streams"] = max(1, min(MAX_STREAMS, useful))
    threshold = options.pop("score_threshold", None)
    keeps_all = threshold is None and ids_from is not None  # AP counts the unsure detections too.
    if threshold is not None or keeps_all:
        # The Predictor lowers the model's own threshold to the given one, so 1 leaves that alone.
        options["score_threshold"] = 1 if keeps_all else threshold
    predictor = Predictor(config, checkpoint, **options)
    if keeps_all:
        predictor.score_threshold = 0
    if save_labels and predictor.task == "classifier":
        raise ConfigError("--save-labels is for detectors and segmentors. Leave it out.")
    images = [path for path in names if path not in videos]
    ids = read_ids(Path(ids_from), images, predictor.classes) if ids_from else None
    run = PredictionRun(out.coco, [])
    for pattern in empty:
        _record_failure(run, f"There are no images at {pattern}.")
    stems: dict[Path, str] = {}
    for paths in (images, sorted(videos)):
        # Labelling tools expect one folder of images.
        separator = "__" if save_labels else "/"
        outputs = (Path(separator.join(names[path].parts)) for path in paths)
        stems.update(zip(paths, output_stems(outputs), strict=True))
    min_shown = DEFAULT_THRESHOLD if keeps_all and predictor.task == "detector" else 0
    remaining = len(stems)
    outcomes = _predict_images(predictor, images)
    with lock_folder(out.path, "--out-dir"), StopRequest() as stop, closing(outcomes):
        out.begin(predictor.classes, ids and ids.categories)
        try:
            for path, stem in with_progress(stems.items(), "Predicting"):
                if stop.signal_number:
                    break
                name = names[path].as_posix()
                try:
                    if path in videos:
                        run.frames[name] = predict_video(
                            predictor, path, out.videos / stem, lambda: stop.signal_number
                        )
                    else:
                        outcome = next(outcomes)
                        if isinstance(outcome, DataError):
                            raise outcome
                        out.add(outcome, name, stem, ids and ids.images[path], min_shown)
                except DataError as error:
                    _record_failure(run, str(error))
                if not (path in videos and stop.signal_number):  # A stopped video is unfinished.
                    remaining -= 1
        finally:
            out.end(remaining)
    if stop.signal_number:
        signal.raise_signal(stop.signal_number)  # The results are saved, so let it take effect.
    return run


def _predict_images(
    predictor: Predictor, images: list[Path]
) -> Generator[Prediction | DataError, None, None]:
    batches = batched(images, predictor.batch_size)
    work = partial(_predict_batch, predictor)
    with closing(ordered_map(work, batches, predictor.image_streams)) as results:
        for outcomes in results:
            yield from outcomes


def _predict_batch(predictor: Predictor, images: list[Path]) -> list[Prediction | DataError]:
    """Return a prediction or an error per image. A failed batch is retried image by image."""
    try:
        return list(predictor(images)) if len(images) > 1 else [predictor(images[0])]
    except DataError as error:
        if len(images) == 1:
            return [error]
    return [outcome for path in images for outcome in _predict_batch(predictor, [path])]


def _record_failure(run: PredictionRun, message: str) -> None:
    run.failures.append(message)
    print(f"error: {message}", file=sys.stderr)
