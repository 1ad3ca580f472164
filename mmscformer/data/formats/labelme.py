"""LabelMe and X-AnyLabeling: one JSON file per image."""

import base64
import io
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from ...fileio import write_json
from ...text import normalize_name
from ..images import open_image
from ..predictions import Prediction
from ..validation import BadSample
from . import export_issues
from .export import FilePerImage
from .records import Records
from .shapes import Mask, check_mask_shape, ellipse_outline, merge_group, paste_window
from .writing import Writer, shapes_of

_SHAPES_WITHOUT_AREA = ("line", "linestrip", "point", "points")
_RECTANGLES = ("rectangle", "rotation", "oriented_rectangle")
_MAX_PARSED_BLINDLY = 2**24  # Bytes.
Size = tuple[int, int]


def parse(path: Path) -> dict[str, Any] | None:
    """Return a LabelMe file's contents, or None if it is some other JSON file."""
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadSample(export_issues.BAD_JSON, f"{error!s:.100}") from error
    is_labelme = isinstance(contents, dict) and ("shapes" in contents or "imagePath" in contents)
    return contents if is_labelme else None


class LabelMe(FilePerImage):
    title = "LabelMe"
    suffix = ".json"

    @classmethod
    def stated_image(cls, path: Path) -> str | None:
        with path.open("rb") as file:  # A COCO file may take seconds to parse.
            if path.stat().st_size > _MAX_PARSED_BLINDLY and b'"shapes"' not in file.read(2**16):
                return None
        contents = parse(path)
        return None if contents is None else str(contents.get("imagePath") or "")

    def add_labels(self, records: Records, image: str) -> None:
        file = self.pairs.label_of[image]
        try:
            contents = parse(self.tree.root / file)
            if contents is None:
                return
            shapes = contents.get("shapes") or []
            if not isinstance(shapes, list):
                raise BadSample(export_issues.BAD_JSON, "`shapes` is not a list")
        except BadSample as error:
            self.issues.add_error(error, file)
            return
        stated_size = contents.get("imageWidth"), contents.get("imageHeight")
        size = records.add_image_file(self.tree.root, image, self.source.ignore_exif, stated_size)
        if size:
            self._add_shapes(records, file, shapes, size)

    def _add_shapes(self, records: Records, file: str, shapes: list[Any], size: Size) -> None:
        """Add a file's objects. Shapes with the same label and group_id form one object."""
        # By name and group: the first shape's location, the outlines and the rectangles.
        objects: dict[tuple[str, str], tuple[str, list[Mask], list[Mask]]] = {}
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
                    _, outlines, rectangles = objects.setdefault((name, group), (location, [], []))
                    is_rectangle = shape.get("shape_type") in _RECTANGLES
                    (rectangles if is_rectangle else outlines).append(mask)
            except (BadSample, ArithmeticError, LookupError, TypeError, ValueError) as error:
                detail = f"no {error}" if isinstance(error, KeyError) else f"{error!s:.80}"
                records.reject_image(BadSample(export_issues.BAD_SHAPE, detail), location)
        for (name, _), (location, outlines, rectangles) in objects.items():
            try:
                segmentation = merge_group(outlines, rectangles, size)
                records.add_object(location, name, segmentation=segmentation)
            except BadSample as error:
                records.reject_image(error, location)


def _shape_to_mask(shape: dict[str, Any], size: Size) -> Mask:
    points = [(float(x), float(y)) for x, y in shape["points"]]
    shape_type = shape.get("shape_type") or "polygon"
    if shape_type == "mask":
        encoded = base64.b64decode(shape["mask"])
        with open_image(io.BytesIO(encoded)) as image:
            mask_size = image.size
        check_mask_shape(mask_size, size)
        with open_image(io.BytesIO(encoded)) as image:
            pixels = np.asarray(image.convert("L")) > 0
        return paste_window(pixels, int(points[0][0]), int(points[0][1]), size)
    if shape_type == "circle":
        radius = math.dist(*points)
        return [ellipse_outline(*points[0], radius, radius)]
    if shape_type == "rectangle" and len(points) == 2:
        (x1, y1), (x2, y2) = points
        points = [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]
    elif shape_type not in ("polygon", "quadrilateral", *_RECTANGLES):
        raise ValueError(f"unknown shape type {shape_type!r}")
    return [[value for point in points for value in point]]


class LabelMeWriter(Writer):
    image_folder = "images"
    outputs = ("images", "labels.txt")

    def add_labels(self, image: Path, prediction: Prediction) -> None:
        shapes = []
        for number, shape in enumerate(shapes_of(prediction), 1):
            outlines = [ring.tolist() for ring in shape.rings]
            for points in outlines or [[shape.corners[:2], shape.corners[2:]]]:
                shapes.append(
                    dict(
                        label=self.classes[shape.label],
                        points=points,
                        group_id=number if len(outlines) > 1 else None,
                        shape_type="polygon" if outlines else "rectangle",
                        flags={},
                    )
                )
        contents = dict(version="5.0.0", flags={}, shapes=shapes, imagePath=image.name)
        size = dict(imageHeight=prediction.height, imageWidth=prediction.width)
        write_json(image.with_suffix(".json"), dict(contents, imageData=None, **size))

    def finish(self) -> None:
        self.write("labels.txt", "".join(f"{name}\n" for name in self.classes))
