"""Finds each image's class: from the folder that it lies in, or from a CSV file."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from ..console import warn, with_progress
from ..errors import DataError
from ..text import format_list, normalize_name
from .columns import check_roles
from .images import Header, checked_header
from .layout import fold_name, split_of
from .listed_classes import UNKNOWN_CLASS, ListedClasses, are_classes
from .source import CLASSES, DatasetSource
from .splits import in_split
from .tree import data_folders, list_folder
from .validation import BadSample, Issue, IssueLog, Severity

NO_FOLDER = Issue(Severity.FATAL, "there is no such folder", "Check the path.")
NO_CLASSES = Issue(
    Severity.FATAL,
    "there are no class folders with images",
    "Sort the images into one folder per class, or list their classes in a CSV file.",
)
OUTSIDE_CLASS_FOLDERS = Issue(
    Severity.RECORD, "images outside any class folder", "Move each into its class's folder."
)


class ClassImage(NamedTuple):
    name: str  # The path below the dataset's folder.
    path: str
    label: int
    header: Header | None = None  # Only of an image that was decoded.


class ClassSet(NamedTuple):
    """One split's images. Use them only if ``issues`` has no errors."""

    images: list[ClassImage]
    issues: IssueLog


def folder_names(root: Path) -> list[str]:
    """Return the names of the class folders, sorted as torchvision and mmpretrain sort them."""
    if not root.is_dir():
        return []
    return sorted(data_folders(root, (path.name for path in root.iterdir() if path.is_dir())))


def labelled_images(root: Path, classes: Sequence[str], issues: IssueLog) -> list[tuple[str, int]]:
    """Return each image's path below ``root``, and the label of its folder's name."""
    if not root.is_dir():
        issues.add(NO_FOLDER)
        return []
    label_of = {normalize_name(name): label for label, name in enumerate(classes)}
    images_by_folder = defaultdict(list)
    for image in list_folder(root).images:
        folder, slash, _ = image.partition("/")
        images_by_folder[folder if slash else ""].append(image)
    outside = images_by_folder.pop("", [])
    if not images_by_folder:
        issues.add(NO_CLASSES)
        return []
    for image in outside:
        issues.add(OUTSIDE_CLASS_FOLDERS, image)
    samples = []
    for folder, images in sorted(images_by_folder.items()):
        label = label_of.get(normalize_name(folder))
        if label is None:
            issues.add(UNKNOWN_CLASS, repr(folder))
        else:
            samples += [(image, label) for image in images]
    return samples


def class_names_in(source: DatasetSource) -> list[str]:
    """Return the names of a source's classes, sorted."""
    if source.split:
        return ListedClasses(source).names()
    return folder_names(Path(source.labels))


def read_classes(source: DatasetSource, decode: bool = False) -> ClassSet:
    """Return a source's images with their labels. With ``decode``, every image is checked too."""
    root = Path(source.labels)
    issues = IssueLog(root, source.skip_bad)
    if source.split:
        samples = ListedClasses(source).read(issues)
    else:
        samples = labelled_images(root, source.classes or (), issues)
    prefix = os.path.join(root, "")  # noqa: PTH118  # Path is slow for a million names.
    images = [ClassImage(name, prefix + name, label) for name, label in samples]
    if decode or source.skip_bad:  # Only decoding finds the corrupt images to skip.
        images = _checked(images, source.white, issues)
    if source.holdout:
        names = [image.name for image in images]
        paths = [image.path for image in images]
        labels = [image.label for image in images]
        images = list(compress(images, in_split(names, source.holdout, paths, labels)))
    excluded = set(source.exclude)
    return ClassSet([image for image in images if image.name not in excluded], issues)


def _checked(images: list[ClassImage], white: int | None, issues: IssueLog) -> list[ClassImage]:
    """Decode the images, and return the usable ones with their headers."""
    usable = []
    for image in with_progress(images, f"Checking {issues.source}"):
        try:
            header = checked_header(image.path, image.name, True, white, issues)
        except BadSample as error:
            issues.add_error(error, image.name)
        else:
            usable.append(image._replace(header=header))
    return usable


def find_class_splits(root: Path, **options: Any) -> dict[str, DatasetSource]:
    """Return each split of a classification dataset, as a source with these reading ``options``."""
    whole = DatasetSource(str(root), label_format=CLASSES, **options)
    check_roles(whole.columns)
    listed = ListedClasses(whole, is_new=True)
    names = folder_names(root)
    splits: dict[str | None, list[str]] = {}
    for name in filter(lambda name: folder_names(root / name), names):
        splits.setdefault(split_of(name), []).append(name)
    if listed.has_table or (listed.splits.from_lists and "train" not in splits):
        return {split: replace(whole, split=split) for split in listed.splits.images}
    if "train" not in splits:
        if len(names) == 1 and splits and not split_of(names[0]):
            # Archives often unpack into an extra folder.
            return find_class_splits(root / names[0], **{**options, "columns": {}})
        return {"train": replace(whole, labels=str(_class_folders(root)), columns={})}
    for name in splits.pop(None, ()):
        warn(f"{root / name} is not used, as its name is not train, val or test.")
    sources = {}
    for split, folders in splits.items():
        if len(folders) > 1:
            raise DataError(
                f"{root} has {' and '.join(folders)} for one split. Merge or rename them."
            )
        folder = _class_folders(root / folders[0])
        sources[str(split)] = replace(whole, labels=str(folder), columns={})
    return sources


def _class_folders(folder: Path) -> Path:
    """Return the folder, or its copy within itself. Refuse subfolders that are no classes."""
    names = folder_names(folder)
    inner = [set(folder_names(folder / name)) for name in names[:3]]
    if len(names) == 1 and fold_name(names[0]) == fold_name(folder.name) and inner[0]:
        return _class_folders(folder / names[0])
    if {"images", "labels"} <= set(names) or "JPEGImages" in names:
        raise DataError(f"{folder} holds detection labels. Use `init boxes --data`.")
    if len(names) > 1 and not are_classes(names):
        kind = "splits" if sum(map(bool, map(split_of, names))) > 1 else "folders"
        raise DataError(
            f"{folder} holds the {kind} {format_list(names)}, and no classes. Sort the images "
            "into one folder per class, or list their classes in a CSV file."
        )
    if len(inner) > 1 and are_classes(inner[0]) and all(other == inner[0] for other in inner):
        raise DataError(
            f"The classes could be {format_list(names)}, or the folders in each of those, "
            f"{format_list(sorted(inner[0]))}. Give one of the first as --data, or flatten them."
        )
    return folder
