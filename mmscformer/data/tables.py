"""Reads CSV files as spreadsheets and labelling tools save them."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .layout import read_text
from .validation import BadSample, Issue, Severity

TABLE_SUFFIXES = (".csv", ".tsv")
IMAGE_COLUMNS = (
    *("filename", "file", "imagename", "imagepath", "imagefile", "imageid", "image"),
    *("imgname", "imgpath", "imgid", "img", "filepath", "path", "fname", "id"),
)
CLASS_COLUMNS = (
    *("classname", "labelname", "categoryname", "class", "label", "category", "labels", "name"),
    *("classid", "categoryid", "target"),
)
BAD_TABLE = Issue(Severity.FATAL, "a malformed CSV file", "Save it again, as CSV in UTF-8.")


class Table(NamedTuple):
    file: str
    rows: list[list[str]]  # The first is the header.
    header_line: int = 1

    def column(self, *names: str) -> int | None:
        """Return the first of these columns that exists. Case and punctuation are ignored."""
        header = [re.sub(r"[\W_]", "", title).casefold() for title in self.rows[0]]
        return next((header.index(name) for name in names if name in header), None)

    def records(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each row that is not blank, with its location. Short rows are padded."""
        for number, row in enumerate(self.rows[1:], self.header_line + 1):
            if any(row):
                yield f"{self.file} line {number}", row + [""] * (len(self.rows[0]) - len(row))


def read_table(root: Path, file: str) -> Table:
    """Read a file whose separator is a comma, a semicolon, a tab or a bar."""
    try:
        text = read_text(root / file)
        text = re.sub(r"\A\s*(\"?sep=.*\n)?", "", text)  # Excel's line that declares the separator.
        separator = max(",;\t|", key=text.partition("\n")[0].count)
        rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        return Table(file, [[cell.strip() for cell in row] for row in rows] or [[]])
    except BadSample as error:
        raise BadSample(error.issue, f"{file}, {error.detail}") from error
    except csv.Error as error:
        raise BadSample(BAD_TABLE, f"{file}: {error}") from error
