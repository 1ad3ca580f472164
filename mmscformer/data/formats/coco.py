"""COCO: finds an export's files and image folders, reads ids and categories, and writes it."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2

from ...errors import DataError
from ...text import format_list, normalize_name
from ..layout import base_of, fold_name, folder_of, split_of, stem_and_suffix
from ..pairing import ImageFinder
from ..predictions import Prediction
from ..tree import Tree
from ..validation import IssueLog
from . import coco_issues
from .writing import Writer, shapes_of

Id = int | str
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_PLACEHOLDERS = ("background", "_background_", "__background__", "__ignore__")


def coco_files(tree: Tree, include_malformed: bool = False) -> dict[str, list[str]]:
    """Return the COCO files that have annotations, each with a sample of its image names."""
    found = {}
    for name in tree.ending_in(".json"):
        stem = fold_name(stem_and_suffix(base_of(name))[0])
        if stem not in tree.images_by_name and not stem.startswith(_OTHER_TASK_PREFIXES):
            try:
                images = _sample_image_names(tree.root / name)
                if images is not None:
                    found[name] = images
            except (OSError, ValueError, RecursionError):
                if include_malformed:  # The reader will report what is wrong with it.
                    found[name] = []
    return found


def _sample_image_names(path: Path) -> list[str] | None:
    """Return up to 20 image names, or None if this is not a COCO file with ground truth."""
    contents = json.loads(path.read_bytes())
    images = contents.get("images") if isinstance(contents, dict) else None
    if not isinstance(images, list):
        return None
    is_prediction = "mmscformer" in str(contents.get("info"))
    if is_prediction or not contents.get("annotations"):
        return None
    sample = images[:: len(images) // 20 + 1]
    return [str(image.get("file_name")) for image in sample if isinstance(image, dict)]


def image_names(path: Path) -> list[str]:
    """Return the file names in a COCO file. A malformed one has none, and is reported when read."""
    try:
        return [str(image["file_name"]) for image in json.loads(path.read_bytes())["images"]]
    except (OSError, ValueError, RecursionError, LookupError, TypeError):
        return []


def coco_splits(tree: Tree, export: Path) -> dict[str, tuple[Path, Path]]:
    """Return each split's annotation file and image folder."""
    files = coco_files(tree, include_malformed=True)
    if export.is_file():
        return {"train": (export, _image_folder(tree, export.name, files.get(export.name, [])))}
    splits: dict[str, list[str]] = {}
    for name, images in files.items():
        if images or split_of(name) or len(files) == 1:
            splits.setdefault(split_of(name) or "train", []).append(name)
    for names in splits.values():
        if len(names) > 1:
            raise DataError(
                f"{tree.root} has several COCO files for one split: {format_list(names, 5)}. "
                "Merge them, or choose with --train-ann and --val-ann."
            )
    return {
        split: (tree.root / name, _image_folder(tree, name, files[name]))
        for split, (name,) in splits.items()
    }


def _image_folder(tree: Tree, file: str, image_names: list[str]) -> Path:
    """Return the deepest folder that holds the images that the COCO ``file`` names."""
    finder = ImageFinder(tree.images)
    folders = set()
    for name in image_names:
        name = name.replace("\\", "/")
        for image in finder.find_all(name, folder_of(file), split_of(file)):
            is_as_written = f"/{image}".endswith(f"/{name}")
            folders.add(image.removesuffix(name) if is_as_written else folder_of(image))
    if not folders:  # If the file is in annotations/, the images may be in a sibling folder.
        return tree.root.parent if tree.root.name.lower() == "annotations" else tree.root
    return Path(os.path.commonpath([tree.root / folder for folder in folders]))


def normalize_id(raw: object) -> Id | None:
    """Return an id in a form in which 1, 1.0 and "1" are equal, or None if it is not an id."""
    if type(raw) is int:
        return raw
    if type(raw) is float and raw.is_integer():
        return int(raw)
    if type(raw) is not str:
        return None
    is_integer = raw.removeprefix("-").isdecimal() and len(raw) < 40 and str(int(raw)) == raw
    return int(raw) if is_integer else raw


class Categories(NamedTuple):
    classes: list[str]
    label_by_id: dict[Id, int | None]  # None for a category that is not among the classes.


def read_categories(
    records: list[Any],
    counts: Counter[Id | None],
    classes: Sequence[str] | None,
    skip_other_classes: bool,
    issues: IssueLog,
) -> Categories:
    """Map each category id to its label. Without ``classes``, the file's categories are used.

    ``counts`` is the number of annotations per category id.
    """
    names: dict[Id, str] = {}
    parents = set()
    for position, record in enumerate(records):
        category_id = normalize_id(record.get("id")) if isinstance(record, dict) else None
        if category_id is None or record.get("name") is None or not normalize_name(record["name"]):
            issues.add(coco_issues.BAD_CATEGORY, f"categories[{position}]")
            continue
        name = normalize_name(record["name"])
        if category_id in names:
            if names[category_id] == name:
                issues.add(coco_issues.CATEGORY_REPEATED, repr(name))
            else:
                example = f"{category_id} is {names[category_id]!r} and {name!r}"
                issues.add(coco_issues.CATEGORY_CLASH, example)
            continue
        parent = normalize_name(record.get("supercategory"))
        # A category that is only its own supercategory is a real class, not a placeholder.
        if parent != name or name in names.values():
            parents.add(parent)
        names[category_id] = name

    for category_id, name in list(names.items()):
        if not counts[category_id] and (name in parents or name in _PLACEHOLDERS):
            issues.add(coco_issues.CATEGORY_DUMMY, f"{name!r} (id {category_id})")
            del names[category_id]
    for name, count in Counter(names.values()).items():
        if count > 1:
            issues.add(coco_issues.CATEGORY_REPEATED, repr(name))

    classes = list(dict.fromkeys(names.values()) if classes is None else classes)
    label_by_name = {normalize_name(name): label for label, name in enumerate(classes)}
    for category_id, name in names.items():
        if counts[category_id] and name not in label_by_name:
            issue = (
                coco_issues.OTHER_CLASS_SKIPPED if skip_other_classes else coco_issues.OTHER_CLASS
            )
            issues.add(issue, f"{name!r} ({counts[category_id]} objects)")
    label_by_id = {category_id: label_by_name.get(name) for category_id, name in names.items()}
    return Categories(classes, label_by_id)


class CocoWriter(Writer):
    """Ids count from 1, since CVAT takes a category id of 0 for no class."""

    image_folder = "images/train"
    outputs = ("images", "annotations")

    def __init__(self, root: Path, classes: Sequence[str]) -> None:
        super().__init__(root, classes)
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def add_labels(self, image: Path, prediction: Prediction) -> None:
        image_id = len(self._images) + 1
        size = dict(width=prediction.width, height=prediction.height)
        self._images.append(dict(id=image_id, file_name=image.name, **size))
        for label, (x1, y1, x2, y2), rings in shapes_of(prediction):
            box = [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]
            area = sum(cv2.contourArea(ring.astype("float32")) for ring in rings)
            self._annotations.append(
                dict(
                    id=len(self._annotations) + 1,
                    image_id=image_id,
                    category_id=label + 1,
                    bbox=box,
                    area=round(area or box[2] * box[3], 2),
                    iscrowd=0,
                    segmentation=[ring.ravel().tolist() for ring in rings],
                )
            )

    def finish(self) -> None:
        categories = [dict(id=i, name=n, supercategory="") for i, n in enumerate(self.classes, 1)]
        records = dict(categories=categories, images=self._images, annotations=self._annotations)
        info = dict(description="Labelled by a model")
        contents = json.dumps(dict(info=info, licenses=[], **records))
        self.write("annotations/instances_train.json", contents)
