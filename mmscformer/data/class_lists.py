"""Reads a file that lists a dataset's classes, such as classes.txt or labelmap.txt."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..text import normalize_name
from .layout import read_text
from .tables import Table, read_table
from .validation import BadSample, Issue, Severity

BAD_NUMBER = Issue(Severity.FATAL, "a class's value or colour is no number", "Correct it.")
_COLOUR = r"(?P<colour>\d+[,\s]+\d+[,\s]+\d+)"
# The forms of a text file's lines, besides a bare name. The first that fits all lines is taken.
_LINE_FORMS = (
    rf"(?P<name>.+):{_COLOUR}(:.*)?",  # CVAT's labelmap.txt
    r"(?P<name>.+):(?P<colour>):[^:]*:[^:]*",  # The same, without colours.
    rf"{_COLOUR}\s+(?P<name>.+)",  # CamVid's label_colors.txt
    rf"(?P<name>.+?)[,\s]+{_COLOUR}",
    r"(?P<value>\d+)[:,\s]+(?P<name>[^\d:,\s].*)",
)
_MAX_MATCHED_LENGTH = 500  # The patterns would take very long on a huge line.
_NAME_COLUMNS = ("name", "classnames", "classname", "labelname", "categoryname", "class", "label")
_VALUE_COLUMNS = ("pixelvalue", "value", "id", "index", "idx", "classid")


class ClassEntry(NamedTuple):
    """A listed class. Its number and its colour are None unless the file states them."""

    name: str
    value: int | None = None
    colour: list[int] | None = None


def read_class_list(path: Path, known: Sequence[str] | None = None) -> list[ClassEntry]:
    """Return a text or CSV file's classes, in order. Blank lines and comments are skipped.

    Args:
        path: The file.
        known: The dataset's classes. Lines that are all among them are taken as they stand.

    Raises:
        BadSample: The file is not UTF-8 text, or has a malformed number.
    """
    if path.suffix.lower() == ".csv":
        return _table_entries(read_table(path.parent, path.name))
    try:
        text = read_text(path)
    except BadSample as error:
        raise BadSample(error.issue, f"{path.name}, {error.detail}") from error
    lines = [line for line in map(normalize_name, text.splitlines()) if line]
    if known and set(lines) <= set(map(normalize_name, known)):
        return list(map(ClassEntry, lines))
    lines = [line for line in lines if not re.match(r"#\D", line)]  # "#" and "#2" are names.
    for form in _LINE_FORMS:
        matches = [re.fullmatch(form, line[:_MAX_MATCHED_LENGTH]) for line in lines]
        entries = [_entry(**match.groupdict()) for match in matches if match]
        if len(entries) == len(lines) and not _numbers_are_part_of_names(entries):
            return entries
    return list(map(ClassEntry, lines))


def _numbers_are_part_of_names(entries: list[ClassEntry]) -> bool:
    """Return whether the lines are like "30 km/h" and "50 km/h", and not like "0 cat"."""
    values = [entry.value for entry in entries if entry.value is not None]
    if not values:
        return False
    repeats_a_name = len({entry.name for entry in entries}) < len(entries)
    return repeats_a_name or (0 not in values and values != sorted(set(values)))


def _table_entries(table: Table) -> list[ClassEntry]:
    name = table.column(*_NAME_COLUMNS, "category")
    value = table.column(*_VALUE_COLUMNS)
    channels = [table.column(word[0], word) for word in ("red", "green", "blue")]
    if name is None or table.column("filename", "image") is not None:  # That labels whole images.
        return []
    entries = []
    for _, row in table.records():
        colour = " ".join(row[column] for column in channels if column is not None)
        entries.append(_entry(row[name], "" if value is None else row[value], colour))
    return entries


def _entry(name: str, value: str = "", colour: str = "") -> ClassEntry:
    try:
        number = int(float(value)) if value else None
        channels = [int(float(part)) for part in colour.replace(",", " ").split()]
    except (ValueError, OverflowError) as error:
        raise BadSample(BAD_NUMBER, f"{name:.60}: {error!s:.80}") from error
    return ClassEntry(normalize_name(name), number, channels or None)
