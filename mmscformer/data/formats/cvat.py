"""CVAT's own XML for images: one file, with an <image> element for each image."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from ..layout import split_of
from ..validation import BadSample
from . import export_issues
from .export import Entry, FilePerSplit
from .records import Records
from .shapes import (
    Mask,
    check_mask_shape,
    ellipse_outline,
    merge_group,
    paste_window,
    rectangle_outline,
)
from .voc import parse_xml

_SHAPES_WITHOUT_AREA = ("polyline", "points", "skeleton", "cuboid")


class Cvat(FilePerSplit):
    title = "CVAT XML"
    suffixes = (".xml",)

    @classmethod
    def is_format_of(cls, root: Path, file: str) -> bool:
        return bool(_image_elements(root, file))

    def parse(self, file: str) -> list[Entry]:
        entries = []
        for image in _image_elements(self.tree.root, file):
            name = image.get("name", "")
            location = f"{file} image {image.get('id', name)}"
            add_objects = partial(_add_shapes, image, location)
            size = image.get("width"), image.get("height")
            split = split_of(image.get("subset", ""))
            # An image may be in several of a project's tasks, and be labelled in only one.
            has_objects = any(shape.tag != "tag" for shape in image)
            entries.append(Entry(location, name, add_objects, size, split, int(has_objects)))
        return entries


def _image_elements(root: Path, file: str) -> list[Element]:
    contents = parse_xml(root / file)
    if contents.tag != "annotations":
        return []
    if contents.find("track") is not None:
        raise BadSample(export_issues.CVAT_TRACKS, file)
    return contents.findall("image")


def _add_shapes(image: Element, location: str, records: Records, size: tuple[int, int]) -> None:
    """Shapes with the same label and group_id form one object."""
    objects: dict[tuple[str, str], list[Element]] = defaultdict(list)
    for number, shape in enumerate(image, 1):
        where = f"{location} shape {number}"
        group = shape.get("group_id", "0")
        if shape.tag in _SHAPES_WITHOUT_AREA:
            records.issues.add(export_issues.NO_AREA_SHAPE, where)
        elif shape.tag != "tag":  # That labels the whole image.
            where = where if group == "0" else f"{location} group {group}"
            objects[where, shape.attrib["label"]].append(shape)
    for (where, label), shapes in objects.items():
        boxes = [_box(shape) for shape in shapes if shape.tag == "box"]
        outlines = [_mask(shape, size) for shape in shapes if shape.tag != "box"]
        rings = [rectangle_outline(*box) for box in boxes]
        if outlines:
            segmentation = merge_group(outlines, [[ring] for ring in rings], size)
            records.add_object(where, label, segmentation=segmentation)
        elif len(boxes) == 1:
            records.add_box(where, label, *boxes[0])
        else:
            corners = np.reshape(rings, (-1, 2))
            records.add_box(where, label, [*corners.min(0).tolist(), *np.ptp(corners, 0).tolist()])


def _box(shape: Element) -> tuple[list[float], float]:
    """Return [x, y, width, height], and its rotation about its centre in degrees."""
    x1, y1, x2, y2 = (float(shape.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
    return [x1, y1, x2 - x1, y2 - y1], float(shape.get("rotation", 0))


def _mask(shape: Element, size: tuple[int, int]) -> Mask:
    fields = shape.attrib
    if shape.tag == "polygon":
        return [[float(value) for value in fields["points"].replace(";", ",").split(",")]]
    if shape.tag == "ellipse":
        x, y, rx, ry = (float(fields[key]) for key in ("cx", "cy", "rx", "ry"))
        return [ellipse_outline(x, y, rx, ry, float(fields.get("rotation", 0)))]
    if shape.tag != "mask":
        raise ValueError(f"unknown shape <{shape.tag}>")
    left, top, width, height = (int(fields[key]) for key in ("left", "top", "width", "height"))
    check_mask_shape((width, height), size)
    runs = [int(run) for run in fields["rle"].split(",")]  # By rows, starting with the background.
    if min(runs) < 0 or sum(runs) != width * height:
        raise ValueError("run lengths for another size")
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return paste_window(pixels, left, top, size)
