"""The folder that ``predict`` fills: each run's results apart, and kept as they come."""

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
from ..data.layout import folded
from ..data.predictions import Prediction
from ..errors import ConfigError, DataError
from ..fileio import atomic_write, check_overwrite
from ..text import format_list, normalize_name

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
    """``coco`` is what predictions.json will hold. Until then a journal has a line an image."""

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

    def refuse_overwriting(self, images: Collection[Path], has_videos: bool = False) -> None:
        """A data folder may well have a labels/ of its own."""
        for name in (_SUMMARY, _JOURNAL):
            check_overwrite(self.path / name, _is_ours)
        check_overwrite(self.path / _RESULTS, lambda _: _holds_a_run(self.path))
        for folder in (self.overlays, self.labels, *[self.videos] * has_videos):
            is_foreign = any(folder.glob("*")) and not _holds_a_run(self.path)
            if is_foreign or any(p.resolve().is_relative_to(folder.resolve()) for p in images):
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

    def end(self, images_left: int) -> None:
        if images_left:
            self.coco["info"] = {**_INFO, "unfinished": True, "pictures_left": images_left}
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


class CocoIds(NamedTuple):
    images: dict[Path, Any]
    categories: list[Any]  # By label.


def _parts(name: str) -> list[str]:
    """From the file's own name upwards."""
    return folded(name).replace("\\", "/").split("/")[::-1]


def read_ids(file: Path, images: Iterable[Path], classes: Sequence[str]) -> CocoIds:
    """Classes go by name, and images by the longest ending of their path that fits."""
    by_name, categories = defaultdict(list), defaultdict(list)
    try:
        coco = json.loads(file.read_bytes())
        for record in coco["images"]:
            parts = _parts(record["file_name"])
            by_name[parts[0]].append((parts, record["id"]))
        used = {each["category_id"] for each in coco.get("annotations", ())}
        for each in coco["categories"]:
            categories[normalize_name(each["name"])].append(each["id"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"--ids-from needs a COCO file with images and categories, and {file} is none "
            f"({type(error).__name__}: {error})."
        ) from error
    names = list(map(normalize_name, classes))
    # Roboflow names an unused super-category as it does the one class.
    ids = [set(categories[name]) & used or set(categories[name]) for name in names]
    if unclear := [name for name, found in zip(names, ids, strict=True) if len(found) != 1]:
        raise DataError(
            f"{file} does not have exactly one category for {format_list(map(repr, unclear))}. Add "
            "or rename them there."
        )
    image_ids: dict[Path, Any] = {}
    taken: dict[Any, Path] = {}
    for image in images:
        own, fits = _parts(image.as_posix()), defaultdict(list)
        for parts, number in by_name[own[0]]:
            same = [a == b for a, b in zip(own, parts, strict=False)]
            fits[[*same, False].index(False)].append(number)
        if not fits or len(best := fits[max(fits)]) > 1:
            raise DataError(
                f"{file} has {'several entries' if fits else 'no entry'} for {image}. Give only "
                "the images that it lists."
            )
        image_ids[image] = best[0]
        if (other := taken.setdefault(best[0], image)) != image:
            raise DataError(f"{other} and {image} fit one entry of {file}. Give only its own.")
    return CocoIds(image_ids, [each.pop() for each in ids])
