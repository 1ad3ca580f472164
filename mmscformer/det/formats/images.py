"""Finds and checks the images that a COCO file names."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from ...console import with_progress
from ...data.bit_depth import Levels
from ...data.images import (
    EXIF_UNCHECKABLE,
    check_size,
    checked_header,
    find_images,
    is_rotation_ambiguous,
)
from ...data.layout import folded
from ...data.validation import BadSample, IssueLog
from . import coco_issues
from .coco import Key, key_of
from .shapes import Mask


class Object(NamedTuple):
    label: int
    box: list[float]  # x, y, width, height
    area: float
    is_crowd: bool
    mask: Mask | None

    @property
    def corners(self) -> list[float]:
        x, y, width, height = self.box
        return [x, y, x + width, y + height]

    @property
    def is_learnable(self) -> bool:
        return self.area > 0 and self.box[2] >= 1 and self.box[3] >= 1


@dataclass(slots=True)
class LabelledImage:
    id: Key
    name: str  # As the file has it.
    path: str
    width: int
    height: int
    objects: list[Object] = field(default_factory=list)
    is_faulty: bool = False
    ignored: list[Object] = field(default_factory=list)  # Regions that count for no class.
    dropped: int = 0  # Objects that are there, but have no usable label.
    levels: Levels | None = None

    @property
    def trained_objects(self) -> list[Object]:
        return [each for each in self.objects if each.is_learnable and not each.is_crowd]

    @property
    def can_train(self) -> bool:
        """As an image without objects, it would teach that the dropped ones are background."""
        return bool(self.objects) or not self.dropped


def _folded_parts(name: str) -> list[str]:
    """A path's parts, last first."""
    return folded(name).split("/")[::-1]


class _Finder:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    @cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[str]]:
        index: dict[tuple[str, ...], list[str]] = {}
        for path in find_images(Path(self.folder)):
            parts = _folded_parts(path.relative_to(self.folder).as_posix())
            for length in range(1, len(parts) + 1):
                index.setdefault(tuple(parts[:length]), []).append(str(path))
        return index

    def find(self, name: str) -> tuple[str, bool]:
        """Return the file, and whether it took a search: by the longest ending that fits."""
        path = os.path.join(self.folder, name)  # noqa: PTH118  # Path is slow for 100,000 names.
        if os.path.isfile(path):  # noqa: PTH113
            return path, False
        name = name.replace("\\", "/")
        if Path(self.folder, name).is_file():
            return str(Path(self.folder, name)), True
        for spelling in (name, unquote(name)):
            parts = _folded_parts(spelling)
            for length in range(len(parts), 0, -1):
                if found := self._by_ending.get(tuple(parts[:length])):
                    if len(found) > 1:
                        raise BadSample(coco_issues.AMBIGUOUS_IMAGE, f"{found[0]} or {found[1]}")
                    return found[0], True
        raise BadSample(coco_issues.MISSING_IMAGE)


def _stated_size(record: dict[str, Any]) -> tuple[int, int] | None:
    try:
        width, height = round(float(record["width"])), round(float(record["height"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return (width, height) if width > 0 and height > 0 else None


def read_images(
    records: list[Any],
    folder: str | None,
    ignore_exif: bool,
    decode: bool,
    issues: IssueLog,
    white: int | None = None,
) -> dict[Key, LabelledImage]:
    """Return the file's images by id. Without a ``folder``, the stated sizes are trusted."""
    finder = _Finder(folder) if folder is not None else None
    found: dict[Key, LabelledImage] = {}
    by_path: dict[str, LabelledImage] = {}
    for position, record in enumerate(with_progress(records, "Checking images")):
        key = key_of(record.get("id")) if isinstance(record, dict) else None
        if key is None or not isinstance(name := record.get("file_name"), str):
            issues.add(coco_issues.BAD_IMAGE, f"images[{position}]")
        elif key in found:
            is_same = found[key].name == name
            fault = coco_issues.IMAGE_REPEATED if is_same else coco_issues.IMAGE_CLASH
            issues.add(fault, name if is_same else f"{key} is {found[key].name} and {name}")
        else:
            size = _stated_size(record)
            image = found[key] = LabelledImage(key, name, name, *(size or (0, 0)))
            try:
                if finder is not None:
                    _check_file(image, finder, ignore_exif, decode, white, issues)
                elif size is None:
                    raise BadSample(coco_issues.MISSING_IMAGE, "needed for its size")
                # Each entry would teach the other's objects as background.
                if (first := by_path.setdefault(image.path, image)) is not image:
                    first.is_faulty = True
                    raise BadSample(coco_issues.SAME_FILE, f"image ids {first.id} and {key}")
            except BadSample as error:
                issues.file(error, name)
                image.is_faulty = True
    return found


def _check_file(
    image: LabelledImage,
    finder: _Finder,
    ignore_exif: bool,
    decode: bool,
    white: int | None,
    issues: IssueLog,
) -> None:
    try:
        image.path, was_searched = finder.find(image.name)
    except OSError as error:  # A name too long for this system, say.
        raise BadSample(coco_issues.MISSING_IMAGE, error.strerror or "") from error
    if was_searched:
        issues.add(coco_issues.PATH_REPAIRED, image.name)
    header = checked_header(image.path, image.name, decode, white, issues)
    image.levels = header.levels
    is_uncheckable = is_rotation_ambiguous(header, ignore_exif)
    if image.width:
        labelled = (image.width, image.height)
        check_size(header, labelled, ignore_exif, coco_issues.SIZE_MISMATCH)
    else:
        issues.add(coco_issues.NO_SIZE, image.name)
        image.width, image.height = header.size(ignore_exif)
        is_uncheckable = header.orientation != 1 and not ignore_exif
    if is_uncheckable:
        issues.add(EXIF_UNCHECKABLE, image.name)
