"""YOLO: one text file a picture, with a line of fractions for each object."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...data.findings import Faulty, Findings
from ...data.layout import Tree, folded, folder_of, read_text
from ...data.pictures import read_header
from ...data.progress import with_progress
from . import export_faults as faults
from .records import Records
from .yolo_layout import YoloLayout, is_label_file, label_names

_MOST_UNNAMED_CLASSES = 10_000
_SLACK = 0.5  # Objects may reach a little beyond their picture.


class Row(NamedTuple):
    where: str
    label: int
    values: list[float]


class Yolo:
    def __init__(self, tree: Tree, given: Path, findings: Findings) -> None:
        self.tree, self.findings = tree, findings
        self.layout = YoloLayout(tree, given, findings)
        self._files = {folded(name): name for name in filter(is_label_file, tree.ending_in(".txt"))}

    @property
    def splits(self) -> dict[str, list[str]]:
        return self.layout.splits

    def read(self, split: str, classes: Sequence[str] | None, ignore_exif: bool) -> Records:
        pictures = self.splits[split]
        for example in self.layout.missing.get(split, ()):
            self.findings.add(faults.LISTED_BUT_MISSING, example)
        labels = [self._rows_of(each) for each in with_progress(pictures, "Reading labels")]
        rows = [row for each in labels for row in each or ()]
        names = self.layout.names or dict(enumerate(classes or self._numbered(rows)))
        if is_pose := "kpt_shape" in self.layout.settings or _are_poses(rows):
            self.findings.add(faults.POSE)
        records = Records(self.findings, list(names.values()))
        for picture, of_picture in zip(pictures, labels, strict=True):
            try:
                size = read_header(self.tree.root / picture).size(ignore_exif)
            except Faulty:  # The checks will say so.
                records.add_picture(picture)
                continue
            records.add_picture(picture, size)
            if of_picture is None:
                records.faulty.add(len(records.images))
            for row in of_picture or ():
                try:
                    self._add(records, row, names, size, is_pose)
                except Faulty as error:
                    records.spoil_picture(error, row.where)
        self._note_stray_labels(pictures)
        return records

    def _label_file(self, picture: str) -> str | None:
        if not Path(picture).is_absolute():
            return next(filter(None, map(self._files.get, label_names(picture))), None)
        beside = Path(picture).with_suffix(".txt")
        mirrored = Path("/labels/".join(beside.as_posix().rsplit("/images/", 1)))
        return next((path.as_posix() for path in (mirrored, beside) if path.is_file()), None)

    def _rows_of(self, picture: str) -> list[Row] | None:
        """None if its file is faulty."""
        if (file := self._label_file(picture)) is None:
            self.findings.add(faults.NO_LABEL_FILE, picture)
            return []
        try:
            rows = list(self._parse(file))
        except Faulty as error:
            self.findings.file(error, file)
            return None
        if not rows:
            self.findings.add(faults.EMPTY_FILE, picture)
        return rows

    def _parse(self, file: str) -> Iterator[Row]:
        seen = set()
        for number, line in enumerate(read_text(self.tree.root / file).splitlines(), 1):
            if not (words := line.partition("#")[0].split()):
                continue
            try:
                label, *values = numbers = tuple(map(float, words))
                if not (label.is_integer() and len(values) >= 4 and math.isfinite(sum(values))):
                    raise ValueError
            except ValueError:
                raise Faulty(faults.BAD_ROW, f"line {number}: {line:.60}") from None
            if numbers in seen:
                self.findings.add(faults.REPEATED_ROW, f"{file} line {number}")
            else:
                seen.add(numbers)
                yield Row(f"{file} line {number}", int(label), values)

    def _numbered(self, rows: list[Row]) -> list[str]:
        self.findings.add(faults.NO_NAMES)
        last = max((row.label for row in rows if row.label < _MOST_UNNAMED_CLASSES), default=0)
        return [f"class_{label}" for label in range(last + 1)]

    def _add(
        self, records: Records, row: Row, names: dict[int, str], size: Sequence[int], is_pose: bool
    ) -> None:
        values = row.values[:4] if is_pose else row.values
        if row.label not in names:
            raise Faulty(faults.BEYOND_NAMES, f"class {row.label:.6g}, with {len(names)} names")
        if len(values) % 2:
            raise Faulty(faults.BAD_ROW, f"{len(values)} numbers after the class")
        if not -_SLACK <= min(values) <= max(values) <= 1 + _SLACK:
            raise Faulty(faults.NOT_FRACTIONS, f"{max(values, key=abs):g}")
        pixels = [value * size[i % 2] for i, value in enumerate(values)]
        if len(pixels) > 4:
            return records.add_object(row.where, names[row.label], segmentation=[pixels])
        x, y, width, height = pixels
        if not (width and height):
            return self.findings.add(faults.NO_EXTENT, row.where)
        box = [x - width / 2, y - height / 2, width, height]
        return records.add_object(row.where, names[row.label], bbox=box)

    def _note_stray_labels(self, pictures: list[str]) -> None:
        folders = {folder_of(file) for file in map(self._label_file, pictures) if file}
        claimed = {name for picture in self.tree.pictures for name in label_names(picture)}
        for key, file in self._files.items():
            if key not in claimed and folder_of(file) in folders:
                self.findings.add(faults.STRAY_LABELS, file)


def _are_poses(rows: list[Row]) -> bool:
    """Without a ``kpt_shape``: all rows are as long, and hold a box and then its keypoints."""
    lengths = {len(row.values) for row in rows}
    if len(lengths) != 1 or (extra := lengths.pop() - 4) < 2:
        return False
    if extra % 3 == 0:
        flags = {flag for row in rows for flag in row.values[6::3]}
        if flags <= {0, 1, 2} and (2 in flags or extra % 2 or len(rows) > 2):
            return True
    return extra % 2 == 0 and len(rows) > 2 and all(_holds_its_points(row.values) for row in rows)


def _holds_its_points(values: list[float]) -> bool:
    x, y, width, height = values[:4]
    is_box = 0.49 * width <= min(x, 1 - x) and 0.49 * height <= min(y, 1 - y)
    return is_box and all(
        px == py == 0 or (abs(px - x) <= 0.55 * width and abs(py - y) <= 0.55 * height)
        for px, py in zip(values[4::2], values[5::2], strict=True)
    )
