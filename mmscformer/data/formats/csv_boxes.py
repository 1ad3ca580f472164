"""Boxes in a CSV file: one row per object, in pixels."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ...text import format_list
from ..columns import (
    BOX_ROLES,
    NO_COLUMN,
    UNCLEAR_COLUMN,
    SplitColumns,
    check_titles_exist,
    column_of_classes,
    possible_class_columns,
    title_words,
    titled_class_columns,
    unclear,
)
from ..images import IMAGE_SUFFIXES
from ..layout import stem_and_suffix
from ..tables import TABLE_SUFFIXES, Table, plain_title, read_table
from ..validation import BadSample
from . import export_issues
from .export import Entry, FilePerSplit
from .records import Records

# The titles of each role's column, after any prefix such as bbox_.
_TITLES = {
    "xmin": ("xmin", "minx", "x0", "x1", "xtl", "left", "x"),
    "ymin": ("ymin", "miny", "y0", "y1", "ytl", "top", "y"),
    "xmax": ("xmax", "maxx", "x2", "xbr", "right"),
    "ymax": ("ymax", "maxy", "y2", "ybr", "bottom"),
    "xcenter": ("xcenter", "centerx", "xcentre", "centrex", "cx", "xc"),
    "ycenter": ("ycenter", "centery", "ycentre", "centrey", "cy", "yc"),
    "width": ("w", "width"),
    "height": ("h", "height"),
}
# The first kind of box whose columns all exist is taken.
_ROLES_BY_KIND = {
    "corners": ("xmin", "ymin", "xmax", "ymax"),
    "centre": ("xcenter", "ycenter", "width", "height"),
    "corner": ("xmin", "ymin", "width", "height"),
}
_ANNOTATOR_WORDS = {"annotator", "labeler", "labeller", "rater", "rad", "radiologist", "worker"}
_ONLY_CLASS = "object"
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_CORNER_FLAG = "--columns xmin=TITLE ymin=TITLE xmax=TITLE ymax=TITLE"


class _BoxColumns(NamedTuple):
    kind: str  # A key of _ROLES_BY_KIND, or 'list' for COCO's [x, y, width, height] in one cell.
    columns: list[int]
    unused: list[int]  # Others that describe the box.


class CsvBoxes(FilePerSplit):
    title = "CSV"
    suffixes = TABLE_SUFFIXES
    has_entry_per_object = True

    @classmethod
    def is_format_of(cls, root: Path, file: str) -> bool:
        return _BoxTable.read(root, file, {}) is not None

    @cached_property
    def _tables(self) -> dict[str, "_BoxTable"]:
        root, chosen = self.tree.root, self.source.columns
        if chosen:
            check_titles_exist([_read_with_header(root, f, chosen) for f in self.files], chosen)
        tables = {file: _BoxTable.read(root, file, chosen, self.files) for file in self.files}
        if not any(tables.values()):
            problem = f"no columns of {format_list(self.files)} name an image and its box"
            raise BadSample(UNCLEAR_COLUMN, f"{problem}. Name them with {_CORNER_FLAG}")
        return {file: table for file, table in tables.items() if table}

    def split_names(self) -> list[str]:
        """Refuse unclear tables here, and not in ``read``, where a config has settled them."""
        for table in self._tables.values():
            table.refuse_doubts()
        return super().split_names()

    def parse(self, file: str) -> list[Entry]:
        if file not in self._tables:
            return []
        table = self._tables[file]
        class_column = table.class_column(self.source.classes)
        classes = self.source.classes or ()
        only_class = classes[0] if len(classes) == 1 else _ONLY_CLASS
        last_annotators = table.last_annotators()
        entries = []
        for (location, row), split in zip(table.table.records(), table.split.splits, strict=True):
            image = row[table.image]
            if table.annotator is not None and row[table.annotator] != last_annotators[image]:
                self.issues.add(export_issues.SEVERAL_ANNOTATIONS, location)
                continue
            name = only_class if class_column is None else row[class_column]
            cells = [row[column] for column in table.box.columns]
            add_box = partial(_add_box, location, name, table.box.kind, cells)
            width, height = (None if i is None else row[i] or None for i in table.image_size)
            entries.append(Entry(location, image, add_box, (width, height), split))
        return entries


class _BoxTable:
    """A table of boxes, and which of its columns hold what."""

    def __init__(self, table: Table, image: int, box: _BoxColumns, files: Sequence[str]) -> None:
        self.table = table
        self.image = image
        self.box = box
        self.image_size = []
        for side in ("width", "height"):
            column = table.column(f"image{side}", f"img{side}", side)
            if column is not None and (column in box.columns or self._is_box_side(column)):
                column = None
            self.image_size.append(column)
        self.annotator = table.chosen_column("annotator") if "annotator" in table.chosen else None
        self._taken = {image, self.annotator, *box.columns, *box.unused, *self.image_size}
        labels = titled_class_columns(table, self._taken)
        if "class" in table.chosen:
            labels = [column for column in [table.chosen_column("class")] if column is not None]
        self.split = SplitColumns(table, {*self._taken, *labels}, files)
        self._taken.update(self.split.columns)
        if table.chosen.get("split") == NO_COLUMN:  # What looks like a split is no class either.
            self._taken.update(SplitColumns(replace(table, chosen={}), self._taken).columns)

    @classmethod
    def read(
        cls, root: Path, file: str, chosen: Mapping[str, str], files: Sequence[str] = ()
    ) -> "_BoxTable | None":
        """Return a file's table, or None if that has no boxes."""
        table = _read_with_header(root, file, chosen)
        image, box = table.image_column(), _box_columns(table)
        return None if image is None or box is None else cls(table, image, box, files)

    def class_column(self, classes: Sequence[str] | None) -> int | None:
        """Return the column of the classes, or None if all objects are of one class."""
        table = self.table
        if "class" in table.chosen:
            return table.chosen_column("class")
        titled = titled_class_columns(table, self._taken)
        is_named = any(_ONLY_CLASS in table.values(column) for column in titled)
        if list(classes or ()) == [_ONLY_CLASS] and not is_named:
            return None
        if len(titled) == 1:
            return titled[0]
        possible = titled or possible_class_columns(table, self._taken)
        known = column_of_classes(table, possible, classes)
        if known is not None:
            return known
        possible = [column for column in possible if self._groups_the_rows(column)]
        if not possible:
            return None
        if len(possible) == 1 and self._names_single_objects(possible[0]):
            return possible[0]
        readings = {table.titles[column]: "" for column in possible}
        problem = f"the classes may be in {' or '.join(readings)}"
        raise unclear(table, problem, "class", {**readings, NO_COLUMN: "for a single class"})

    def last_annotators(self) -> dict[str, str]:
        """Return who labelled each image last, if a column of annotators was chosen."""
        if self.annotator is None:
            return {}
        cells = self.table.cells
        return dict(zip(cells[self.image], cells[self.annotator], strict=True))

    def refuse_doubts(self) -> None:
        table = self.table
        if self.split.doubt:
            raise self.split.doubt
        has_four_corners = table.column("x3") is not None and table.column("y3") is not None
        if has_four_corners and not table.chosen.keys() & set(BOX_ROLES):
            problem = f"in {table.file}, the shapes have more than two corners"
            raise BadSample(
                UNCLEAR_COLUMN, f"{problem}. Name two opposite ones with {_CORNER_FLAG}"
            )
        for column, title in enumerate(table.titles):
            names_annotators = _ANNOTATOR_WORDS & set(title_words(title))
            is_open = names_annotators and "annotator" not in table.chosen
            if is_open and self._varies_in_an_image(column):
                problem = f"`{title}` has several annotators for one image"
                readings = {title: "to use the last of them", NO_COLUMN: "to use all rows"}
                raise unclear(table, problem, "annotator", readings)

    def _is_box_side(self, column: int) -> bool:
        """Return whether a `width` or `height` beside the corners is the box's, not the image's."""
        if self.box.kind != "corners":
            return False
        axis = int("height" in plain_title(self.table.titles[column]))
        columns = [self.box.columns[axis], self.box.columns[axis + 2], column]
        rows = zip(*(self.table.cells[index] for index in columns), strict=True)
        numbers = [list(map(_to_number, row)) for row in rows if all(map(_NUMBER.fullmatch, row))]
        is_side = all(abs(end - start - side) <= 1 for start, end, side in numbers)
        return is_side and any(start > 1 for start, _, _ in numbers)

    def _groups_the_rows(self, column: int) -> bool:
        """Return whether a column has several values, and is not just a number for each row."""
        values, cells = self.table.values(column), self.table.cells[column]
        is_serial = len(values) == len(cells) > 10 and all(map(str.isdecimal, values))
        is_annotator = _ANNOTATOR_WORDS & set(title_words(self.table.titles[column]))
        return len(values) > 1 and not is_serial and not is_annotator

    def _names_single_objects(self, column: int) -> bool:
        """Return whether a column has words that differ between the objects of an image."""
        has_words = not all(map(_NUMBER.fullmatch, self.table.values(column)))
        return has_words and self._varies_in_an_image(column)

    def _varies_in_an_image(self, column: int) -> bool:
        values_by_image = defaultdict(set)
        cells = self.table.cells
        for image, value in zip(cells[self.image], cells[column], strict=True):
            values_by_image[image].add(value)
        return any(len(values) > 1 for values in values_by_image.values())


def _read_with_header(root: Path, file: str, chosen: Mapping[str, str]) -> Table:
    """keras-retinanet's files have no header: path, x1, y1, x2, y2, class."""
    table = read_table(root, file, chosen)
    first = table.rows[0]
    is_row = len(first) == 6 and stem_and_suffix(first[0])[1] in IMAGE_SUFFIXES
    if is_row and all(_NUMBER.fullmatch(cell) or not cell for cell in first[1:5]):
        return Table(file, [["path", "x1", "y1", "x2", "y2", "class"], *table.rows], 0, chosen)
    return table


def _box_columns(table: Table) -> _BoxColumns | None:
    """Return the columns of the boxes, or None if the table has none."""
    titles = dict(_TITLES)
    if {"x0", "y0"} <= {_without_prefix(title) for title in table.titles}:
        titles.update(xmax=("x1", *titles["xmax"]), ymax=("y1", *titles["ymax"]))
    found = {}
    for role, names in titles.items():
        prefixed = [prefix + name for prefix in ("bbox", "box") for name in names]
        column = (
            table.chosen_column(role) if role in table.chosen else table.column(*prefixed, *names)
        )
        if column is not None:
            found[role] = column
    chosen = table.chosen.keys() & found.keys()
    for kind, roles in _ROLES_BY_KIND.items():
        if chosen <= set(roles) <= found.keys():
            columns = [found[role] for role in roles]
            return _BoxColumns(kind, columns, [c for c in found.values() if c not in columns])
    as_list = table.column("bbox")
    return None if as_list is None else _BoxColumns("list", [as_list], list(found.values()))


def _without_prefix(title: str) -> str:
    return re.sub(r"^b?box", "", plain_title(title))


def _to_number(cell: str) -> float:
    return float(cell.replace(",", "."))


def _add_box(
    location: str, name: str, kind: str, cells: list[str], records: Records, size: tuple[int, int]
) -> None:
    if kind == "list":
        cells = cells[0].strip("[]() ").replace(",", " ").split()
    if not any(cells):  # The image has no objects.
        return
    if not name:
        raise ValueError("no class")
    x, y, width, height = map(_to_number, cells)
    if kind == "corners":
        width, height = width - x, height - y
    elif kind == "centre":
        x, y = x - width / 2, y - height / 2
    records.add_box(location, name, [x, y, width, height])
