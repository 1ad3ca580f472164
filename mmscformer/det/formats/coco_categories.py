"""Matches a COCO file's categories with the classes, by name."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...class_names import normal_name
from ...data.findings import Findings
from . import coco_faults as faults

Key = int | str
_PLACEHOLDERS = ("_background_", "__background__", "__ignore__")


def key_of(raw: object) -> Key | None:
    """An id in one form, so that 1, 1.0 and "1" are the same. None if it is no id."""
    if type(raw) is int:
        return raw
    if type(raw) is float and raw.is_integer():
        return int(raw)
    if type(raw) is not str:
        return None
    is_integer = raw.removeprefix("-").isdecimal() and len(raw) < 40 and str(int(raw)) == raw
    return int(raw) if is_integer else raw


class Categories(NamedTuple):
    classes: list[str]
    label_by_id: dict[Key, int | None]  # None for a category that is not among the classes.


def read_categories(
    records: list[Any],
    uses: Counter[Key | None],
    classes: Sequence[str] | None,
    skip_other_classes: bool,
    findings: Findings,
) -> Categories:
    """Give each category id its label. Without ``classes``, the file's own are taken."""
    names: dict[Key, str] = {}
    parents = set()
    for position, record in enumerate(records):
        key = key_of(record.get("id")) if isinstance(record, dict) else None
        if key is None or record.get("name") is None or not normal_name(record["name"]):
            findings.add(faults.BAD_CATEGORY, f"categories[{position}]")
            continue
        name = normal_name(record["name"])
        if key in names:
            is_same = names[key] == name
            fault = faults.CATEGORY_REPEATED if is_same else faults.CATEGORY_CLASH
            findings.add(fault, repr(name) if is_same else f"{key} is {names[key]!r} and {name!r}")
            continue
        parent = normal_name(record.get("supercategory"))
        if parent != name or name in names.values():  # Being its own parent makes it no dummy.
            parents.add(parent)
        names[key] = name

    for key, name in list(names.items()):
        if not uses[key] and (name in parents or name in _PLACEHOLDERS):
            findings.add(faults.CATEGORY_DUMMY, f"{name!r} (id {key})")
            del names[key]
    for name, count in Counter(names.values()).items():
        if count > 1:
            findings.add(faults.CATEGORY_REPEATED, repr(name))

    classes = list(dict.fromkeys(names.values()) if classes is None else classes)
    label_by_name = {normal_name(name): label for label, name in enumerate(classes)}
    for key, name in names.items():
        if uses[key] and name not in label_by_name:
            fault = faults.OTHER_CLASS_SKIPPED if skip_other_classes else faults.OTHER_CLASS
            findings.add(fault, f"{name!r} ({uses[key]} objects)")
    return Categories(classes, {key: label_by_name.get(name) for key, name in names.items()})
