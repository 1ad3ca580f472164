"""Writes the output folder of ``predict``, and reads the COCO ids for ``--ids-from``."""

import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..data.drawing import class_colour, save_drawing
from ..data.formats.writing import Writer
from ..data.layout import fold_name
from ..data.own_outputs import (
    DATASET_MARKER,
    JOURNAL,
    PREDICTIONS_INFO,
    SUMMARY,
    dataset_outputs,
    holds_predictions,
    is_predictions_file,
    mark_as_drawings,
    prediction_folders,
)
from ..data.predictions import Prediction
from ..errors import ConfigError, DataError
from ..extras import explain_missing_packages
from ..fileio import atomic_write, check_overwrite
from ..text import format_list, normalize_name

_RESULTS = "coco_results.json"


class OutputFolder:
    """Saves predictions as they arrive, and keeps them apart from those of previous runs.

    ``coco`` is what predictions.json will hold. Until ``end``, a journal gets one line per image.
    """

    def __init__(self, path: Path, label_format: str | None = None) -> None:
        self.path = path
        self._writer_class = _writer_for(label_format) if label_format else None
        self._writer: Writer | None = None
        self.overlays = path / "overlays"
        self.labels = path / "labels"
        self.videos = path / "videos"
        self._has_external_ids = False
        self.coco: dict[str, Any] = {
            "info": PREDICTIONS_INFO,
            "images": [],
            "categories": [],
            "annotations": [],
        }

    def refuse_overwriting(self, images: Collection[Path], has_videos: bool = False) -> None:
        """Refuse to overwrite inputs or other files, such as a dataset's own labels/ folder."""
        for name in (SUMMARY, JOURNAL):
            check_overwrite(self.path / name, is_predictions_file)
        check_overwrite(self.path / _RESULTS, lambda _: holds_predictions(self.path))
        names = ["overlays", *(self._writer_class.outputs if self._writer_class else ["labels"])]
        if has_videos:
            names.append("videos")
        ours = [*prediction_folders(self.path), *dataset_outputs(self.path)]
        for path in dict.fromkeys([*(self.path / name for name in names), *ours]):
            is_foreign = (path.is_file() or any(path.glob("*"))) and path not in ours
            if is_foreign or any(p.resolve().is_relative_to(path.resolve()) for p in images):
                raise ConfigError(
                    f"{path} holds files that predict could overwrite. Choose another --out-dir."
                )

    def begin(self, classes: Sequence[str], ids: Sequence[Any] | None = None) -> None:
        """Move a previous run aside and start the journal. ``ids`` are the category ids to use."""
        if holds_predictions(self.path):
            prefix = time.strftime("before_%Y%m%d_%H%M%S_")
            backup = Path(tempfile.mkdtemp(prefix=prefix, dir=self.path))
            backup.chmod(self.path.stat().st_mode)
            files = (self.path / name for name in (SUMMARY, JOURNAL, _RESULTS))
            for path in (*prediction_folders(self.path), *dataset_outputs(self.path), *files):
                if path.exists():
                    path.rename(backup / path.name)
            print(f"Moved the earlier predictions to {backup}.", file=sys.stderr)
        if self._writer_class:
            self._writer = self._writer_class(self.path, classes)
            self._writer.write(DATASET_MARKER, "\n".join(self._writer.outputs))
            mark_as_drawings(self.overlays)  # For when the user has deleted predictions.json.
        self._has_external_ids = ids is not None
        self.coco["categories"] = [
            {"id": ids[label] if ids else label, "name": name} for label, name in enumerate(classes)
        ]
        self._append_to_journal({"info": PREDICTIONS_INFO, "categories": self.coco["categories"]})

    def add(
        self, prediction: Prediction, name: str, stem: str, image_id: Any, min_shown_score: float
    ) -> None:
        shown = prediction.above(min_shown_score)
        save_drawing(shown.draw(), self.overlays / f"{stem}.jpg")
        if self._writer and prediction.path:
            self._writer.add(prediction.path, stem, shown)
        elif shown.labels is not None:
            _save_labels(shown.labels, self.labels / f"{stem}.png")
        image_id = len(self.coco["images"]) + 1 if image_id is None else image_id
        first_id = len(self.coco["annotations"]) + 1
        categories = self.coco["categories"]
        size = {"width": prediction.width, "height": prediction.height}
        image = {"id": image_id, "file_name": name, **size}
        annotations = [
            {"id": number, "image_id": image_id, **record, "iscrowd": 0}
            | {"category_id": categories[record["category_id"]]["id"]}
            for number, record in enumerate(prediction.objects, first_id)
        ]
        self._append_to_journal({"image": image, "annotations": annotations})
        self.coco["images"].append(image)
        self.coco["annotations"] += annotations

    def end(self, images_left: int) -> None:
        if images_left:
            self.coco["info"] = {
                **PREDICTIONS_INFO,
                "unfinished": True,
                "pictures_left": images_left,
            }
        if self._writer:
            self._writer.finish()
        if self._has_external_ids:
            with atomic_write(self.path / _RESULTS) as file:
                file.write(json.dumps(self.coco["annotations"]).encode())
        with atomic_write(self.path / SUMMARY) as file:
            file.write(json.dumps(self.coco).encode())
        (self.path / JOURNAL).unlink()

    def _append_to_journal(self, line: dict[str, Any]) -> None:
        with (self.path / JOURNAL).open("a") as journal:
            journal.write(f"{json.dumps(line)}\n")


def _writer_for(label_format: str) -> type[Writer]:
    with explain_missing_packages():  # The formats need packages that plain predicting does not.
        from ..data.formats.registry import WRITERS
    if label_format not in WRITERS:
        raise ConfigError(f"--save-labels takes {' or '.join(WRITERS)}, not {label_format!r}.")
    return WRITERS[label_format]


def _save_labels(labels: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if labels.max() > 255:
        image = Image.fromarray(labels)
    else:  # A palette keeps the values, and makes them visible.
        image = Image.fromarray(labels.astype(np.uint8))
        image.putpalette(
            [0, 0, 0, *(part for value in range(1, 256) for part in class_colour(value))]
        )
    image.save(path)


class CocoIds(NamedTuple):
    images: dict[Path, Any]
    categories: list[Any]  # By label.


def read_ids(file: Path, images: Iterable[Path], classes: Sequence[str]) -> CocoIds:
    """Return a COCO file's ids. Classes match by name, and images by their longest path suffix."""
    entries_by_name, categories = defaultdict(list), defaultdict(list)
    try:
        coco = json.loads(file.read_bytes())
        for record in coco["images"]:
            parts = _reversed_parts(record["file_name"])
            entries_by_name[parts[0]].append((parts, record["id"]))
        used = {annotation["category_id"] for annotation in coco.get("annotations", ())}
        for category in coco["categories"]:
            categories[normalize_name(category["name"])].append(category["id"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"--ids-from needs a COCO file with images and categories, and {file} is not one "
            f"({type(error).__name__}: {error})."
        ) from error
    names = list(map(normalize_name, classes))
    # Prefer categories in use: Roboflow gives an unused super-category the name of the only class.
    category_ids = [set(categories[name]) & used or set(categories[name]) for name in names]
    unmatched = [name for name, ids in zip(names, category_ids, strict=True) if len(ids) != 1]
    if unmatched:
        raise DataError(
            f"{file} does not have exactly one category for {format_list(map(repr, unmatched))}. "
            "Add or rename them there."
        )
    image_ids: dict[Path, Any] = {}
    image_by_id: dict[Any, Path] = {}
    for image in images:
        image_parts = _reversed_parts(image.as_posix())
        ids_by_length = defaultdict(list)
        for parts, image_id in entries_by_name[image_parts[0]]:
            ids_by_length[_common_length(image_parts, parts)].append(image_id)
        best = ids_by_length[max(ids_by_length, default=0)]
        if len(best) != 1:
            raise DataError(
                f"{file} has {'several entries' if best else 'no entry'} for {image}. Give only "
                "the images that it lists."
            )
        image_ids[image] = best[0]
        other = image_by_id.setdefault(best[0], image)
        if other != image:
            raise DataError(
                f"{other} and {image} match the same entry of {file}. Give only the images that "
                "it lists."
            )
    return CocoIds(image_ids, [ids.pop() for ids in category_ids])


def _reversed_parts(name: str) -> list[str]:
    """Return a path's normalised components, starting with the file name."""
    return fold_name(name).replace("\\", "/").split("/")[::-1]


def _common_length(a: Sequence[str], b: Sequence[str]) -> int:
    """Return the length of the common prefix."""
    length = min(len(a), len(b))
    return next((i for i in range(length) if a[i] != b[i]), length)
