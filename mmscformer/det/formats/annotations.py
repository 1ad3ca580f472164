"""Turns COCO's annotation records into objects on their images."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from pycocotools import mask as mask_utils

from ...console import with_progress
from ...data.validation import BadSample, Issue, IssueLog, Severity
from . import coco_issues
from .coco import Categories, Key, key_of
from .images import LabelledImage, Object
from .records import IGNORED_REGION_ID, CocoSource
from .shapes import (
    Corners,
    Mask,
    as_rectangle,
    box_fits,
    is_wild,
    read_box,
    read_mask,
    rotated_bounds,
    rotation_of,
    share_inside,
    to_rle,
    with_holes,
    with_stray_rings,
)

_RARE = 0.01  # Published sets have a few bad boxes. More than this share is a faulty export.
_FLAGS = {0: False, 1: True, "0": False, "1": True, "false": False, "true": True}
_NEARLY_ALL = 0.9
_ALL_MISFIT = replace(coco_issues.BOX_MISFITS, severity=coco_issues.FATAL)


class AnnotationReader:
    def __init__(
        self,
        source: CocoSource,
        categories: Categories,
        images: dict[Key, LabelledImage],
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
        """Empties ``records`` as it goes, so that the file is not in memory twice."""
        ids: set[Key | None] = {None, 0}
        for self.position in with_progress(range(len(records)), "Reading annotations"):
            self.record, records[self.position] = records[self.position], None
            if type(self.record) is not dict:
                self.issues.add(coco_issues.BAD_ANNOTATION, f"annotations[{self.position}]")
                continue
            if (key := key_of(self.record.get("id"))) in ids:
                self.issues.add(coco_issues.IDS_RENUMBERED)
            ids.add(key)
            image = self.images.get(key_of(self.record.get("image_id")))
            try:
                if image is None:
                    raise BadSample(
                        coco_issues.UNKNOWN_IMAGE, f"image id {self.record.get('image_id')!r}"
                    )
                if image.width and (found := self._read(image)):
                    is_region = self._is_ignored_region()
                    (image.ignored if is_region else image.objects).append(found)
            except BadSample as error:
                self.issues.file(error, self._name() + (f" on {image.name}" if image else ""))
                if image:
                    image.is_faulty |= error.fault.severity is not Severity.NOTE
                    image.dropped += 1
        are_rare = len(self.bad_boxes) <= _RARE * len(records)
        for fault, milder, image, example in self.bad_boxes:
            self.issues.add(milder if are_rare else fault, example)
            image.is_faulty |= not are_rare
        if self.issues.count(coco_issues.NO_MASK) and not self.masks_seen:
            self.issues.forget(coco_issues.NO_MASK)
            self.issues.add(coco_issues.NO_MASKS_AT_ALL)

    def _name(self) -> str:
        known = self.record.get("id")
        if self.source.label_format != "coco":
            return str(known)
        return f"annotations[{self.position}]" if known is None else f"annotation {known}"

    def _note(self, fault: Issue) -> None:
        self.issues.add(fault, self._name())

    def _doubt(self, fault: Issue, if_rare: Issue, image: LabelledImage, detail: str) -> None:
        example = f"{self._name()} on {image.name} ({detail})"
        self.bad_boxes.append((fault, if_rare, image, example))

    def _is_ignored_region(self) -> bool:
        is_export = self.source.label_format != "coco"
        return is_export and self.record["category_id"] == IGNORED_REGION_ID

    def _label(self) -> int | None:
        if self._is_ignored_region():
            return 0
        if (category := key_of(self.record.get("category_id"))) not in self.label_by_id:
            raise BadSample(
                coco_issues.UNKNOWN_CATEGORY, f"category id {self.record.get('category_id')!r}"
            )
        return self.label_by_id[category]

    def _read(self, image: LabelledImage) -> Object | None:
        if (label := self._label()) is None:
            return None
        is_crowd = self._is_crowd() or self._is_ignored_region()
        mask, corners = self._mask(image)
        if isinstance(mask, list) and len(mask) > 1:
            mask = self._with_any_holes(mask, image)
        box = self._box(image, corners, is_crowd)
        found = Object(label, box, self._area(image, box, mask), is_crowd, mask)
        inside = share_inside(box, image.width, image.height) if min(box[2:]) >= 1 else 1
        if inside and not found.is_learnable:
            self._note(coco_issues.UNDER_A_PIXEL)
        elif inside < 0.5:
            if not inside:
                self._doubt(coco_issues.BOX_OUTSIDE, coco_issues.BOX_LEFT_OUT, image, f"box {box}")
                image.dropped += 1
                return None
            if is_wild(box, image.width, image.height):
                raise BadSample(coco_issues.BOX_WILD, f"box {box}")
            self._note(coco_issues.BOX_OVERHANGS)
        return found

    def _is_crowd(self) -> bool:
        raw = self.record.get("iscrowd")
        if raw is None:
            self._note(coco_issues.NO_CROWD_FLAG)
            raw = 0
        flag = _FLAGS.get(raw if isinstance(raw, int | float) else str(raw).lower())
        if flag is None:
            raise BadSample(coco_issues.BAD_CROWD_FLAG, f"{raw!r:.20}")
        is_ignored = self.record.get("ignore") in (1, "1")
        return is_ignored or (flag and not self.source.crowd_as_objects)

    def _mask(self, image: LabelledImage) -> tuple[Mask | None, Corners | None]:
        try:
            if not (raw := self.record.get("segmentation")):
                raise BadSample(coco_issues.NO_MASK)
            mask_and_corners = self._shape(raw, image)
        except BadSample:
            if self.source.masks:
                raise
            return None, None
        self.masks_seen = True
        return mask_and_corners

    def _shape(self, raw: object, image: LabelledImage) -> tuple[Mask, Corners]:
        try:
            return read_mask(raw, image.width, image.height, self._note)
        except BadSample as error:
            is_short = error.fault is coco_issues.SHORT_POLYGON
            if not (is_short and (ring := as_rectangle(raw, self.record.get("bbox")))):
                raise
        self._note(coco_issues.TWO_CORNERS)
        return read_mask(ring, image.width, image.height, self._note)

    def _with_any_holes(self, rings: list[list[float]], image: LabelledImage) -> Mask:
        """Only the stated area can tell whether a hole is meant."""
        size = image.width, image.height
        if not self.source.masks or (holed := with_holes(rings, *size)) is None:
            return rings
        cut, filled = mask_utils.area([holed, to_rle(rings, *size)]).tolist()
        is_meant = abs(self._stated_area() - cut) < (filled - cut) / 4
        self._note(coco_issues.HOLE_CUT if is_meant else coco_issues.HOLE_FILLED)
        return dict(holed) if is_meant else rings

    def _box(self, image: LabelledImage, corners: Corners | None, is_crowd: bool) -> list[float]:
        raw = self.record.get("bbox")
        if corners and (self.source.boxes_from_masks or not raw):
            if not raw:
                self._note(coco_issues.BOX_FROM_MASK)
            return [corners[0], corners[1], corners[2] - corners[0], corners[3] - corners[1]]
        if raw is None and self.source.label_format != "coco":
            raise BadSample(coco_issues.SHORT_POLYGON)
        box = read_box(raw, self._note)
        if not corners and (degrees := rotation_of(self.record)):
            self._note(coco_issues.BOX_ROTATED)
            return rotated_bounds(box, degrees)
        if corners and not is_crowd and not self._fits(box, corners, image):
            spans = f"x {corners[0]:g} to {corners[2]:g}, y {corners[1]:g} to {corners[3]:g}"
            if self.source.masks:
                detail = f"box {box}, mask from {spans}"
                self._doubt(coco_issues.BOX_MISFITS, coco_issues.BOX_DOUBTFUL, image, detail)
            else:
                self._note(coco_issues.BOX_DOUBTFUL)  # They may rightly cover hidden parts.
        return box

    def _fits(self, box: list[float], corners: Corners, image: LabelledImage) -> bool:
        size = image.width, image.height
        return box_fits(box, corners, *size) or box_fits(
            box, with_stray_rings(self.record["segmentation"], corners), *size
        )

    def _stated_area(self) -> float:
        """0 if there is none."""
        try:
            return area if 0 < (area := float(self.record["area"])) < math.inf else 0
        except (KeyError, TypeError, ValueError, OverflowError):
            return 0

    def _area(self, image: LabelledImage, box: list[float], mask: Mask | None) -> float:
        """It decides whether an object is scored as small, medium or large."""
        stated, of_box = self._stated_area(), box[2] * box[3]
        most = 1.1 * (box[2] + 2) * (box[3] + 2)
        if stated and (0.01 if mask is None else 0.3) * of_box <= stated <= most:
            return stated
        area = of_box
        if mask is not None:
            area = float(mask_utils.area(to_rle(mask, image.width, image.height)))
        if stated and abs(stated - area) <= max(16, area / 2 if stated < area else area / 10):
            return stated
        self._note(coco_issues.WRONG_AREA if stated else coco_issues.NO_AREA)
        return area


def check_as_a_whole(images: list[LabelledImage], classes: list[str], issues: IssueLog) -> None:
    kinds = Counter((each.label, each.is_crowd) for image in images for each in image.objects)
    if not (total := kinds.total()):
        return
    crowds = sum(count for (_, is_crowd), count in kinds.items() if is_crowd)
    if crowds > total / 4:
        issues.add(coco_issues.ALL_CROWD if crowds == total else coco_issues.MUCH_CROWD)
    for label, name in enumerate(classes):
        if crowds < total and kinds[label, True] and not kinds[label, False]:
            issues.add(coco_issues.CROWD_CLASS, repr(name))
    if issues.count(coco_issues.UNDER_A_PIXEL) > _NEARLY_ALL * total:
        issues.forget(coco_issues.UNDER_A_PIXEL)
        issues.add(coco_issues.ALL_UNDER_A_PIXEL)
    if _are_corners(images, total):
        if not (misfit := _ruled_out_by_masks(images)):
            issues.add(coco_issues.CORNER_BOXES)
        elif not issues.count(coco_issues.BOX_MISFITS):
            issues.forget(coco_issues.BOX_DOUBTFUL)
            issues.add(_ALL_MISFIT, misfit)


def _ruled_out_by_masks(images: list[LabelledImage]) -> str | None:
    """An example, if most masks show that their boxes are no corners either."""
    masked = [(p, each) for p in images for each in p.objects if each.mask is not None]
    misfits = []
    for image, each in (sample := masked[:: len(masked) // 100 + 1]):
        size = image.width, image.height
        x, y, width, height = mask_utils.toBbox(to_rle(each.mask or [], *size)).tolist()
        left, top, right, bottom = each.box
        if not box_fits(
            [left, top, right - left, bottom - top], (x, y, x + width, y + height), *size
        ):
            misfits.append(f"{image.name} (box {each.box}, its mask's {[x, y, width, height]})")
    return misfits[0] if 2 * len(misfits) > len(sample) else None


def _are_corners(images: list[LabelledImage], total: int) -> bool:
    """Whether nearly all boxes make sense as two corners, while many leave the image as sizes."""
    as_corners = overshooting = 0
    for image in images:
        width, height = image.width, image.height
        for each in image.objects:
            x, y, third, fourth = each.box
            as_corners += x < third <= width + 1 and y < fourth <= height + 1
            overshooting += x + third > 1.1 * width or y + fourth > 1.1 * height
    return as_corners > _NEARLY_ALL * total and overshooting > total / 10
