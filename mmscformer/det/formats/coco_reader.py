"""The one reader of COCO files, behind training, scoring, ``init`` and ``check-data``."""

import gc
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from pycocotools import mask as mask_utils

from ...data.findings import Fault, Faulty, Findings, Severity
from ...data.holdout import Holdout, in_part
from ...data.progress import with_progress
from . import coco_faults as faults
from . import coco_shapes as shapes
from .coco_categories import Categories, Key, key_of, read_categories
from .coco_patterns import check_as_a_whole
from .coco_pictures import Object, Picture, read_pictures

_RARE = 0.01  # Published sets have a few bad boxes. More than this share is a faulty export.
_FLAGS = {0: False, 1: True, "0": False, "1": True, "false": False, "true": True}


@dataclass(frozen=True)
class CocoSource:
    """A COCO file, and how to read it. docs/data.md explains the options."""

    ann_file: str
    images: str | None
    classes: Sequence[str] | None = None
    masks: bool = True
    boxes_from_masks: bool = False
    crowd_as_objects: bool = False
    ignore_exif: bool = False
    skip_other_classes: bool = False
    skip_bad: bool = False
    holdout: Holdout | None = None


class Coco(NamedTuple):
    """A file's contents. Use them only if ``findings`` has no errors."""

    classes: list[str]
    category_ids: list[Key | None]  # The file's id for each class that it has.
    pictures: list[Picture]
    findings: Findings


def read_coco(source: CocoSource, decode: bool = False) -> Coco:
    """Read, repair and check a file, without changing it. ``decode`` reads every picture whole."""
    findings = Findings(source.ann_file, source.skip_bad)
    decode = decode or source.skip_bad  # Or a picture that is broken inside would be kept.
    with no_cycle_collection():
        try:
            contents = _load(source)
        except Faulty as error:
            findings.add(error.fault, error.detail)
            return Coco(list(source.classes or []), [], [], findings)
        records = contents["annotations"]
        uses = Counter(key_of(each.get("category_id")) for each in records if type(each) is dict)
        categories = read_categories(
            contents["categories"], uses, source.classes, source.skip_other_classes, findings
        )
        by_id = read_pictures(
            contents["images"], source.images, source.ignore_exif, decode, findings
        )
        _AnnotationReader(source, categories, by_id, findings).read_all(records)

    pictures = [picture for picture in by_id.values() if not picture.is_faulty]
    check_as_a_whole(pictures, categories.classes, findings)
    if len({type(picture.id) for picture in pictures}) > 1:  # pycocotools sorts them.
        for picture in pictures:
            picture.id = str(picture.id)
    id_by_label = {label: key for key, label in reversed(categories.label_by_id.items())}
    ids = [id_by_label.get(label) for label in range(len(categories.classes))]
    return Coco(categories.classes, ids, held_out_part(pictures, source.holdout), findings)


@contextmanager
def no_cycle_collection() -> Iterator[None]:
    """Millions of new lists would set the collector off again and again, to find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _load(source: CocoSource) -> dict[str, list[Any]]:
    if source.images is not None and not Path(source.images).is_dir():
        raise Faulty(faults.NO_FILE, f"{source.images} is no folder")
    try:
        contents = json.loads(Path(source.ann_file).read_bytes())
    except OSError as error:
        raise Faulty(faults.NO_FILE, error.strerror or "") from error
    except RecursionError as error:
        raise Faulty(faults.TOO_DEEP) from error
    except UnicodeDecodeError as error:
        raise Faulty(faults.NOT_UNICODE, f"at byte {error.start}") from error
    except ValueError as error:
        raise Faulty(faults.NOT_JSON, str(error)) from error
    if not isinstance(contents, dict):
        raise Faulty(faults.NOT_COCO, f"it holds a {type(contents).__name__}, not an object")
    if contents.get("annotations") is None:  # As in a test set without labels.
        contents["annotations"] = []
    for name in ("images", "categories", "annotations"):
        if not isinstance(contents.get(name), list):
            raise Faulty(faults.NOT_COCO, f"it has no list {name!r}")
    return contents


class _AnnotationReader:
    """Turns annotation records into objects on their pictures."""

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
                    picture.objects.append(found)
            except Faulty as error:
                self.findings.file(error, self._name() + (f" on {picture.name}" if picture else ""))
                if picture and error.fault.severity is not Severity.NOTE:
                    picture.is_faulty = True
        are_rare = len(self.bad_boxes) <= _RARE * len(records)
        for fault, milder, picture, example in self.bad_boxes:
            self.findings.add(milder if are_rare else fault, example)
            picture.is_faulty |= not are_rare
        if self.findings.count(faults.NO_MASK) and not self.masks_seen:
            self.findings.forget(faults.NO_MASK)
            self.findings.add(faults.NO_MASKS_AT_ALL)

    def _name(self) -> str:
        known = self.record.get("id")
        return f"annotations[{self.position}]" if known is None else f"annotation {known}"

    def _note(self, fault: Fault) -> None:
        self.findings.add(fault, self._name())

    def _doubt(self, fault: Fault, if_rare: Fault, picture: Picture, detail: str) -> None:
        example = f"{self._name()} on {picture.name} ({detail})"
        self.bad_boxes.append((fault, if_rare, picture, example))

    def _read(self, picture: Picture) -> Object | None:
        category = key_of(self.record.get("category_id"))
        if category not in self.label_by_id:
            raise Faulty(faults.UNKNOWN_CATEGORY, f"category id {self.record.get('category_id')!r}")
        if (label := self.label_by_id[category]) is None:
            return None
        is_crowd = self._is_crowd()
        mask, corners = self._mask(picture)
        box = self._box(picture, corners, is_crowd)
        found = Object(label, box, self._area(picture, box, mask), is_crowd, mask)
        if not found.is_learnable:
            self._note(faults.UNDER_A_PIXEL)
        elif (inside := shapes.share_inside(box, picture.width, picture.height)) < 0.5:
            if not inside:
                self._doubt(faults.BOX_OUTSIDE, faults.BOX_LEFT_OUT, picture, f"box {box}")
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
            mask_and_corners = shapes.read_mask(raw, picture.width, picture.height, self._note)
        except Faulty:
            if self.source.masks:
                raise
            return None, None
        self.masks_seen = True
        return mask_and_corners

    def _box(self, picture: Picture, corners: shapes.Corners | None, is_crowd: bool) -> list[float]:
        raw = self.record.get("bbox")
        if corners and (self.source.boxes_from_masks or not raw):
            if not raw:
                self._note(faults.BOX_FROM_MASK)
            return [corners[0], corners[1], corners[2] - corners[0], corners[3] - corners[1]]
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

    def _area(self, picture: Picture, box: list[float], mask: shapes.Mask | None) -> float:
        try:
            if 0 < (area := float(self.record["area"])) < math.inf:
                return area
        except (KeyError, TypeError, ValueError, OverflowError):
            pass
        self._note(faults.NO_AREA)
        if mask is None:
            return box[2] * box[3]
        return float(mask_utils.area(shapes.to_rle(mask, picture.width, picture.height)))


def held_out_part(pictures: list[Picture], holdout: Holdout | None) -> list[Picture]:
    """Pictures with and without objects are split apart, so that both parts get objects."""
    if holdout is None:
        return pictures
    kept = set()
    for has_objects in (True, False):
        group = [picture for picture in pictures if bool(picture.objects) == has_objects]
        chosen = compress(group, in_part([picture.name for picture in group], holdout))
        kept |= {picture.id for picture in chosen}
    return [picture for picture in pictures if picture.id in kept]


def require_objects(coco: Coco) -> None:
    """File an error if there is nothing to learn from or to score, and no reason on file yet."""
    if not coco.findings.errors and not any(picture.objects for picture in coco.pictures):
        classes = f"classes {coco.classes!r:.200}"
        coco.findings.add(faults.NO_OBJECTS, f"{len(coco.pictures)} usable pictures, {classes}")
