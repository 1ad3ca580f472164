"""LabelMe and X-AnyLabeling: one JSON file per image."""

import base64
import io
import json
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...console import with_progress
from ...data import rle
from ...data.images import open_image, read_header
from ...data.layout import Tree, by_split
from ...data.validation import BadSample, IssueLog
from ...text import normalize_name
from . import export_issues
from .pairing import ImageFinder, note_unlabelled
from .records import Records
from .shapes import Mask, read_mask, to_rle

_SHAPES_WITHOUT_AREA = ("line", "linestrip", "point", "points")
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)
Size = tuple[int, int]


def parse(path: Path) -> dict[str, Any] | None:
    """Return a LabelMe file's contents, or None if it is some other JSON file."""
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadSample(export_issues.BAD_JSON, f"{error!s:.100}") from error
    is_labelme = isinstance(contents, dict) and ("shapes" in contents or "imagePath" in contents)
    return contents if is_labelme else None


class LabelMe:
    def __init__(self, tree: Tree, export: Path, issues: IssueLog) -> None:
        self.tree, self.issues = tree, issues
        self.files = tree.ending_in(".json")

    @cached_property
    def splits(self) -> dict[str, list[str]]:
        splits = by_split(self.files)
        for name in splits.pop("", ()):
            self.issues.add(export_issues.IN_NO_SPLIT, name)
        return splits

    def read(self, split: str, classes: Sequence[str] | None, ignore_exif: bool) -> Records:
        records = Records(self.issues)
        finder = ImageFinder(self.tree)
        for file in with_progress(self.splits[split], "Reading labels"):
            try:
                contents = parse(self.tree.root / file)
                if contents is None:
                    continue
                shapes = contents.get("shapes") or []
                if not isinstance(shapes, list):
                    raise BadSample(export_issues.BAD_JSON, "`shapes` is not a list")
                image = finder.find(file, contents.get("imagePath"))
                size = read_header(self.tree.root / image).size(ignore_exif)
            except BadSample as error:
                self.issues.add_error(error, file)
                continue
            records.add_image(image, (contents.get("imageWidth"), contents.get("imageHeight")))
            self._add_shapes(records, file, shapes, size)
        used = (record["file_name"] for record in records.images)
        note_unlabelled(self.tree, used, self.files, self.issues)
        return records

    def _add_shapes(self, records: Records, file: str, shapes: list[Any], size: Size) -> None:
        """Add a file's objects. Shapes with the same label and group_id form one object."""
        objects: dict[tuple[str, str], tuple[str, list[Mask]]] = {}
        for number, shape in enumerate(shapes, 1):
            location = f"{file} shape {number}"
            try:
                name = normalize_name(shape["label"] if shape["label"] is not None else "")
                if not name:
                    raise ValueError("no label")
                if shape.get("shape_type") in _SHAPES_WITHOUT_AREA:
                    self.issues.add(export_issues.NO_AREA_SHAPE, location)
                elif name not in ("_background_", "__background__"):
                    group = location if shape.get("group_id") is None else str(shape["group_id"])
                    mask = _shape_to_mask(shape, size)
                    objects.setdefault((name, group), (location, []))[1].append(mask)
            except (BadSample, ArithmeticError, LookupError, TypeError, ValueError) as error:
                detail = f"no {error}" if isinstance(error, KeyError) else f"{error!s:.80}"
                records.reject_image(BadSample(export_issues.BAD_SHAPE, detail), location)
        for (name, _), (location, parts) in objects.items():
            try:
                records.add_object(location, name, segmentation=_merge_parts(parts, size))
            except BadSample as error:
                records.reject_image(error, location)


def _shape_to_mask(shape: dict[str, Any], size: Size) -> Mask:
    points = [(float(x), float(y)) for x, y in shape["points"]]
    shape_type = shape.get("shape_type") or "polygon"
    if shape_type == "mask":
        return _paste_mask(shape["mask"], points[0], size)
    if shape_type == "circle":
        outline = complex(*points[0]) + math.dist(*points) * _UNIT_CIRCLE
        points = [(float(point.real), float(point.imag)) for point in outline]
    elif shape_type == "rectangle" and len(points) == 2:
        (x1, y1), (x2, y2) = points
        points = [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]
    elif shape_type not in (
        "polygon",
        "rectangle",
        "rotation",
        "oriented_rectangle",
        "quadrilateral",
    ):
        raise ValueError(f"unknown shape type {shape_type!r}")
    return [[value for point in points for value in point]]


def _paste_mask(encoded: str, corner: tuple[float, float], size: Size) -> Mask:
    """Return a full-size RLE mask from a base64 image whose top left is at ``corner``."""
    with open_image(io.BytesIO(base64.b64decode(encoded))) as image:
        rows, columns = np.nonzero(np.asarray(image.convert("L")))
    rows, columns = rows + int(corner[1]), columns + int(corner[0])
    is_inside = (rows >= 0) & (rows < size[1]) & (columns >= 0) & (columns < size[0])
    mask = np.zeros(size[::-1], bool)
    mask[rows[is_inside], columns[is_inside]] = True
    return dict(rle.encode(mask))


def _merge_parts(parts: list[Mask], size: Size) -> object:
    if all(isinstance(part, list) for part in parts):
        return [ring for part in parts for ring in part]
    masks = (read_mask(part, *size, lambda issue: None)[0] for part in parts)
    return [to_rle(mask, *size) for mask in masks]
