"""The folder that ``predict`` fills: each run's results apart, and kept as they come."""

import json
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.drawing import class_colour, save_drawing
from ..errors import ConfigError
from ..files import atomic_write, refuse_foreign
from ..results.prediction import Prediction

_INFO = {"description": "Predictions by mmscformer"}
_OPENING = json.dumps({"info": _INFO}).removesuffix("}}").encode()
_SUMMARY, _JOURNAL = "predictions.json", "predictions.unfinished.jsonl"
_RESULTS = "coco_results.json"


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING


def _holds_a_run(folder: Path) -> bool:
    return _is_ours(folder / _SUMMARY) or _is_ours(folder / _JOURNAL)


class OutputFolder:
    """``coco`` is what predictions.json will hold. Until then a journal has a line a picture."""

    def __init__(self, path: Path) -> None:
        self.path, self.overlays, self.labels = path, path / "overlays", path / "labels"
        self.videos, self._has_own_ids = path / "videos", False
        self.coco: dict[str, Any] = {
            "info": _INFO,
            "images": [],
            "categories": [],
            "annotations": [],
        }

    def earlier_outputs(self) -> list[Path]:
        """The folders that must not be taken for inputs."""
        runs = filter(_holds_a_run, [self.path, *self.path.glob("before_*")])
        return [run / name for run in runs for name in ("overlays", "labels", "videos")]

    def refuse_overwriting(self, pictures: Collection[Path], has_videos: bool = False) -> None:
        """A data folder may well have a labels/ of its own."""
        for name in (_SUMMARY, _JOURNAL):
            refuse_foreign(self.path / name, _is_ours)
        refuse_foreign(self.path / _RESULTS, lambda _: _holds_a_run(self.path))
        for folder in (self.overlays, self.labels, *[self.videos] * has_videos):
            is_foreign = any(folder.glob("*")) and not _holds_a_run(self.path)
            if is_foreign or any(p.resolve().is_relative_to(folder.resolve()) for p in pictures):
                raise ConfigError(
                    f"{folder} holds files that predict could overwrite. Choose another --out-dir."
                )

    def begin(self, classes: Sequence[str], ids: Sequence[Any] | None = None) -> None:
        """``ids`` are an annotation file's for the classes."""
        if _holds_a_run(self.path):
            stamp = time.strftime("before_%Y%m%d_%H%M%S_")
            aside = Path(tempfile.mkdtemp(prefix=stamp, dir=self.path))
            aside.chmod(self.path.stat().st_mode)
            files = (self.path / name for name in (_SUMMARY, _JOURNAL, _RESULTS))
            for each in (self.overlays, self.labels, self.videos, *files):
                if each.exists():
                    each.rename(aside / each.name)
            print(f"Moved the earlier predictions to {aside}.", file=sys.stderr)
        self._has_own_ids = ids is not None
        self.coco["categories"] = [
            {"id": ids[label] if ids else label, "name": name} for label, name in enumerate(classes)
        ]
        self._note({"info": _INFO, "categories": self.coco["categories"]})

    def add(self, prediction: Prediction, name: str, stem: str, image_id: Any = None) -> None:
        save_drawing(prediction.draw(), self.overlays / f"{stem}.jpg")
        if prediction.labels is not None:
            _save_labels(prediction.labels, self.labels / f"{stem}.png")
        image_id = len(self.coco["images"]) + 1 if image_id is None else image_id
        first_id, categories = len(self.coco["annotations"]) + 1, self.coco["categories"]
        size = {"width": prediction.width, "height": prediction.height}
        image = {"id": image_id, "file_name": name, **size}
        found = [
            {"id": number, "image_id": image_id, **record, "iscrowd": 0}
            | {"category_id": categories[record["category_id"]]["id"]}
            for number, record in enumerate(prediction.objects, first_id)
        ]
        self._note({"image": image, "annotations": found})
        self.coco["images"].append(image)
        self.coco["annotations"] += found

    def end(self, pictures_left: int) -> None:
        if pictures_left:
            self.coco["info"] = {**_INFO, "unfinished": True, "pictures_left": pictures_left}
        if self._has_own_ids:
            with atomic_write(self.path / _RESULTS) as file:
                file.write(json.dumps(self.coco["annotations"]).encode())
        with atomic_write(self.path / _SUMMARY) as file:
            file.write(json.dumps(self.coco).encode())
        (self.path / _JOURNAL).unlink()

    def _note(self, line: dict[str, Any]) -> None:
        with (self.path / _JOURNAL).open("a") as journal:
            journal.write(f"{json.dumps(line)}\n")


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
