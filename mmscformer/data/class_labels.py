"""Finds each image's class: from the folder that it lies in, or from a CSV file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..text import format_list, normalize_name
from .images import IMAGE_SUFFIXES, find_images
from .layout import Tree, common_folder, folder_of, split_of
from .own_outputs import without_outputs
from .pairing import ImageFinder, Splits, assign_splits, split_lists
from .tables import CLASS_COLUMNS, IMAGE_COLUMNS, TABLE_SUFFIXES, Table, read_table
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
_SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "test", "testing")


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "__MACOSX"


def folder_names(root: Path) -> list[str]:
    """Return the names of the class folders, sorted as torchvision and mmpretrain sort them."""
    if not root.is_dir():
        return []
    folders = (path.name for path in root.iterdir() if path.is_dir() and _is_visible(path))
    return sorted(without_outputs(root, folders))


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
        with raising_data_errors(root):
            for file in self.tree.ending_in(*TABLE_SUFFIXES):
                self._read(read_table(root, file))
            self.has_table = bool(self.class_of)
            if not self.has_table:
                self._take_folders()
            self.splits: Splits = assign_splits(
                self.tree, self._split_of, self.finder, split_lists(self.tree)
            )

    def _take_folders(self) -> None:
        """The classes are the first level of folders at which the images' paths differ."""
        parts = {image: folder_of(image).split("/") for image in self.tree.images}
        depth = len(common_folder(self.tree.images).parts)
        self.class_of = {
            image: p[depth] for image, p in parts.items() if len(p) > depth and p[depth]
        }
        self._split_of = dict.fromkeys(self.class_of)

    def _read(self, table: Table) -> None:
        name_column, class_column = table.column(*IMAGE_COLUMNS), table.column(*CLASS_COLUMNS)
        split_column = table.column("split", "subset", "set", "dataset")
        records = list(table.records())
        others = [i for i in range(len(table.rows[0])) if i not in (name_column, split_column)]
        is_one_hot = len(others) > 1 and all(
            row[i] in ("0", "1") for _, row in records for i in others
        )
        if class_column is None and len(others) == 1:
            class_column = others[0]
        is_labelled = is_one_hot or class_column is not None
        has_boxes = table.column("xmin", "x1", "bbox", "xcenter") is not None
        if (
            name_column is None
            or not is_labelled
            or has_boxes
            or "submission" in table.file.lower()
        ):
            return
        errors = []
        count = len(self.class_of)
        for location, row in records:
            split = split_of(table.file if split_column is None else row[split_column])
            if is_one_hot or class_column is None:
                names = {table.rows[0][i] for i in others if row[i] == "1"}
            else:
                names = {row[class_column]} - {""}
            try:
                image = self.finder.find(row[name_column], folder_of(table.file), split)
                names = set(map(normalize_name, names))
                if image in self.class_of:
                    names.add(self.class_of[image])
                if len(names) != 1:
                    self.class_of.pop(image, None)
                    self._split_of.pop(image, None)
                    raise BadSample(NOT_ONE_CLASS, format_list(sorted(names)))
            except BadSample as error:
                errors.append((location, split, error))
                continue
            self.class_of[image] = names.pop()
            if self._split_of.get(image) != "train":
                self._split_of[image] = split or split_of(folder_of(image))
        # A table that names none of the images is about something else.
        if len(self.class_of) > count or any(error.issue is NOT_ONE_CLASS for *_, error in errors):
            self.errors += errors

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
    names = folder_names(root)
    splits = {split_of(name): root / name for name in names if folder_names(root / name)}
    has_split_folders = "train" in splits
    listed = ListedClasses(root)
    if listed.has_table or (listed.splits.from_lists and not has_split_folders):
        return {split: dict(data_prefix=str(root), split=split) for split in listed.splits.images}
    if has_split_folders:
        return {split: dict(data_prefix=str(folder)) for split, folder in splits.items() if split}
    # Archives often unpack into an extra folder.
    if len(names) == 1 and splits and not split_of(names[0]):
        return find_class_splits(root / names[0])
    # A lone train/ may be a class of vehicles, but not beside val/ or test/.
    split_names = [name for name in names if name.lower() in _SPLIT_NAMES]
    if len(split_names) > 1 or (split_names and split_names == names):
        raise DataError(
            f"{root} holds the splits {format_list(split_names)}, and no classes. Sort each "
            "split's images into one folder per class, or list their classes in a CSV file."
        )
    return {"train": dict(data_prefix=str(root))}
