"""Reads the file in which a set of masks lists its classes, with their values or colours."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data.layout import read_text
from ..data.tables import CLASS_COLUMNS, read_table
from ..data.validation import raising_data_errors
from ..errors import DataError
from ..text import format_list, normalize_name

_FILE_NAME = re.compile(
    r"_?(class(es)?|label(s|map)?|codes)"
    r"([_-]?(names|dict|colou?rs|map|class_dict))?(_seg)?\.(txt|csv)",
    re.I,
)
_VOID_NAMES = ("void", "ignore", "__ignore__")
_COLOUR = r"(?P<colour>\d+[,\s]+\d+[,\s]+\d+)"
# The forms of a text file's lines. The first that fits all the lines is taken.
_LINE_FORMS = (
    rf"(?P<name>[^:]+):{_COLOUR}(:.*)?",  # CVAT's labelmap.txt
    rf"{_COLOUR}\s+(?P<name>.+)",  # CamVid's label_colors.txt
    rf"(?P<name>.+?)[,\s]+{_COLOUR}",
    r"(?P<value>\d+)[:,\s]+(?P<name>\D.*)",
    r"(?P<name>.+)",
)


class ListedClass(NamedTuple):
    name: str
    value: int
    colour: list[int] | None

    @property
    def is_void(self) -> bool:
        return self.name.casefold() in _VOID_NAMES

    def voided_by(self, ignored: Sequence[object]) -> "ListedClass":
        """Return this class, renamed as void if its value or its colour is ignored."""
        is_ignored = self.value in ignored or self.colour in ignored
        return self._replace(name=_VOID_NAMES[0]) if is_ignored else self


def find_class_file(folders: list[Path]) -> tuple[Path, list[ListedClass]] | None:
    """Return the class list in these folders and its classes. Several lists must agree."""
    files = [path for folder in folders for path in sorted(folder.iterdir())]
    listings = {path: _read(path) for path in files if _FILE_NAME.fullmatch(path.name)}
    found = [(path, classes) for path, classes in listings.items() if len(classes) > 1]
    # One with colours says more than one without.
    found.sort(key=lambda item: item[1][0].colour is None)
    for path, classes in found[1:]:
        if [listed[:2] for listed in classes] != [listed[:2] for listed in found[0][1]]:
            raise DataError(
                f"{found[0][0]} and {path} list different classes. Make them the same, or name the "
                "classes with --classes."
            )
    return found[0] if found else None


def encoding_by_name(
    file: Path, listed: list[ListedClass], classes: Sequence[str], current: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the dataset's settings under which the listed classes become ``classes``."""
    by_name = {entry.name: entry for entry in listed if not entry.is_void}
    if set(by_name) != set(map(normalize_name, classes)):
        raise DataError(
            f"{file} lists the classes {format_list(by_name, 10)}, but the model has "
            f"{format_list(classes, 10)}. Give a dataset with the same classes."
        )
    if current.get("threshold"):
        return {}
    entries = [by_name[normalize_name(name)] for name in classes]
    void = [entry for entry in listed if entry.is_void]
    if current.get("colours") and all(entry.colour for entry in listed):
        colours = [entry.colour for entry in entries]
        ignored = [*(entry.colour for entry in void), *current.get("ignored", ())]
        unique = {str(colour): colour for colour in ignored if colour not in colours}
        return dict(colours=colours, ignored=list(unique.values()))
    values, void_values = ([entry.value for entry in some] for some in (entries, void))
    return dict(values=values, ignored=void_values, colours=None, reduce_zero_label=False)


def _read(path: Path) -> list[ListedClass]:
    with raising_data_errors(path):
        rows = _table_rows(path) if path.suffix.lower() == ".csv" else _text_rows(path)
    rows = [row for row in rows if row["name"] != "__ignore__"]  # LabelMe gives it no number.
    try:
        classes = [
            ListedClass(
                normalize_name(row["name"]),
                int(float(row.get("value") or position)),
                [int(float(part)) for part in (row.get("colour") or "").replace(",", " ").split()]
                or None,
            )
            for position, row in enumerate(rows)
        ]
    except ValueError as error:
        raise DataError(f"{path} has a value or colour that is no number: {error}") from error
    greys = [entry.colour[0] for entry in classes if entry.colour and len(set(entry.colour)) == 1]
    if len(greys) == len(classes) and not any(row.get("value") for row in rows):
        return [entry._replace(value=grey) for entry, grey in zip(classes, greys, strict=True)]
    return classes


def _text_rows(path: Path) -> list[dict[str, Any]]:
    lines = [line.strip() for line in read_text(path).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    for form in _LINE_FORMS:
        matches = [re.fullmatch(form, line[:500]) for line in lines]
        if all(matches):
            return [match.groupdict() for match in matches if match]
    return []


def _table_rows(path: Path) -> list[dict[str, Any]]:
    table = read_table(path.parent, path.name)
    name = table.column("name", "classnames", *CLASS_COLUMNS[:6])
    value = table.column("pixelvalue", "value", "id", "index", "idx", "classid")
    channels = [table.column(word[0], word) for word in ("red", "green", "blue")]
    if name is None or table.column("filename", "image") is not None:  # That labels whole images.
        return []
    return [
        dict(
            name=row[name],
            value=None if value is None else row[value],
            colour=" ".join(row[i] for i in channels if i is not None),
        )
        for _, row in table.records()
    ]
