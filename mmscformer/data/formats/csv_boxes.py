"""Boxes in a CSV file: one row per object, in pixels."""

import re
from functools import partial
from pathlib import Path

from ..images import IMAGE_SUFFIXES
from ..layout import split_of, stem_and_suffix
from ..tables import CLASS_COLUMNS, NO_CLASS_COLUMN, TABLE_SUFFIXES, Table, read_table
from ..validation import BadSample
from .export import Entry, FilePerSplit
from .records import Records

_WIDTH, _HEIGHT = (
    ("bboxwidth", "bboxw", "boxwidth", "boxw", "w", "width"),
    ("bboxheight", "bboxh", "boxheight", "boxh", "h", "height"),
)
_LEFT, _TOP = ("xmin", "x1", "left", "bboxx", "x"), ("ymin", "y1", "top", "bboxy", "y")
# The names that each kind of box may give its four columns. The first kind that fits is taken.
_BOX_COLUMNS = {
    "corners": (_LEFT, _TOP, ("xmax", "x2", "right"), ("ymax", "y2", "bottom")),
    "centre": (("xcenter", "centerx", "cx"), ("ycenter", "centery", "cy"), _WIDTH, _HEIGHT),
    "corner": (_LEFT, _TOP, _WIDTH, _HEIGHT),
    "list": (("bbox",),),  # COCO's [x, y, width, height] in one cell.
}
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")


class CsvBoxes(FilePerSplit):
    title = "CSV"
    suffixes = TABLE_SUFFIXES

    @classmethod
    def parse(cls, root: Path, file: str) -> list[Entry] | None:
        table = read_table(root, file)
        if _is_retinanet_row(table.rows[0]):
            table = Table(file, [["path", "x1", "y1", "x2", "y2", "class"], *table.rows], 0)
        image, label = table.image_column(), table.column(*CLASS_COLUMNS)
        boxes = {kind: [table.column(*names) for names in c] for kind, c in _BOX_COLUMNS.items()}
        kind = next((kind for kind, columns in boxes.items() if None not in columns), None)
        if image is None or kind is None:
            return None
        sizes = [table.column(f"image{side}", f"img{side}", side) for side in ("width", "height")]
        sizes = [None if column in boxes[kind] else column for column in sizes]
        split = table.column("split", "subset", "set")
        if label in (None, image):
            label = _class_column(table, {image, split, *boxes[kind]})
        entries = []
        for location, row in table.records():
            cells: dict[int | None, str] = {None: ""}
            cells.update(enumerate(row))
            name = "object" if label is None else row[label]
            add_box = partial(_add_box, location, name, kind, [cells[i] for i in boxes[kind]])
            size = cells[sizes[0]] or None, cells[sizes[1]] or None
            entries.append(Entry(location, row[image], add_box, size, split_of(cells[split])))
        return entries


def _class_column(table: Table, taken: set[int | None]) -> int | None:
    """Return the only other column of text, or None if there is none, and so one class."""
    rows = [row for _, row in table.records()]
    columns = [
        i
        for i in range(len(table.rows[0]))
        if i not in taken and any(row[i] and not _NUMBER.fullmatch(row[i]) for row in rows)
    ]
    if len(columns) > 1:
        titles = " or ".join(table.rows[0][i] for i in columns)
        raise BadSample(NO_CLASS_COLUMN, f"{table.file} may have the classes in {titles}")
    return columns[0] if columns else None


def _is_retinanet_row(row: list[str]) -> bool:
    """keras-retinanet's files have no header: path, x1, y1, x2, y2, class."""
    return (
        len(row) == 6
        and stem_and_suffix(row[0])[1] in IMAGE_SUFFIXES
        and all(_NUMBER.fullmatch(cell) or not cell for cell in row[1:5])
    )


def _add_box(
    location: str, name: str, kind: str, cells: list[str], records: Records, size: tuple[int, int]
) -> None:
    if kind == "list":
        cells = cells[0].strip("[]() ").replace(",", " ").split()
    if not any(cells):  # The image has no objects.
        return
    if not name:
        raise ValueError("no class")
    x, y, width, height = (float(cell.replace(",", ".")) for cell in cells)
    if kind == "corners":
        width, height = width - x, height - y
    elif kind == "centre":
        x, y = x - width / 2, y - height / 2
    records.add_box(location, name, [x, y, width, height])
