"""Finds the file in which a set of masks lists its classes, and their values or colours."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data.class_lists import read_class_list
from ..data.validation import raising_data_errors
from ..errors import DataError
from ..text import format_list, normalize_name

_FILE_NAME = re.compile(
    r"_?(class(es)?|label(s|map)?|codes)"
    r"([_-]?(names|dict|colou?rs|map|class_dict))?(_seg)?\.(txt|csv)",
    re.I,
)
_VOID_NAMES = ("void", "ignore", "__ignore__")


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


def find_class_file(
    folders: list[Path], known: Sequence[str] | None = None
) -> tuple[Path, list[ListedClass]] | None:
    """Return the class list in these folders and its classes. Several lists must agree."""
    files = [path for folder in folders for path in sorted(folder.iterdir())]
    listings = {path: _read(path, known) for path in files if _FILE_NAME.fullmatch(path.name)}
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


def _read(path: Path, known: Sequence[str] | None) -> list[ListedClass]:
    with raising_data_errors(path):
        entries = read_class_list(path, known)
    entries = [entry for entry in entries if entry.name != "__ignore__"]  # LabelMe skips it too.
    are_grey = all(entry.colour and len(set(entry.colour)) == 1 for entry in entries)
    classes = []
    for position, (name, value, colour) in enumerate(entries):
        if value is None:
            value = colour[0] if colour and are_grey else position
        classes.append(ListedClass(name, value, colour))
    return classes
