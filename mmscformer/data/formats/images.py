"""Defines a labelled image, and finds and checks the image files that COCO records name."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...console import with_progress
from ..bit_depth import Levels
from ..images import (
    EXIF_IGNORED_BY_LABELS,
    EXIF_UNCHECKABLE,
    check_size,
    checked_header,
    is_rotation_ambiguous,
)
from ..pairing import ImageFinder
from ..source import DatasetSource
from ..tree import list_folder
from ..validation import BadSample, IssueLog
from . import coco_issues
from .coco import Id, normalize_id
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
    id: Id
    name: str  # The file_name in the labels.
    path: str
    width: int
    height: int
    objects: list[Object] = field(default_factory=list)
    is_faulty: bool = False
    ignored: list[Object] = field(default_factory=list)  # Regions that are ignored for all classes.
    dropped: int = 0  # The number of objects left out because their labels are unusable.
    levels: Levels | None = None
    # The indices of the crowds that are single objects: VOC's `difficult` ones.
    difficult: tuple[int, ...] = ()

    @property
    def trained_objects(self) -> list[Object]:
        return [obj for obj in self.objects if obj.is_learnable and not obj.is_crowd]

    @property
    def can_train(self) -> bool:
        """False if all objects were dropped, as the model would learn them as background."""
        return bool(self.objects) or not self.dropped


class ImageFolder:
    """The folder of a COCO file's images. It is listed only if a name is not there as written."""

    def __init__(self, path: str, split: str | None) -> None:
        self.path = path
        self.split = split

    @cached_property
    def _finder(self) -> ImageFinder:
        return ImageFinder(list_folder(Path(self.path)).images)

    def find(self, name: str) -> tuple[str, bool]:
        """Return the image's path, and whether the name had to be repaired to find it."""
        for spelling in (name, name.replace("\\", "/")):
            path = os.path.join(self.path, spelling)  # noqa: PTH118  # Path is slow for 100,000.
            if os.path.isfile(path):  # noqa: PTH113
                return path, spelling != name
        matches = self._finder.find_all(name, "", self.split)
        if len(matches) > 1:
            raise BadSample(coco_issues.AMBIGUOUS_IMAGE, " or ".join(matches[:2]))
        if not matches:
            raise BadSample(coco_issues.MISSING_IMAGE)
        return str(Path(self.path, matches[0])), True


def _stated_size(record: dict[str, Any]) -> tuple[int, int] | None:
    try:
        width, height = round(float(record["width"])), round(float(record["height"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return (width, height) if width > 0 and height > 0 else None


def read_images(
    records: list[Any],
    folder: ImageFolder | None,
    source: DatasetSource,
    decode: bool,
    issues: IssueLog,
    are_upright: Callable[[dict[Id, tuple[int, int]]], bool],
) -> dict[Id, LabelledImage]:
    """Return the file's images by id. Without a ``folder``, the stated sizes are trusted.

    ``are_upright`` decides on rotated images that state their stored size, given those sizes by id.
    """
    sideways: list[LabelledImage] = []
    ignore_exif, white = source.ignore_exif, source.white
    by_id: dict[Id, LabelledImage] = {}
    by_path: dict[str, LabelledImage] = {}
    for position, record in enumerate(with_progress(records, "Checking images")):
        image_id = normalize_id(record.get("id")) if isinstance(record, dict) else None
        if image_id is None or not isinstance(record.get("file_name"), str):
            issues.add(coco_issues.BAD_IMAGE, f"images[{position}]")
            continue
        name = record["file_name"]
        if image_id in by_id and by_id[image_id].name == name:
            issues.add(coco_issues.IMAGE_REPEATED, name)
        elif image_id in by_id:
            issues.add(coco_issues.IMAGE_CLASH, f"{image_id} is {by_id[image_id].name} and {name}")
        else:
            size = _stated_size(record)
            image = by_id[image_id] = LabelledImage(image_id, name, name, *(size or (0, 0)))
            try:
                if folder is not None:
                    if _check_file(image, folder, ignore_exif, decode, white, issues):
                        sideways.append(image)
                elif size is None:
                    raise BadSample(coco_issues.MISSING_IMAGE, "needed for its size")
                first = by_path.setdefault(image.path, image)
                if first is not image:  # In each entry, the other's objects would be background.
                    first.is_faulty = True
                    raise BadSample(coco_issues.SAME_FILE, f"image ids {first.id} and {image_id}")
            except BadSample as error:
                issues.add_error(error, name)
                image.is_faulty = True
    if sideways and are_upright({image.id: (image.width, image.height) for image in sideways}):
        for image in sideways:
            image.width, image.height = image.height, image.width
            issue = coco_issues.UPRIGHT_BUT_IGNORED if ignore_exif else coco_issues.UPRIGHT_LABELS
            issues.add(issue, image.name)
    elif not ignore_exif:
        for image in sideways:
            issues.add(EXIF_IGNORED_BY_LABELS, image.name)
            image.is_faulty = True
    return by_id


def _check_file(
    image: LabelledImage,
    folder: ImageFolder,
    ignore_exif: bool,
    decode: bool,
    white: int | None,
    issues: IssueLog,
) -> bool:
    """Check an image's file, and return whether it is rotated but states its stored size."""
    image.path, was_repaired = folder.find(image.name)
    if was_repaired:
        issues.add(coco_issues.PATH_REPAIRED, image.name)
    header = checked_header(image.path, image.name, decode, white, issues)
    image.levels = header.levels
    is_uncheckable = is_rotation_ambiguous(header, ignore_exif)
    if image.width:
        stated_size = (image.width, image.height)
        if stated_size == header.stored_size != header.size():
            return True
        check_size(header, stated_size, ignore_exif, coco_issues.SIZE_MISMATCH)
    else:
        issues.add(coco_issues.NO_SIZE, image.name)
        image.width, image.height = header.size(ignore_exif)
        is_uncheckable = header.orientation != 1 and not ignore_exif
    if is_uncheckable:
        issues.add(EXIF_UNCHECKABLE, image.name)
    return False
