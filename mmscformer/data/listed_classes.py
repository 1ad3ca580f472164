"""Reads a classification dataset whose CSV files or lists give its images' classes or splits."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ..text import format_list, normalize_name
from .columns import (
    CLASS_TITLES,
    NO_COLUMN,
    SplitColumns,
    as_boolean,
    check_titles_exist,
    column_of_classes,
    group_alike,
    has_other_meaning,
    is_about_credits,
    is_boolean,
    possible_class_columns,
    titled_class_columns,
    unclear,
)
from .layout import base_of, common_folder, fold_name, folder_of, split_of
from .pairing import IMAGE_WORDS, MASK_WORDS, ImageFinder, assign_splits, split_lists, words_of
from .source import DatasetSource
from .tables import TABLE_SUFFIXES, Table, plain_title, read_table
from .tree import list_folder
from .validation import BadSample, Issue, IssueLog, Severity, raising_data_errors

UNKNOWN_CLASS = Issue(
    Severity.FATAL,
    "folders or labels that are not among the classes",
    "Name each exactly as its class is named, or remove it.",
)
NOT_ONE_CLASS = Issue(
    Severity.RECORD, "images with no class or with several", "Give each image exactly one."
)
NOT_LISTED = Issue(Severity.NOTE, "images that no table gives a class", "They are not used.")
TABLE_OVER_FOLDERS = Issue(
    Severity.NOTE,
    "a table gives other classes than the images' folders",
    "Its classes are used. For the folders', give --columns class=none.",
)
_ROLES = IMAGE_WORDS | MASK_WORDS
_BOX_TITLES = ("xmin", "x0", "x1", "bbox", "xcenter")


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


class ListedClasses:
    """A folder whose CSV files give the images' classes, or whose lists split its class folders.

    Args:
        source: The folder, and what is known of its classes and its tables' columns.
        is_new: No config has settled how it is read, so splits that are in doubt are refused.

    Attributes:
        class_of: Each labelled image's class.
        has_table: Whether any table gives classes or splits.
        splits: The labelled images of each split.
    """

    def __init__(self, source: DatasetSource, is_new: bool = False) -> None:
        self.source = source
        self.class_of: dict[str, str] = {}
        self._is_new = is_new
        self._tree = list_folder(Path(source.labels))
        self._errors: list[tuple[str, str | None, BadSample]] = []  # Location, split and error.
        self._rejected: set[str] = set()  # The images that have no class, or several.
        self._split_of: dict[str, str | None] = {}
        self._overruling: list[str] = []  # The tables whose classes are not the folders'.
        self._has_own_classes = False  # Whether any table names or groups the images differently.
        self._folder_of: dict[str, str] = {}
        self._split_by_folder: dict[str, str | None] = {}
        self._read_folders()
        self._has_class_folders = are_classes(set(self._folder_of.values()))
        root = self._tree.root
        lists = split_lists(self._tree)
        with raising_data_errors(root):
            self._files = self._tree.ending_in(*TABLE_SUFFIXES)
            tables = [read_table(root, file, source.columns) for file in self._files]
            check_titles_exist(tables, source.columns)
            self._finder = ImageFinder(self._tree.images if tables or lists else ())
            for table in tables:
                self._read(table)
            has_classes = bool(self.class_of or self._rejected)
            self.has_table = has_classes or bool(self._split_of)
            if not has_classes or (self._has_class_folders and not self._has_own_classes):
                for image, folder in self._folder_of.items():
                    if image not in self._rejected:
                        self.class_of.setdefault(image, folder)
            split_by_image = {
                image: self._split_of.get(image) or self._split_by_folder.get(image)
                for image in self.class_of
            }
            self.splits = assign_splits(self._tree, split_by_image, self._finder, lists)

    def _read_folders(self) -> None:
        """Find each image's folder at the first level that differs and is not the splits'."""
        depth = len(common_folder(self._tree.images).parts)
        parts = {image: folder_of(image).split("/") for image in self._tree.images}

        def folders_at(level: int) -> dict[str, str]:
            return {image: p[level] for image, p in parts.items() if len(p) > level and p[level]}

        self._folder_of = folders_at(depth)
        if len(set(map(split_of, self._folder_of.values())) - {None}) > 1:
            self._split_by_folder = {i: split_of(name) for i, name in self._folder_of.items()}
            self._folder_of = folders_at(depth + 1)

    def _is_image(self, name: str) -> bool:
        name = base_of(name.replace("\\", "/"))
        return fold_name(name) in self._tree.images_by_name

    def _read(self, table: Table) -> None:
        """Take a table's classes and splits. One that names no image is about something else."""
        image_column = table.image_column(self._is_image)
        has_boxes = table.column(*_BOX_TITLES) is not None and "class" not in table.chosen
        if image_column is None or has_boxes or "submission" in table.file.lower():
            return
        one_hot = _one_hot_columns(table, image_column)
        taken = {image_column, *one_hot}
        split_columns = SplitColumns(
            table, {*taken, *titled_class_columns(table, taken)}, self._files
        )
        splits = [split or split_of(table.file) for split in split_columns.splits]
        images: list[str | BadSample] = []
        for name, split in zip(table.cells[image_column], splits, strict=True):
            try:
                images.append(self._finder.find(name, folder_of(table.file), split))
            except BadSample as error:
                images.append(error)
        if not any(isinstance(image, str) for image in images):
            return
        if split_columns.doubt and self._is_new:
            raise split_columns.doubt
        taken = {image_column, *split_columns.columns}
        classes = self._classes_in(table, taken, one_hot, images)
        if classes is None and not any(splits):
            return
        for row, (location, _) in enumerate(table.records()):
            image, split = images[row], splits[row]
            try:
                if isinstance(image, BadSample):
                    raise image
                if classes is not None:
                    self._add_class(image, classes[row])
                    folder = self._folder_of.get(image)
                    if folder and normalize_name(folder) != self.class_of[image]:
                        self._has_own_classes = True
                    if not (split or (folder and self._has_class_folders)):
                        split = split_of(folder_of(image))
                if split and self._split_of.get(image) != "train":
                    self._split_of[image] = split
            except BadSample as error:
                self._errors.append((location, split, error))

    def _classes_in(
        self, table: Table, taken: set[int], one_hot: list[int], images: list[str | BadSample]
    ) -> list[set[str]] | None:
        """Return the classes in each row, or None if the table adds nothing to the folders."""
        if one_hot:
            return [
                {table.titles[column] for column in one_hot if as_boolean(row[column])}
                for _, row in table.records()
            ]
        column = self._class_column(table, taken, images)
        if column is None:
            return None
        return [{cell} - {""} for cell in table.cells[column]]

    def _class_column(
        self, table: Table, taken: set[int], images: list[str | BadSample]
    ) -> int | None:
        if "class" in table.chosen:
            return table.chosen_column("class")
        # The folder of each row's image, where it has one.
        folders = {}
        for row, image in enumerate(images):
            if isinstance(image, str) and image in self._folder_of:
                folders[row] = self._folder_of[image]
        known = set(map(normalize_name, self.source.classes or ()))
        folders_are_known = bool(known) and set(map(normalize_name, folders.values())) <= known
        titled = titled_class_columns(table, taken)
        column = self._guess_class_column(table, taken, titled)
        if column is None and known and not folders_are_known:
            others = [index for index in range(len(table.titles)) if index not in taken]
            column = column_of_classes(table, others, self.source.classes)
        is_settled = (
            column is not None
            and column_of_classes(table, [column], self.source.classes) is not None
        )
        if column is None or not (self._has_class_folders and folders):
            return column
        names = [normalize_name(table.cells[column][row]) for row in folders]
        if names == list(map(normalize_name, folders.values())):
            return column
        if group_alike(names, list(folders.values())):
            return column if is_settled or not folders_are_known else None
        title = table.titles[column]
        if is_settled or plain_title(title) in CLASS_TITLES:
            self._overruling.append(f"`{title}` in {table.file}")
            return column
        if folders_are_known:
            return None
        problem = f"the classes may be in `{title}`, or be the images' folders"
        raise unclear(table, problem, "class", {title: "", NO_COLUMN: "for the folders"})

    def _guess_class_column(self, table: Table, taken: set[int], titled: list[int]) -> int | None:
        """Return the class column by its title, or as the only one left. Raise if several fit."""
        if is_about_credits(base_of(table.file)):
            titled = [c for c in titled if plain_title(table.titles[c]) in CLASS_TITLES]
        possible = titled
        if not (titled or self._has_class_folders or is_about_credits(base_of(table.file))):
            possible = possible_class_columns(table, taken)
        if len(possible) > 1:
            known = column_of_classes(table, possible, self.source.classes)
            if known is not None:
                return known
            readings = {table.titles[column]: "" for column in possible[:8]}
            problem = f"the classes may be in any of {', '.join(readings)}"
            raise unclear(table, problem, "class", readings)
        return possible[0] if possible else None

    def _add_class(self, image: str, listed: set[str]) -> None:
        names = set(map(normalize_name, listed))
        if image in self.class_of:
            names.add(self.class_of.pop(image))
        if len(names) != 1 or image in self._rejected:
            self._rejected.add(image)
            raise BadSample(NOT_ONE_CLASS, format_list(sorted(names)))
        self.class_of[image] = names.pop()

    def names(self) -> list[str]:
        """Return the classes of the training split, sorted."""
        return sorted({self.class_of[image] for image in self.splits.images.get("train", ())})

    def read(self, issues: IssueLog) -> list[tuple[str, int]]:
        """Return each image of the source's split, by its path below the folder, with its label."""
        split = self.source.split or "train"
        self._log(split, issues)
        classes: Sequence[str] = self.source.classes or ()
        label_of = {normalize_name(name): label for label, name in enumerate(classes)}
        samples = []
        unknown = set()
        for image in self.splits.images.get(split, ()):
            name = normalize_name(self.class_of[image])
            if name in label_of:
                samples.append((image, label_of[name]))
            else:
                unknown.add(name)
        for name in sorted(unknown):
            issues.add(UNKNOWN_CLASS, repr(name))
        return samples

    def _log(self, split: str, issues: IssueLog) -> None:
        self.splits.log(split, issues)
        for location, stated_split, error in self._errors:
            if (stated_split or "train") == split:
                issues.add_error(error, location)
        if split == "train":
            for column in self._overruling:
                issues.add(TABLE_OVER_FOLDERS, column)
            for image in self._tree.images:
                if image not in self.class_of and image not in self._rejected:
                    issues.add(NOT_LISTED, image)


def _one_hot_columns(table: Table, image_column: int) -> list[int]:
    """Return the columns of 0 and 1 that each stand for a class, if the table is of that kind."""
    if "class" in table.chosen or is_about_credits(base_of(table.file)):
        return []
    others = [c for c in range(len(table.titles)) if c != image_column and table.values(c)]
    split_columns = SplitColumns(table, {image_column}).columns
    # A class may be called train or valid. It is one if each row has a single 1 only with it.
    ones = [sum(as_boolean(row[column]) is True for column in others) for _, row in table.records()]
    has_single_ones = ones.count(1) > 0.9 * len(ones) and len(split_columns) < len(others)
    classes = others
    if not (has_single_ones and all(is_boolean(table, column) for column in others)):
        classes = [
            column
            for column in others
            if column not in split_columns and not has_other_meaning(table.titles[column])
        ]
    has_label_column = any(plain_title(table.titles[c]) in CLASS_TITLES for c in classes)
    is_one_hot = len(classes) > 1 and all(is_boolean(table, column) for column in classes)
    return classes if is_one_hot and not has_label_column else []
