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
from .shapes import Mask, check_mask_shape, ellipse_outline, merge_parts, paste_window
from .voc import parse_xml

_SHAPES_WITHOUT_AREA = ("polyline", "points", "skeleton", "cuboid")


class Cvat(FilePerSplit):
    title = "CVAT XML"
    suffixes = (".xml",)

    @classmethod
    def parse(cls, root: Path, file: str) -> list[Entry] | None:
        contents = parse_xml(root / file)
        if contents.tag != "annotations":
            return None
        if contents.find("track") is not None:
            raise BadSample(export_issues.CVAT_TRACKS, file)
        entries = []
        for image in contents.findall("image"):
            name, size = image.get("name", ""), (image.get("width"), image.get("height"))
            location = f"{file} image {image.get('id', name)}"
            split = split_of(image.get("subset", ""))
            entries.append(
                Entry(location, name, partial(_add_shapes, image, location), size, split)
            )
        return entries


def _add_shapes(image: Element, location: str, records: Records, size: tuple[int, int]) -> None:
    """Polygons and masks with the same label and group_id form one object."""
    objects: dict[tuple[str, str], list[Mask]] = defaultdict(list)
    for number, shape in enumerate(image, 1):
        where, fields = f"{location} shape {number}", shape.attrib
        if shape.tag in _SHAPES_WITHOUT_AREA:
            records.issues.add(export_issues.NO_AREA_SHAPE, where)
        elif shape.tag == "box":
            x1, y1, x2, y2 = (float(fields[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
            degrees = float(fields.get("rotation", 0))
            records.add_box(where, fields["label"], [x1, y1, x2 - x1, y2 - y1], degrees)
        elif shape.tag != "tag":  # That labels the whole image.
            group = fields.get("group_id", "0")
            key = where if group == "0" else f"{location} group {group}"
            objects[key, fields["label"]].append(_mask(shape, size))
    for (where, label), parts in objects.items():
        records.add_object(where, label, segmentation=merge_parts(parts, size))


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
    if sum(runs) != width * height:
        raise ValueError("run lengths for another size")
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return paste_window(pixels, left, top, size)
