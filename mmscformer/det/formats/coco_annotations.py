"""Turns COCO's annotation records into objects on their pictures."""

import math
from typing import Any

from pycocotools import mask as mask_utils

from ...data.findings import Fault, Faulty, Findings, Severity
from ...data.progress import with_progress
from . import coco_faults as faults
from . import coco_shapes as shapes
from .coco_categories import Categories, Key, key_of
from .coco_pictures import Object, Picture
from .holes import with_holes
from .records import IGNORED_REGION_ID
from .source import CocoSource

_RARE = 0.01  # Published sets have a few bad boxes. More than this share is a faulty export.
_FLAGS = {0: False, 1: True, "0": False, "1": True, "false": False, "true": True}


class AnnotationReader:
    def __init__(
        self,
        source: CocoSource,
        categories: Categories,
        pictures: dict[Key, Picture],
        findings: Findings,
    ) -> None:
        self.source = source
        self.label_by_id: dict[Any, int | None] = categories.label_by_id
        self.pictures: dict[Any, Picture] = pictures
        self.findings = findings
        self.position = 0
        self.record: dict[str, Any] = {}
        self.masks_seen = False
        self.bad_boxes: list[tuple[Fault, Fault, Picture, str]] = []

    def read_all(self, records: list[Any]) -> None:
        """Empties ``records`` as it goes, so that the file is not in memory twice."""
        ids: set[Key | None] = {None, 0}
        for self.position in with_progress(range(len(records)), "Reading annotations"):
            self.record, records[self.position] = records[self.position], None
            if type(self.record) is not dict:
                self.findings.add(faults.BAD_ANNOTATION, f"annotations[{self.position}]")
                continue
            if (key := key_of(self.record.get("id"))) in ids:
                self.findings.add(faults.IDS_RENUMBERED)
            ids.add(key)
            picture = self.pictures.get(key_of(self.record.get("image_id")))
            try:
                if picture is None:
                    raise Faulty(faults.UNKNOWN_IMAGE, f"image id {self.record.get('image_id')!r}")
                if picture.width and (found := self._read(picture)):
                    is_region = self._is_ignored_region()
                    (picture.ignored if is_region else picture.objects).append(found)
            except Faulty as error:
                self.findings.file(error, self._name() + (f" on {picture.name}" if picture else ""))
                if picture:
                    picture.is_faulty |= error.fault.severity is not Severity.NOTE
                    picture.dropped += 1
        are_rare = len(self.bad_boxes) <= _RARE * len(records)
        for fault, milder, picture, example in self.bad_boxes:
            self.findings.add(milder if are_rare else fault, example)
            picture.is_faulty |= not are_rare
        if self.findings.count(faults.NO_MASK) and not self.masks_seen:
            self.findings.forget(faults.NO_MASK)
            self.findings.add(faults.NO_MASKS_AT_ALL)

    def _name(self) -> str:
        known = self.record.get("id")
        if self.source.label_format != "coco":
            return str(known)
        return f"annotations[{self.position}]" if known is None else f"annotation {known}"

    def _note(self, fault: Fault) -> None:
        self.findings.add(fault, self._name())

    def _doubt(self, fault: Fault, if_rare: Fault, picture: Picture, detail: str) -> None:
        example = f"{self._name()} on {picture.name} ({detail})"
        self.bad_boxes.append((fault, if_rare, picture, example))

    def _is_ignored_region(self) -> bool:
        is_export = self.source.label_format != "coco"
        return is_export and self.record["category_id"] == IGNORED_REGION_ID

    def _label(self) -> int | None:
        if self._is_ignored_region():
            return 0
        if (category := key_of(self.record.get("category_id"))) not in self.label_by_id:
            raise Faulty(faults.UNKNOWN_CATEGORY, f"category id {self.record.get('category_id')!r}")
        return self.label_by_id[category]

    def _read(self, picture: Picture) -> Object | None:
        if (label := self._label()) is None:
            return None
        is_crowd = self._is_crowd() or self._is_ignored_region()
        mask, corners = self._mask(picture)
        if isinstance(mask, list) and len(mask) > 1:
            mask = self._with_any_holes(mask, picture)
        box = self._box(picture, corners, is_crowd)
        found = Object(label, box, self._area(picture, box, mask), is_crowd, mask)
        inside = shapes.share_inside(box, picture.width, picture.height) if min(box[2:]) >= 1 else 1
        if inside and not found.is_learnable:
            self._note(faults.UNDER_A_PIXEL)
        elif inside < 0.5:
            if not inside:
                self._doubt(faults.BOX_OUTSIDE, faults.BOX_LEFT_OUT, picture, f"box {box}")
                picture.dropped += 1
                return None
            if shapes.is_wild(box, picture.width, picture.height):
                raise Faulty(faults.BOX_WILD, f"box {box}")
            self._note(faults.BOX_OVERHANGS)
        return found

    def _is_crowd(self) -> bool:
        raw = self.record.get("iscrowd")
        if raw is None:
            self._note(faults.NO_CROWD_FLAG)
            raw = 0
        flag = _FLAGS.get(raw if isinstance(raw, int | float) else str(raw).lower())
        if flag is None:
            raise Faulty(faults.BAD_CROWD_FLAG, f"{raw!r:.20}")
        is_ignored = self.record.get("ignore") in (1, "1")
        return is_ignored or (flag and not self.source.crowd_as_objects)

    def _mask(self, picture: Picture) -> tuple[shapes.Mask | None, shapes.Corners | None]:
        try:
            if not (raw := self.record.get("segmentation")):
                raise Faulty(faults.NO_MASK)
            mask_and_corners = self._shape(raw, picture)
        except Faulty:
            if self.source.masks:
                raise
            return None, None
        self.masks_seen = True
        return mask_and_corners

    def _shape(self, raw: object, picture: Picture) -> tuple[shapes.Mask, shapes.Corners]:
        try:
            return shapes.read_mask(raw, picture.width, picture.height, self._note)
        except Faulty as error:
            is_short = error.fault is faults.SHORT_POLYGON
            if not (is_short and (ring := shapes.as_rectangle(raw, self.record.get("bbox")))):
                raise
        self._note(faults.TWO_CORNERS)
        return shapes.read_mask(ring, picture.width, picture.height, self._note)

    def _with_any_holes(self, rings: list[list[float]], picture: Picture) -> shapes.Mask:
        """Only the stated area can tell whether a hole is meant."""
        size = picture.width, picture.height
        if not self.source.masks or (holed := with_holes(rings, *size)) is None:
            return rings
        cut, filled = mask_utils.area([holed, shapes.to_rle(rings, *size)]).tolist()
        is_meant = abs(self._stated_area() - cut) < (filled - cut) / 4
        self._note(faults.HOLE_CUT if is_meant else faults.HOLE_FILLED)
        return dict(holed) if is_meant else rings

    def _box(self, picture: Picture, corners: shapes.Corners | None, is_crowd: bool) -> list[float]:
        raw = self.record.get("bbox")
        if corners and (self.source.boxes_from_masks or not raw):
            if not raw:
                self._note(faults.BOX_FROM_MASK)
            return [corners[0], corners[1], corners[2] - corners[0], corners[3] - corners[1]]
        if raw is None and self.source.label_format != "coco":
            raise Faulty(faults.SHORT_POLYGON)
        box = shapes.read_box(raw, self._note)
        if not corners and (degrees := shapes.rotation_of(self.record)):
            self._note(faults.BOX_ROTATED)
            return shapes.rotated_bounds(box, degrees)
        if corners and not is_crowd and not self._fits(box, corners, picture):
            spans = f"x {corners[0]:g} to {corners[2]:g}, y {corners[1]:g} to {corners[3]:g}"
            if self.source.masks:
                detail = f"box {box}, mask from {spans}"
                self._doubt(faults.BOX_MISFITS, faults.BOX_DOUBTFUL, picture, detail)
            else:
                self._note(faults.BOX_DOUBTFUL)  # They may rightly cover hidden parts.
        return box

    def _fits(self, box: list[float], corners: shapes.Corners, picture: Picture) -> bool:
        size = picture.width, picture.height
        return shapes.box_fits(box, corners, *size) or shapes.box_fits(
            box, shapes.with_stray_rings(self.record["segmentation"], corners), *size
        )

    def _stated_area(self) -> float:
        """0 if there is none."""
        try:
            return area if 0 < (area := float(self.record["area"])) < math.inf else 0
        except (KeyError, TypeError, ValueError, OverflowError):
            return 0

    def _area(self, picture: Picture, box: list[float], mask: shapes.Mask | None) -> float:
        """It decides whether an object is scored as small, medium or large."""
        stated, of_box = self._stated_area(), box[2] * box[3]
        most = 1.1 * (box[2] + 2) * (box[3] + 2)
        if stated and (0.01 if mask is None else 0.3) * of_box <= stated <= most:
            return stated
        area = of_box
        if mask is not None:
            area = float(mask_utils.area(shapes.to_rle(mask, picture.width, picture.height)))
        if stated and abs(stated - area) <= max(16, area / 2 if stated < area else area / 10):
            return stated
        self._note(faults.WRONG_AREA if stated else faults.NO_AREA)
        return area
