"""Reads CSV files as spreadsheets and labelling tools save them."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from .images import IMAGE_SUFFIXES
from .layout import read_text, stem_and_suffix
from .validation import BadSample, Issue, Severity

_SAMPLED_ROWS = 20
TABLE_SUFFIXES = (".csv", ".tsv")
IMAGE_COLUMNS = (
    *("filename", "file", "imagename", "imagepath", "imagefile", "imageid", "image"),
    *("imgname", "imgpath", "imgid", "img", "filepath", "path", "fname", "id"),
)
BAD_TABLE = Issue(Severity.FATAL, "a malformed CSV file", "Save it again, as CSV in UTF-8.")


def plain_title(title: str) -> str:
    """Return a column's title without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", title).casefold()


@dataclass(frozen=True)
class Table:
    """A CSV file's rows. The first is the header.

    Attributes:
        chosen: The title of the column that the user named for a role, such as 'class'.
    """

    file: str
    rows: list[list[str]]
    header_line: int = 1
    chosen: Mapping[str, str] = field(default_factory=dict)

    @property
    def titles(self) -> list[str]:
        return self.rows[0]

    def column(self, *names: str) -> int | None:
        """Return the first of these columns that exists. The names are plain titles."""
        titles = list(map(plain_title, self.titles))
        return next((titles.index(name) for name in names if name in titles), None)

    def chosen_column(self, role: str) -> int | None:
        """Return the column that the user named for a role, or None if this table lacks it."""
        title = self.chosen[role]
        if title in self.titles:
            return self.titles.index(title)
        return self.column(plain_title(title))

    def image_column(self, is_image: Callable[[str], bool] | None = None) -> int | None:
        """Return the column that names the images: by its title, or else by its first values."""
        if "image" in self.chosen:
            return self.chosen_column("image")
        is_image = is_image or _has_image_suffix
        sample = [row for _, row in islice(self.records(), _SAMPLED_ROWS)]
        counts = [sum(is_image(row[i]) for row in sample) for i in range(len(self.titles))]
        titled = self.column(*IMAGE_COLUMNS)
        if max(counts, default=0) <= len(sample) / 2 or (titled is not None and counts[titled]):
            return titled
        return counts.index(max(counts))

    def records(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each row that is not blank, with its location. Short rows are padded."""
        for number, row in enumerate(self.rows[1:], self.header_line + 1):
            if any(row):
                yield f"{self.file} line {number}", row + [""] * (len(self.titles) - len(row))

    @cached_property
    def cells(self) -> list[tuple[str, ...]]:
        """Each column's cells, in the order of ``records``."""
        columns = list(zip(*(row for _, row in self.records()), strict=False))
        return columns[: len(self.titles)] or [() for _ in self.titles]

    def values(self, column: int) -> set[str]:
        """Return a column's distinct values, without the blank one."""
        return set(self.cells[column]) - {""}


def _has_image_suffix(name: str) -> bool:
    return stem_and_suffix(name)[1] in IMAGE_SUFFIXES


def read_table(root: Path, file: str, chosen: Mapping[str, str] | None = None) -> Table:
    """Read a file whose separator is a comma, a semicolon, a tab or a bar."""
    try:
        text = read_text(root / file)
        text = re.sub(r"\A\s*(\"?sep=.*\n)?", "", text)  # Excel's line that declares the separator.
        lines = text.split("\n", _SAMPLED_ROWS)[:_SAMPLED_ROWS]
        # The separator is in the most lines. On a tie, a comma may be a decimal point or a name's.
        separator = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in reader] or [[]]
        # Title rows above the header fill fewer cells than the rows of the table.
        filled = [sum(map(bool, row)) for row in rows[:_SAMPLED_ROWS]]
        header = next(
            index
            for index, count in enumerate(filled)
            if count >= 0.6 * max(filled) or any(map(_has_image_suffix, rows[index]))
        )
        return Table(file, rows[header:], header + 1, chosen or {})
    except BadSample as error:
        raise BadSample(error.issue, f"{file}, {error.detail}") from error
    except csv.Error as error:
        raise BadSample(BAD_TABLE, f"{file}: {error}") from error
