"""Pascal VOC: one XML file per image."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from ..drawing import class_colour
from ..predictions import Prediction
from ..validation import BadSample
from . import export_issues
from .export import FilePerImage
from .records import Records
from .writing import Writer, shapes_of

_BASIC_LIST = re.compile(r"(.*/|)imagesets/(main/)?(train|trainval|val|valid|test)\.txt")


def parse_xml(path: Path) -> Element:
    try:
        return ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise BadSample(export_issues.BAD_XML, str(error)) from error


class Voc(FilePerImage):
    title = "Pascal VOC"
    suffix = ".xml"

    @classmethod
    def stated_image(cls, path: Path) -> str | None:
        root = parse_xml(path)
        return root.findtext("filename", "") if root.tag == "annotation" else None

    def is_basic_list(self, file: str) -> bool:
        return bool(_BASIC_LIST.fullmatch(file.lower()))

    def add_labels(self, records: Records, image: str) -> None:
        file = self.pairs.label_of[image]
        try:
            root = parse_xml(self.tree.root / file)
            if root.tag != "annotation":
                raise BadSample(export_issues.BAD_XML, f"<{root.tag}>")
        except BadSample as error:
            self.issues.add_error(error, file)
            return
        records.add_image(image, (root.findtext("size/width"), root.findtext("size/height")))
        is_one_based = bool(re.match(r"The VOC\d{4} ", root.findtext("source/database") or ""))
        self.issues.add(export_issues.ONE_BASED if is_one_based else export_issues.ZERO_BASED)
        for number, element in enumerate(root.findall("object"), 1):
            location = f"{file} object {number}"
            try:
                self._add_object(records, location, element, is_one_based)
            except BadSample as error:
                records.reject_image(error, location)

    def _add_object(
        self, records: Records, location: str, element: Element, is_one_based: bool
    ) -> None:
        name = (element.findtext("name") or "").strip()
        if not name:
            raise BadSample(export_issues.BAD_OBJECT, "no name")
        box, degrees = _box_and_rotation(element, is_one_based)
        is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
        if is_difficult:
            self.issues.add(export_issues.DIFFICULT, location)
        # Roboflow writes masks as <polygon> with the children x1, y1, x2, y2 and so on.
        corners = {child.tag: child.text for child in element.findall("polygon/*")}
        try:
            numbers = range(1, len(corners) // 2 + 1)
            ring = [float(corners[f"{axis}{i}"] or "") for i in numbers for axis in "xy"]
        except (KeyError, ValueError):
            ring = []
        flags = dict(iscrowd=is_difficult, difficult=is_difficult)
        records.add_box(
            location, name, box, degrees, segmentation=[ring] if ring else None, **flags
        )


def _box_and_rotation(element: Element, is_one_based: bool) -> tuple[list[float], float]:
    """Return [x, y, width, height] before any rotation about its centre, and that in degrees."""
    if element.find("bndbox") is None and element.find("robndbox") is not None:  # roLabelImg
        x, y, width, height, angle = (
            _number(element, f"robndbox/{key}") for key in ("cx", "cy", "w", "h", "angle")
        )
        return [x - width / 2, y - height / 2, width, height], math.degrees(angle)
    x1, y1, x2, y2 = (_number(element, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax"))
    if is_one_based:
        x1, y1 = x1 - 1, y1 - 1
    rotation = element.find("attributes/attribute[name='rotation']")  # CVAT
    return [x1, y1, x2 - x1, y2 - y1], 0 if rotation is None else _number(rotation, "value")


def _number(element: Element, path: str) -> float:
    text = element.findtext(path)
    try:
        value = float(text or "")
        if math.isfinite(value):
            return value
    except ValueError:
        pass
    name = path.replace("/", "'s ")
    raise BadSample(export_issues.BAD_OBJECT, f"{name} is {text!r:.30}")


class VocWriter(Writer):
    """Writes a detector's boxes, or a segmentor's label maps, as CVAT imports them."""

    image_folder = "JPEGImages"
    outputs = ("JPEGImages", "Annotations", "SegmentationClass", "ImageSets", "labelmap.txt")

    def __init__(self, root: Path, classes: Sequence[str]) -> None:
        super().__init__(root, classes)
        self._stems: list[str] = []
        self._task = "Main"
        self._colours = [(0, 0, 0), *map(class_colour, range(1, len(classes)))]

    def add_labels(self, image: Path, prediction: Prediction) -> None:
        self._stems.append(image.stem)
        if prediction.task == "segmentor" and prediction.labels is not None:
            self._task = "Segmentation"
            pixels = np.array(self._colours, np.uint8)[prediction.labels]
            Image.fromarray(pixels).save(self.file(f"SegmentationClass/{image.stem}.png"))
            return
        size = dict(width=prediction.width, height=prediction.height, depth=3)
        root = _element(
            "annotation", dict(folder=self.image_folder, filename=image.name, size=size)
        )
        for shape in shapes_of(prediction, with_masks=False):
            box = dict(zip(("xmin", "ymin", "xmax", "ymax"), shape.corners, strict=True))
            fields = dict(name=self.classes[shape.label], truncated=0, difficult=0, bndbox=box)
            root.append(_element("object", fields))
        ElementTree.indent(root)
        self.write(f"Annotations/{image.stem}.xml", ElementTree.tostring(root, "unicode"))

    def finish(self) -> None:
        self.write(f"ImageSets/{self._task}/train.txt", "".join(f"{s}\n" for s in self._stems))
        lines = (
            "{}:{},{},{}::\n".format(name, *colour)
            for name, colour in zip(self.classes, self._colours, strict=True)
        )
        self.write("labelmap.txt", "".join(["# label:color_rgb:parts:actions\n", *lines]))


def _element(tag: str, contents: object) -> Element:
    element = Element(tag)
    if isinstance(contents, dict):
        element.extend([_element(*item) for item in contents.items()])
    else:
        element.text = str(contents)
    return element
