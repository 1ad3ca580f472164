"""Finds each image's class: from the folder that it lies in, or from a CSV file."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ..console import warn
from ..errors import DataError
from ..text import format_list, normalize_name
from .images import IMAGE_SUFFIXES, find_images
from .layout import Tree, base_of, common_folder, fold_name, folder_of, split_of
from .own_outputs import without_outputs
from .pairing import (
    IMAGE_WORDS,
    MASK_WORDS,
    ImageFinder,
    Splits,
    assign_splits,
    split_lists,
    words_of,
)
from .tables import CLASS_COLUMNS, NO_CLASS_COLUMN, TABLE_SUFFIXES, Table, read_table
from .validation import BadSample, Issue, IssueLog, Severity, raising_data_errors

NO_FOLDER = Issue(Severity.FATAL, "there is no such folder", "Check the path.")
NO_CLASSES = Issue(
    Severity.FATAL,
    "there are no class folders with images",
    "Sort the images into one folder per class, or list their classes in a CSV file.",
)
OUTSIDE_CLASS_FOLDERS = Issue(
    Severity.RECORD, "images outside any class folder", "Move each into its class's folder."
)
UNKNOWN_CLASS = Issue(
    Severity.FATAL,
    "folders or labels that are not among the classes",
    "Name each exactly as its class is named, or remove it.",
)
NOT_ONE_CLASS = Issue(
    Severity.RECORD, "images with no class or with several", "Give each image exactly one."
)
_ROLES = IMAGE_WORDS | MASK_WORDS
_FLAGS = {"0": False, "0.0": False, "1": True, "1.0": True}
_SPLIT_BY_IS_VALID = {"true": "val", "false": "train"}  # fastai's column.


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "__MACOSX"


def folder_names(root: Path) -> list[str]:
    """Return the names of the class folders, sorted as torchvision and mmpretrain sort them."""
    if not root.is_dir():
        return []
    folders = (path.name for path in root.iterdir() if path.is_dir() and _is_visible(path))
    return sorted(without_outputs(root, folders))


def are_classes(folders: Collection[str]) -> bool:
    """Return whether these may be class names, and not words for a dataset's parts.

    One such word may be a class, as a train or a face mask is.
    """
    roles = [name for name in folders if split_of(name) or _ROLES & set(words_of(name))]
    has_images = any(IMAGE_WORDS & set(words_of(name)) for name in roles)
    num_splits = sum(bool(split_of(name)) for name in roles)
    return (
        len(folders) > 1 and num_splits < 2 and not (has_images and len(roles) > len(folders) / 2)
    )


def labelled_images(root: Path, classes: Sequence[str], issues: IssueLog) -> list[tuple[str, int]]:
    """Return (path, label) pairs. Labels follow folder names, since a split may lack a class."""
    if not root.is_dir():
        issues.add(NO_FOLDER)
        return []
    label_of = {normalize_name(name): label for label, name in enumerate(classes)}
    samples = []
    for name in folder_names(root):
        paths = find_images(root / name)
        label = label_of.get(normalize_name(name))
        if label is not None:
            samples += [(str(path), label) for path in paths]
        elif paths:
            issues.add(UNKNOWN_CLASS, repr(name))
    if not samples and not issues.count(UNKNOWN_CLASS):
        issues.add(NO_CLASSES)
        return []
    for path in sorted(root.iterdir()):
        if path.suffix.lower() in IMAGE_SUFFIXES and _is_visible(path) and path.is_file():
            issues.add(OUTSIDE_CLASS_FOLDERS, path.name)
    return samples


class ListedClasses:
    """A folder whose CSV files give the images' classes, or whose lists split its class folders."""

    def __init__(self, root: Path) -> None:
        self.root, self.tree = root, Tree(root)
        self.finder = ImageFinder(self.tree.images)
        self.class_of: dict[str, str] = {}
        self.errors: list[tuple[str, str | None, BadSample]] = []  # Location, split and error.
        self._split_of: dict[str, str | None] = {}
        self._stated_splits: dict[str, str | None] = {}  # By tables that give no classes.
        self._by_folder = self._folder_classes()
        with raising_data_errors(root):
            for file in self.tree.ending_in(*TABLE_SUFFIXES):
                self._read(read_table(root, file))
            self.has_table = bool(self.class_of or self._stated_splits)
            if not self.class_of:
                self.class_of = self._by_folder
                self._split_of = {image: self._stated_splits.get(image) for image in self.class_of}
            self.splits: Splits = assign_splits(
                self.tree, self._split_of, self.finder, split_lists(self.tree)
            )

    def _folder_classes(self) -> dict[str, str]:
        """Return each image's folder at the first level at which the images' paths differ."""
        depth = len(common_folder(self.tree.images).parts)
        parts = {image: folder_of(image).split("/") for image in self.tree.images}
        return {image: p[depth] for image, p in parts.items() if len(p) > depth and p[depth]}

    def _is_image(self, name: str) -> bool:
        name = base_of(name.replace("\\", "/"))
        return fold_name(name) in self.tree.images_by_name

    def _read(self, table: Table) -> None:
        name_column = table.image_column(self._is_image)
        has_boxes = table.column("xmin", "x1", "bbox", "xcenter") is not None
        if name_column is None or has_boxes or "submission" in table.file.lower():
            return
        split_column = table.column("split", "subset", "set", "dataset", "isvalid")
        records = list(table.records())
        others = [i for i in range(len(table.rows[0])) if i not in (name_column, split_column)]
        is_one_hot = len(others) > 1 and all(row[i] in _FLAGS for _, row in records for i in others)
        class_column = table.column(*CLASS_COLUMNS)
        class_column = class_column if class_column in others else None
        if class_column is None and not is_one_hot:
            if are_classes(set(self._by_folder.values())):  # The table only adds to the folders.
                others = []
            elif len(others) > 1 and any(self._is_image(row[name_column]) for _, row in records):
                titles = format_list((table.rows[0][i] for i in others), 8)
                raise BadSample(NO_CLASS_COLUMN, f"{table.file} has {titles}")
            class_column = others[0] if len(others) == 1 else None
            if class_column is None and split_column is None:
                return
        errors = []
        count = len(self.class_of)
        for location, row in records:
            stated = table.file if split_column is None else row[split_column]
            split = _SPLIT_BY_IS_VALID.get(stated.lower()) or split_of(stated)
            if is_one_hot:
                names = {table.rows[0][i] for i in others if _FLAGS[row[i]]}
            else:
                names = set() if class_column is None else {row[class_column]} - {""}
            try:
                image = self.finder.find(row[name_column], folder_of(table.file), split)
                if class_column is None and not is_one_hot:
                    self._stated_splits[image] = split
                else:
                    self._add(image, set(map(normalize_name, names)), split)
            except BadSample as error:
                errors.append((location, split, error))
        # A table that names none of the images is about something else.
        if len(self.class_of) > count or any(error.issue is NOT_ONE_CLASS for *_, error in errors):
            self.errors += errors

    def _add(self, image: str, names: set[str], split: str | None) -> None:
        if image in self.class_of:
            names.add(self.class_of[image])
        if len(names) != 1:
            self.class_of.pop(image, None)
            self._split_of.pop(image, None)
            raise BadSample(NOT_ONE_CLASS, format_list(sorted(names)))
        self.class_of[image] = names.pop()
        if self._split_of.get(image) != "train":
            self._split_of[image] = split or split_of(folder_of(image))

    def names(self) -> list[str]:
        return sorted({self.class_of[image] for image in self.splits.images.get("train", ())})

    def read(self, split: str, classes: Sequence[str], issues: IssueLog) -> list[tuple[str, int]]:
        """Return a split's (path, label) pairs."""
        self.splits.log(split, issues)
        for location, stated_split, error in self.errors:
            if (stated_split or "train") == split:
                issues.add_error(error, location)
        label_of = {normalize_name(name): label for label, name in enumerate(classes)}
        names = {i: normalize_name(self.class_of[i]) for i in self.splits.images.get(split, ())}
        for name in sorted(set(names.values()) - set(label_of)):
            issues.add(UNKNOWN_CLASS, repr(name))
        return [
            (str(self.root / i), label_of[name]) for i, name in names.items() if name in label_of
        ]


def class_names_in(root: Path, split: str | None) -> list[str]:
    """Return the classes of ``read_classes``, sorted."""
    return ListedClasses(root).names() if split else folder_names(root)


def read_classes(
    root: Path, split: str | None, classes: Sequence[str], issues: IssueLog
) -> list[tuple[str, int]]:
    """Return (path, label) pairs: of a listed ``split``, or else of all the class folders."""
    if split:
        return ListedClasses(root).read(split, classes, issues)
    return labelled_images(root, classes, issues)


def find_class_splits(root: Path) -> dict[str, dict[str, Any]]:
    """Return, for each split of a classification dataset, the arguments that locate it."""
    listed = ListedClasses(root)
    names = folder_names(root)
    splits: dict[str | None, list[str]] = {}
    for name in filter(lambda name: folder_names(root / name), names):
        splits.setdefault(split_of(name), []).append(name)
    if listed.has_table or (listed.splits.from_lists and "train" not in splits):
        return {split: dict(data_prefix=str(root), split=split) for split in listed.splits.images}
    if "train" not in splits:
        if len(names) == 1 and splits and not split_of(names[0]):
            return find_class_splits(root / names[0])  # Archives often unpack into an extra folder.
        return {"train": dict(data_prefix=str(_class_folders(root)))}
    for name in splits.pop(None, ()):
        warn(f"{root / name} is not used, as its name is not train, val or test.")
    for folders in splits.values():
        if len(folders) > 1:
            raise DataError(
                f"{root} has {' and '.join(folders)} for one split. Merge or rename them."
            )
    return {
        str(split): dict(data_prefix=str(_class_folders(root / name)))
        for split, (name,) in splits.items()
    }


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
