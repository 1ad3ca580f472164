"""Label Studio's own JSON: a list of tasks, with coordinates in per cent of the upright image."""

import base64
import cmath
import io
import json
import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..images import IMAGE_SUFFIXES, open_image
from ..layout import stem_and_suffix
from ..pairing import stem_of, upload_aliases
from ..validation import BadSample
from . import export_issues
from .export import Entry, FilePerSplit
from .records import Records
from .shapes import Mask, ellipse_outline, paste_window

Json = dict[str, Any]
Size = tuple[int, int]
Slot = tuple[str, int]  # A key of a task's data, and the position in its list if it has one.
# Results that say something about an image or a region, and mark no object themselves.
_REMARKS = (
    *("choices", "taxonomy", "textarea", "rating", "number", "datetime"),
    *("relation", "pairwise", "ranker"),
)


class LabelStudio(FilePerSplit):
    title = "Label Studio JSON"
    suffixes = (".json",)

    @classmethod
    def is_format_of(cls, root: Path, file: str) -> bool:
        return any(map(_annotations_of, _read_tasks(root, file)))

    def parse(self, file: str) -> list[Entry]:
        """Return an entry for each annotation of each image."""
        tasks = _read_tasks(self.tree.root, file)
        locations = [f"{file} task {task.get('id', n)}" for n, task in enumerate(tasks, 1)]
        drawn_on = set()
        tasks_with_objects = set()
        for location, task in zip(locations, tasks, strict=True):
            for annotation in _annotations_of(task):
                for result in _results_of(annotation):
                    if result.get("type") not in _REMARKS:
                        drawn_on.add(str(result.get("to_name")))
                        tasks_with_objects.add(location)
        entries = []
        for location, task in zip(locations, tasks, strict=True):
            images = _images_of(task["data"], drawn_on)
            for annotation in _annotations_of(task):
                # An image may be in several tasks, and be labelled in only one.
                priority = (
                    2 if annotation.get("ground_truth") else int(location in tasks_with_objects)
                )
                for slot, image in images.items():
                    add_objects = partial(_add_regions, annotation, slot, list(images), location)
                    entries.append(Entry(location, image, add_objects, priority=priority))
        return entries


def _read_tasks(root: Path, file: str) -> list[Json]:
    """Return a file's tasks. Any other JSON file has none."""
    try:
        tasks = json.loads((root / file).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadSample(export_issues.BAD_JSON, f"{file}: {error!s:.100}") from error
    return tasks if isinstance(tasks, list) and all(map(_is_task, tasks)) else []


def _is_task(task: object) -> bool:
    return (
        isinstance(task, dict)
        and isinstance(task.get("data"), dict)
        and isinstance(task.get("annotations"), list)
        and all(isinstance(annotation, dict) for annotation in task["annotations"])
    )


def _annotations_of(task: Json) -> list[Json]:
    """A task that was skipped or not yet done has none. It is unlabelled, and not background."""
    return [entry for entry in task["annotations"] if not entry.get("was_cancelled")]


def _results_of(annotation: Json) -> list[Json]:
    """Return the well-formed results. Reading the annotation reports any others."""
    results = annotation.get("result")
    return [r for r in results if isinstance(r, dict)] if isinstance(results, list) else []


def _images_of(data: Json, drawn_on: set[str]) -> dict[Slot, str]:
    """Return a task's images. The project chooses their keys, and may show some only for help."""
    images = {}
    for key, value in data.items():
        for position, address in enumerate(value if isinstance(value, list) else [value]):
            path = str(address).rpartition("?d=")[2]  # That is where local storage has it.
            path = path.partition("?")[0]
            if stem_and_suffix(path)[1] in IMAGE_SUFFIXES:
                images[key, position] = path
    labelled = {slot: path for slot, path in images.items() if slot[0] in drawn_on}
    names = {upload_aliases(stem_of(path))[0] for path in images.values()}
    if not labelled and len(names) == 1 and all(position == 0 for _, position in images):
        return dict([next(iter(images.items()))])  # One image, as its address and by its name.
    return labelled or images or {("", 0): ""}


def _slot_of(result: Json, slots: list[Slot]) -> Slot:
    """Return which of a task's images a result was drawn on."""
    if len(slots) == 1:
        return slots[0]
    keys = {key for key, _ in slots}
    key = keys.pop() if len(keys) == 1 else result.get("to_name")
    slot = str(key), result.get("item_index") or 0
    if slot not in slots:
        raise BadSample(export_issues.UNCLEAR_IMAGE, f"to_name is {key!r:.40}")
    return slot


def _add_regions(
    annotation: Json, slot: Slot, slots: list[Slot], location: str, records: Records, size: Size
) -> None:
    """Add the objects that an annotation has on one of its task's images."""
    # A region is one result with its labels, or several results with the same id.
    regions: dict[object, Json] = defaultdict(dict)
    for position, result in enumerate(annotation["result"]):
        if result.get("type") not in _REMARKS and _slot_of(result, slots) == slot:
            region = regions[result.get("id", position)]
            region.update(result["value"], type=result.get("type"))
    for number, region in enumerate(regions.values(), 1):
        _add_region(region, f"{location} region {number}", records, size)


def _add_region(region: Json, location: str, records: Records, size: Size) -> None:
    is_point = "x" in region and not region.keys() & {"height", "radiusX"}
    is_line = "vertices" in region and not region.get("closed")
    if is_point or is_line:
        records.issues.add(export_issues.NO_AREA_SHAPE, location)
        return
    if "rle" in region:
        raise BadSample(export_issues.BRUSH_MASKS)
    if not region.keys() & {"x", "points", "vertices", "imageDataURL"}:
        raise BadSample(export_issues.UNREAD_RESULT, f"{region['type']!s:.40}")
    names = {name for key in region if key.endswith("labels") for name in region[key]}
    if len(names) != 1:
        raise ValueError(f"a region with {len(names)} labels")
    if "height" in region and "x" in region:
        records.add_box(location, names.pop(), *_box(region, size))
    else:
        records.add_object(location, names.pop(), segmentation=_mask(region, size))


def _box(region: Json, size: Size) -> tuple[list[float], float]:
    """Return a box, and its rotation about its centre. Label Studio rotates about a corner."""
    x_scale, y_scale = size[0] / 100, size[1] / 100
    degrees = region.get("rotation", 0)
    diagonal = complex(region["width"] * x_scale, region["height"] * y_scale)
    corner = complex(region["x"] * x_scale, region["y"] * y_scale)
    start = corner + diagonal / 2 * (cmath.rect(1, math.radians(degrees)) - 1)
    return [start.real, start.imag, diagonal.real, diagonal.imag], degrees


def _mask(region: Json, size: Size) -> Mask:
    x_scale, y_scale = size[0] / 100, size[1] / 100
    if "imageDataURL" in region:
        return _bitmask(region["imageDataURL"], size)
    if "radiusX" in region:
        centre = region["x"] * x_scale, region["y"] * y_scale
        radii = region["radiusX"] * x_scale, region["radiusY"] * y_scale
        return [ellipse_outline(*centre, *radii, region.get("rotation", 0))]
    points = _vector_points(region["vertices"]) if "vertices" in region else region["points"]
    return [[value for x, y in points for value in (x * x_scale, y * y_scale)]]


def _vector_points(vertices: list[Json]) -> list[tuple[float, float]]:
    """Return the corners of a closed Vector, if it is a plain polygon."""
    for position, vertex in enumerate(vertices):
        follows_on = vertex.get("prevPointId") in (None, vertices[position - 1].get("id"))
        if vertex.get("isBezier") or not follows_on:
            raise BadSample(export_issues.UNREAD_RESULT, "a Vector with curves or branches")
    return [(vertex["x"], vertex["y"]) for vertex in vertices]


def _bitmask(data_url: str, size: Size) -> Mask:
    """Decode a PNG of the image's size, in which the object is opaque."""
    encoded = base64.b64decode(data_url.partition(",")[2])
    with open_image(io.BytesIO(encoded)) as image:
        is_usable = image.size == size and image.mode in ("RGBA", "LA")
        alpha = np.asarray(image.getchannel("A")) if is_usable else None
    if alpha is None:
        raise ValueError("a bitmask of another size than its image, or without transparency")
    return paste_window(alpha > 0, 0, 0, size)
