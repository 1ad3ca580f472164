"""Finds a COCO export's file for each split, and its pictures' folder."""

import json
import os
from pathlib import Path

from ...data.layout import Tree, base_of, folded, folder_of, split_of, stem_and_suffix
from ...errors import DataError, some_of

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def coco_files(tree: Tree, or_malformed: bool = False) -> dict[str, list[str]]:
    """Each file with annotations, and some of the pictures that it names."""
    found = {}
    for name in tree.ending_in(".json"):
        stem = folded(stem_and_suffix(base_of(name))[0])
        if stem not in tree.pictures_by_name and not stem.startswith(_OTHER_TASKS):
            try:
                if (pictures := _some_pictures(tree.root / name)) is not None:
                    found[name] = pictures
            except (OSError, ValueError, RecursionError):
                if or_malformed:  # For the reader to say what is wrong with it.
                    found[name] = []
    return found


def _some_pictures(path: Path) -> list[str] | None:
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
    for name, pictures in files.items():
        if pictures or split_of(name) or len(files) == 1:
            splits.setdefault(split_of(name) or "train", []).append(name)
    if several := next((names for names in splits.values() if len(names) > 1), None):
        raise DataError(
            f"{tree.root} has several COCO files for one split: {some_of(several, 5)}. Merge them, "
            "or choose with --train-ann and --val-ann."
        )
    return {
        split: (tree.root / name, _folder(tree, name, files[name]))
        for split, (name,) in splits.items()
    }


def _folder(tree: Tree, file: str, named: list[str]) -> Path:
    """The deepest one that holds the named pictures. Other splits' may have the same names."""
    folders = set()
    for name in named:
        name = name.replace("\\", "/")
        fitting = tree.pictures_by_name.get(folded(base_of(name)), [])
        fitting = [p for p in fitting if p == f"{folder_of(file)}/{name}".lstrip("/")] or fitting
        for picture in [p for p in fitting if split_of(folder_of(p)) == split_of(file)] or fitting:
            is_as_written = f"/{picture}".endswith(f"/{name}")
            folders.add(picture[: -len(name)] if is_as_written else folder_of(picture))
    if not folders:  # A file in annotations/ may have them beside that.
        return tree.root.parent if tree.root.name.lower() == "annotations" else tree.root
    return Path(os.path.commonpath([tree.root / folder for folder in folders]))
