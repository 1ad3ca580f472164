"""Checks COCO annotation records, and adds them to their images as objects."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from pycocotools import mask as mask_utils

from ...console import with_progress
from ..source import DatasetSource
from ..validation import BadSample, Issue, IssueLog, Severity
from . import coco_issues
from .coco import Categories, Id, normalize_id
from .images import LabelledImage, Object
from .records import IGNORED_REGION_ID
from .shapes import (
    Corners,
    Mask,
    as_rectangle,
    box_fits,
    cut_holes,
    cvat_rotation,
    fraction_inside,
    include_stray_rings,
    is_far_outside,
    read_box,
    read_mask,
    rotated_bounds,
    to_rle,
)

# Published datasets have a few bad boxes. A larger fraction than this means a faulty export.
_MAX_BAD_BOX_FRACTION = 0.01
_CROWD_FLAGS = {0: False, 1: True, "0": False, "1": True, "false": False, "true": True}
_NEARLY_ALL = 0.9
_FATAL_BOX_MASK_MISMATCH = replace(coco_issues.BOX_MASK_MISMATCH, severity=coco_issues.FATAL)


class AnnotationReader:
    """Reads annotations one at a time. ``record`` is the current one, at index ``position``."""

    def __init__(
        self,
        source: DatasetSource,
        categories: Categories,
        images: dict[Id, LabelledImage],
        issues: IssueLog,
    ) -> None:
        self.source = source
        self.label_by_id: dict[Any, int | None] = categories.label_by_id
        self.images: dict[Any, LabelledImage] = images
        self.issues = issues
        self.position = 0
        self.record: dict[str, Any] = {}
        self.masks_seen = False
        self.bad_boxes: list[tuple[Issue, Issue, LabelledImage, str]] = []

    def read_all(self, records: list[Any]) -> None:
        """Read all records. Each is replaced by None in ``records``, to save memory."""
        seen_ids: set[Id | None] = {None, 0}
        for position in with_progress(range(len(records)), "Reading annotations"):
            self.position = position
            self.record = records[position]
            records[position] = None
            if type(self.record) is not dict:
                self.issues.add(coco_issues.BAD_ANNOTATION, f"annotations[{position}]")
                continue
            annotation_id = normalize_id(self.record.get("id"))
            if annotation_id in seen_ids:
                self.issues.add(coco_issues.IDS_RENUMBERED)
            seen_ids.add(annotation_id)
            image = self.images.get(normalize_id(self.record.get("image_id")))
            try:
                if image is None:
                    raise BadSample(
                        coco_issues.UNKNOWN_IMAGE, f"image id {self.record.get('image_id')!r}"
                    )
                obj = self._read_object(image) if image.width else None
                if obj is not None:
                    objects = image.ignored if self._is_ignored_region() else image.objects
                    if obj.is_crowd and (self.record.get("difficult") or self.record.get("ignore")):
                        image.difficult += (len(objects),)
                    objects.append(obj)
            except BadSample as error:
                self.issues.add_error(
                    error, self._record_name() + (f" on {image.name}" if image else "")
                )
                if image:
                    image.is_faulty |= error.issue.severity is not Severity.NOTE
                    image.dropped += 1
        are_rare = len(self.bad_boxes) <= _MAX_BAD_BOX_FRACTION * len(records)
        for issue, if_rare, image, example in self.bad_boxes:
            self.issues.add(if_rare if are_rare else issue, example)
            image.is_faulty |= not are_rare
        if self.issues.count(coco_issues.NO_MASK) and not self.masks_seen:
            self.issues.discard(coco_issues.NO_MASK)
            self.issues.add(coco_issues.NO_MASKS_AT_ALL)

    def _record_name(self) -> str:
        annotation_id = self.record.get("id")
        if self.source.label_format != "coco":
            return str(annotation_id)
        return (
            f"annotations[{self.position}]"
            if annotation_id is None
            else f"annotation {annotation_id}"
        )

    def _note(self, issue: Issue) -> None:
        self.issues.add(issue, self._record_name())

    def _defer_bad_box(
        self, issue: Issue, if_rare: Issue, image: LabelledImage, detail: str
    ) -> None:
        """Remember a bad box. It is logged as ``if_rare`` if the file turns out to have few."""
        example = f"{self._record_name()} on {image.name} ({detail})"
        self.bad_boxes.append((issue, if_rare, image, example))

    def _is_ignored_region(self) -> bool:
        is_export = self.source.label_format != "coco"
        return is_export and self.record["category_id"] == IGNORED_REGION_ID

    def _label(self) -> int | None:
        if self._is_ignored_region():
            return 0
        category = normalize_id(self.record.get("category_id"))
        if category not in self.label_by_id:
            raise BadSample(
                coco_issues.UNKNOWN_CATEGORY, f"category id {self.record.get('category_id')!r}"
            )
        return self.label_by_id[category]

    def _read_object(self, image: LabelledImage) -> Object | None:
        """Return the current record's object, or None if it is left out."""
        label = self._label()
        if label is None:
            return None
        is_crowd = self._is_crowd() or self._is_ignored_region()
        mask, corners = self._mask(image)
        if isinstance(mask, list) and len(mask) > 1:
            mask = self._resolve_holes(mask, image)
        box = self._box(image, corners, is_crowd)
        obj = Object(label, box, self._area(image, box, mask), is_crowd, mask)
        inside = fraction_inside(box, image.width, image.height) if min(box[2:]) >= 1 else 1
        if inside and not obj.is_learnable:
            self._note(coco_issues.UNDER_A_PIXEL)
        elif inside < 0.5:
            if not inside:
                self._defer_bad_box(
                    coco_issues.BOX_OUTSIDE, coco_issues.BOX_OUTSIDE_NOTE, image, f"box {box}"
                )
                image.dropped += 1
                return None
            if is_far_outside(box, image.width, image.height):
                raise BadSample(coco_issues.BOX_FAR_OUTSIDE, f"box {box}")
            self._note(coco_issues.BOX_OVERHANGS)
        return obj

    def _is_crowd(self) -> bool:
        raw = self.record.get("iscrowd")
        if raw is None:
            self._note(coco_issues.NO_CROWD_FLAG)
            raw = 0
        flag = _CROWD_FLAGS.get(raw if isinstance(raw, int | float) else str(raw).lower())
        if flag is None:
            raise BadSample(coco_issues.BAD_CROWD_FLAG, f"{raw!r:.20}")
        is_ignored = self.record.get("ignore") in (1, "1")
        return is_ignored or (flag and not self.source.crowd_as_objects)

    def _mask(self, image: LabelledImage) -> tuple[Mask | None, Corners | None]:
        try:
            raw = self.record.get("segmentation")
            if not raw:
                raise BadSample(coco_issues.NO_MASK)
            mask_and_corners = self._parse_segmentation(raw, image)
        except BadSample:
            if self.source.masks:
                raise
            return None, None
        self.masks_seen = True
        return mask_and_corners

    def _parse_segmentation(self, raw: object, image: LabelledImage) -> tuple[Mask, Corners]:
        try:
            return read_mask(raw, image.width, image.height, self._note)
        except BadSample as error:
            is_short = error.issue is coco_issues.SHORT_POLYGON
            rectangle = as_rectangle(raw, self.record.get("bbox")) if is_short else None
            if not rectangle:
                raise
        self._note(coco_issues.TWO_CORNERS)
        return read_mask(rectangle, image.width, image.height, self._note)

    def _resolve_holes(self, rings: list[list[float]], image: LabelledImage) -> Mask:
        """Cut out inner rings if they are holes, which only the stated area can show."""
        size = image.width, image.height
        with_holes = cut_holes(rings, *size) if self.source.masks else None
        if with_holes is None:
            return rings
        cut, filled = mask_utils.area([with_holes, to_rle(rings, *size)]).tolist()
        is_hole = abs(self._stated_area() - cut) < (filled - cut) / 4
        self._note(coco_issues.HOLE_CUT if is_hole else coco_issues.HOLE_FILLED)
        return dict(with_holes) if is_hole else rings

    def _box(self, image: LabelledImage, corners: Corners | None, is_crowd: bool) -> list[float]:
        raw = self.record.get("bbox")
        if corners and (self.source.boxes_from_masks or not raw):
            if not raw:
                self._note(coco_issues.BOX_FROM_MASK)
            return [corners[0], corners[1], corners[2] - corners[0], corners[3] - corners[1]]
        if raw is None and self.source.label_format != "coco":
            raise BadSample(coco_issues.SHORT_POLYGON)
        box = read_box(raw, self._note)
        degrees = 0 if corners else cvat_rotation(self.record)
        if degrees:
            self._note(coco_issues.BOX_ROTATED)
            return rotated_bounds(box, degrees)
        if corners and not is_crowd and not self._box_fits_mask(box, corners, image):
            spans = f"x {corners[0]:g} to {corners[2]:g}, y {corners[1]:g} to {corners[3]:g}"
            if self.source.masks:
                detail = f"box {box}, mask from {spans}"
                self._defer_bad_box(
                    coco_issues.BOX_MASK_MISMATCH, coco_issues.BOX_MASK_MISMATCH_NOTE, image, detail
                )
            else:
                # The masks are unused, and a box may rightly cover an object's occluded parts.
                self._note(coco_issues.BOX_MASK_MISMATCH_NOTE)
        return box

    def _box_fits_mask(self, box: list[float], corners: Corners, image: LabelledImage) -> bool:
        size = image.width, image.height
        return box_fits(box, corners, *size) or box_fits(
            box, include_stray_rings(self.record["segmentation"], corners), *size
        )

    def _stated_area(self) -> float:
        """Return the record's area, or 0 if it has no valid one."""
        try:
            area = float(self.record["area"])
        except (KeyError, TypeError, ValueError, OverflowError):
            return 0
        return area if 0 < area < math.inf else 0

    def _area(self, image: LabelledImage, box: list[float], mask: Mask | None) -> float:
        """Return the stated area if it is plausible, and the computed one if not.

        The area decides whether an object is scored as small, medium or large.
        """
        stated = self._stated_area()
        box_area = box[2] * box[3]
        min_area = (0.01 if mask is None else 0.3) * box_area
        max_area = 1.1 * (box[2] + 2) * (box[3] + 2)
        if stated and min_area <= stated <= max_area:
            return stated
        area = box_area
        if mask is not None:
            area = float(mask_utils.area(to_rle(mask, image.width, image.height)))
        if stated and abs(stated - area) <= max(16, area / 2 if stated < area else area / 10):
            return stated
        self._note(coco_issues.WRONG_AREA if stated else coco_issues.NO_AREA)
        return area


def check_dataset(images: list[LabelledImage], classes: list[str], issues: IssueLog) -> None:
    """Log the issues that only show across the whole dataset, such as a wrong box format."""
    counts = Counter((obj.label, obj.is_crowd) for image in images for obj in image.objects)
    total = counts.total()
    if not total:
        return
    crowds = sum(count for (_, is_crowd), count in counts.items() if is_crowd)
    if crowds > total / 4:
        issues.add(coco_issues.ALL_CROWD if crowds == total else coco_issues.MUCH_CROWD)
    for label, name in enumerate(classes):
        if crowds < total and counts[label, True] and not counts[label, False]:
            issues.add(coco_issues.CROWD_CLASS, repr(name))
    if issues.count(coco_issues.UNDER_A_PIXEL) > _NEARLY_ALL * total:
        issues.discard(coco_issues.UNDER_A_PIXEL)
        issues.add(coco_issues.ALL_UNDER_A_PIXEL)
    if _boxes_look_like_xyxy(images, total):
        mismatch = _example_against_xyxy(images)
        if not mismatch:
            issues.add(coco_issues.CORNER_BOXES)
        elif not issues.count(coco_issues.BOX_MASK_MISMATCH):
            issues.discard(coco_issues.BOX_MASK_MISMATCH_NOTE)
            issues.add(_FATAL_BOX_MASK_MISMATCH, mismatch)


def _example_against_xyxy(images: list[LabelledImage]) -> str | None:
    """Return an example if most boxes, even when read as xyxy, do not fit their masks."""
    masked = [(image, obj) for image in images for obj in image.objects if obj.mask is not None]
    sample = masked[:: len(masked) // 100 + 1]
    mismatches = []
    for image, obj in sample:
        size = image.width, image.height
        x, y, width, height = mask_utils.toBbox(to_rle(obj.mask or [], *size)).tolist()
        left, top, right, bottom = obj.box
        if not box_fits(
            [left, top, right - left, bottom - top], (x, y, x + width, y + height), *size
        ):
            mismatches.append(f"{image.name} (box {obj.box}, mask bounds {[x, y, width, height]})")
    return mismatches[0] if 2 * len(mismatches) > len(sample) else None


def _boxes_look_like_xyxy(images: list[LabelledImage], total: int) -> bool:
    """Return whether nearly all boxes are valid as xyxy, while many leave the image as xywh."""
    valid_as_xyxy = outside_as_xywh = 0
    for image in images:
        width, height = image.width, image.height
        for obj in image.objects:
            x, y, third, fourth = obj.box
            valid_as_xyxy += x < third <= width + 1 and y < fourth <= height + 1
            outside_as_xywh += x + third > 1.1 * width or y + fourth > 1.1 * height
    return valid_as_xyxy > _NEARLY_ALL * total and outside_as_xywh > total / 10
