"""COCO: one JSON file for each split."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...data.layout import Tree, base_of, folded, folder_of, split_of, stem_and_suffix
from ...data.validation import IssueLog
from ...errors import DataError
from ...text import format_list, normalize_name
from . import coco_issues

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
Key = int | str
_PLACEHOLDERS = ("_background_", "__background__", "__ignore__")


def coco_files(tree: Tree, or_malformed: bool = False) -> dict[str, list[str]]:
    """Each file with annotations, and some of the images that it names."""
    found = {}
    for name in tree.ending_in(".json"):
        stem = folded(stem_and_suffix(base_of(name))[0])
        if stem not in tree.images_by_name and not stem.startswith(_OTHER_TASKS):
            try:
                if (images := _some_images(tree.root / name)) is not None:
                    found[name] = images
            except (OSError, ValueError, RecursionError):
                if or_malformed:  # For the reader to say what is wrong with it.
                    found[name] = []
    return found


def _some_images(path: Path) -> list[str] | None:
    contents = json.loads(path.read_bytes())
    if not (isinstance(contents, dict) and isinstance(images := contents.get("images"), list)):
        return None
    if not contents.get("annotations") or "mmscformer" in str(contents.get("info")):
        return None
    some = (each for each in images[:: len(images) // 20 + 1] if isinstance(each, dict))
    return [str(each.get("file_name")) for each in some]


def coco_splits(tree: Tree, given: Path) -> dict[str, tuple[Path, Path]]:
    """By split, the file and the folder."""
    files = coco_files(tree, or_malformed=True)
    if given.is_file():
        return {"train": (given, _folder(tree, given.name, files.get(given.name, [])))}
    splits: dict[str, list[str]] = {}
    for name, images in files.items():
        if images or split_of(name) or len(files) == 1:
            splits.setdefault(split_of(name) or "train", []).append(name)
    if several := next((names for names in splits.values() if len(names) > 1), None):
        raise DataError(
            f"{tree.root} has several COCO files for one split: {format_list(several, 5)}. "
            "Merge them, "
            "or choose with --train-ann and --val-ann."
        )
    return {
        split: (tree.root / name, _folder(tree, name, files[name]))
        for split, (name,) in splits.items()
    }


def _folder(tree: Tree, file: str, named: list[str]) -> Path:
    """The deepest one that holds the named images. Other splits' may have the same names."""
    folders = set()
    for name in named:
        name = name.replace("\\", "/")
        fitting = tree.images_by_name.get(folded(base_of(name)), [])
        fitting = [p for p in fitting if p == f"{folder_of(file)}/{name}".lstrip("/")] or fitting
        for image in [p for p in fitting if split_of(folder_of(p)) == split_of(file)] or fitting:
            is_as_written = f"/{image}".endswith(f"/{name}")
            folders.add(image[: -len(name)] if is_as_written else folder_of(image))
    if not folders:  # A file in annotations/ may have them beside that.
        return tree.root.parent if tree.root.name.lower() == "annotations" else tree.root
    return Path(os.path.commonpath([tree.root / folder for folder in folders]))


def key_of(raw: object) -> Key | None:
    """An id in one form, so that 1, 1.0 and "1" are the same. None if it is no id."""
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
    label_by_id: dict[Key, int | None]  # None for a category that is not among the classes.


def read_categories(
    records: list[Any],
    uses: Counter[Key | None],
    classes: Sequence[str] | None,
    skip_other_classes: bool,
    issues: IssueLog,
) -> Categories:
    """Give each category id its label. Without ``classes``, the file's own are taken."""
    names: dict[Key, str] = {}
    parents = set()
    for position, record in enumerate(records):
        key = key_of(record.get("id")) if isinstance(record, dict) else None
        if key is None or record.get("name") is None or not normalize_name(record["name"]):
            issues.add(coco_issues.BAD_CATEGORY, f"categories[{position}]")
            continue
        name = normalize_name(record["name"])
        if key in names:
            is_same = names[key] == name
            fault = coco_issues.CATEGORY_REPEATED if is_same else coco_issues.CATEGORY_CLASH
            issues.add(fault, repr(name) if is_same else f"{key} is {names[key]!r} and {name!r}")
            continue
        parent = normalize_name(record.get("supercategory"))
        if parent != name or name in names.values():  # Being its own parent makes it no dummy.
            parents.add(parent)
        names[key] = name

    for key, name in list(names.items()):
        if not uses[key] and (name in parents or name in _PLACEHOLDERS):
            issues.add(coco_issues.CATEGORY_DUMMY, f"{name!r} (id {key})")
            del names[key]
    for name, count in Counter(names.values()).items():
        if count > 1:
            issues.add(coco_issues.CATEGORY_REPEATED, repr(name))

    classes = list(dict.fromkeys(names.values()) if classes is None else classes)
    label_by_name = {normalize_name(name): label for label, name in enumerate(classes)}
    for key, name in names.items():
        if uses[key] and name not in label_by_name:
            fault = (
                coco_issues.OTHER_CLASS_SKIPPED if skip_other_classes else coco_issues.OTHER_CLASS
            )
            issues.add(fault, f"{name!r} ({uses[key]} objects)")
    return Categories(classes, {key: label_by_name.get(name) for key, name in names.items()})
