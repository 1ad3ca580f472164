"""Predicts on many pictures, and writes the results: what the ``predict`` command calls."""

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..config.reading import ConfigSource
from ..data.drawing import class_colour
from ..data.inputs import find_inputs, output_stems
from ..data.progress import with_progress
from ..errors import ConfigError, DataError
from ..files import PathLike, atomic_write, path_list
from ..inference.predictor import Predictor
from ..tasks.interface import Prediction

_INFO = {"description": "Predictions by mmscformer"}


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
    score_threshold: float = 0.3,
    top_k: int = 5,
    fuse: bool = True,
    cfg_options: Mapping[str, Any] | None = None,
) -> PredictionRun:
    """Write ``overlays/``, ``labels/`` and ``predictions.json`` for files, folders and globs.

    A picture that cannot be read is reported on stderr and in the result, and the rest go on.
    The other arguments are ``Predictor``'s.
    """
    out = Path(out_dir).expanduser()
    overlays, labels, summary = out / "overlays", out / "labels", out / "predictions.json"
    inputs = path_list(inputs)
    pictures, empty = find_inputs(inputs, excluded=[overlays, labels] if _is_ours(summary) else [])
    if not pictures:
        raise DataError(f"There are no pictures at {', '.join(empty)}. Check the path.")
    _refuse_overwriting(pictures, [overlays, labels], summary)
    predictor = Predictor(
        config,
        checkpoint,
        device=device,
        score_threshold=score_threshold,
        top_k=top_k,
        fuse=fuse,
        cfg_options=cfg_options,
    )
    categories = [{"id": label, "name": name} for label, name in enumerate(predictor.classes)]
    run = PredictionRun(
        {"info": _INFO, "images": [], "categories": categories, "annotations": []}, []
    )
    for given in empty:
        _fail(run, f"There are no pictures at {given}.")
    out.mkdir(parents=True, exist_ok=True)
    _write_json(run, summary)  # Marks the folder as ours, even if the process is killed.
    try:
        work = list(zip(pictures, output_stems(pictures.values()), strict=True))
        for path, stem in with_progress(work, "Predicting"):
            try:
                prediction = predictor(path)
            except DataError as error:
                _fail(run, str(error))
                continue
            _save_pictures(prediction, overlays / f"{stem}.jpg", labels / f"{stem}.png")
            _record(run.coco, prediction, pictures[path].as_posix())
            del prediction  # Or two large pictures would be in memory at once.
    finally:
        _write_json(run, summary)
    return run


def _is_ours(summary: Path) -> bool:
    start = json.dumps({"info": _INFO}).removesuffix("}").encode()
    if not summary.is_file():
        return False
    with summary.open("rb") as file:
        return file.read(len(start)) == start


def _refuse_overwriting(pictures: Iterable[Path], folders: list[Path], summary: Path) -> None:
    """A data folder may well have a labels/ of its own."""
    if summary.exists() and not _is_ours(summary):
        raise ConfigError(
            f"predict could overwrite {summary}, not its own. Choose another --out-dir."
        )
    for folder in folders:
        is_foreign = folder.is_dir() and any(folder.iterdir()) and not summary.exists()
        if is_foreign or any(path.resolve().is_relative_to(folder.resolve()) for path in pictures):
            raise ConfigError(
                f"{folder} holds files that predict could overwrite. Choose another --out-dir."
            )


def _fail(run: PredictionRun, message: str) -> None:
    run.failures.append(message)
    print(f"error: {message}", file=sys.stderr)


def _save_pictures(prediction: Prediction, overlay: Path, labels: Path) -> None:
    overlay.parent.mkdir(parents=True, exist_ok=True)
    prediction.draw().save(overlay, quality=92, subsampling=0)
    if prediction.labels is None:
        return
    labels.parent.mkdir(parents=True, exist_ok=True)
    if prediction.labels.max() > 255:
        image = Image.fromarray(prediction.labels)
    else:  # A palette keeps the values, and makes them visible.
        image = Image.fromarray(prediction.labels.astype(np.uint8))
        image.putpalette(
            [0, 0, 0, *(part for value in range(1, 256) for part in class_colour(value))]
        )
    image.save(labels)


def _record(coco: dict[str, Any], prediction: Prediction, name: str) -> None:
    image_id = len(coco["images"]) + 1
    size = {"width": prediction.width, "height": prediction.height}
    coco["images"].append({"id": image_id, "file_name": name, **size})
    for record in prediction.objects:
        ids = {"id": len(coco["annotations"]) + 1, "image_id": image_id}
        coco["annotations"].append({**ids, **record, "iscrowd": 0})


def _write_json(run: PredictionRun, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(run.coco).encode())
