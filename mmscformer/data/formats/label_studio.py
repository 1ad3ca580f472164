"""Label Studio's own JSON: a list of tasks, with coordinates in per cent of the upright image."""

import cmath
import json
import math
from functools import partial
from pathlib import Path
from typing import Any

from ..images import IMAGE_SUFFIXES
from ..layout import stem_and_suffix
from ..validation import BadSample
from . import export_issues
from .export import Entry, FilePerSplit
from .records import Records
from .shapes import ellipse_outline


class LabelStudio(FilePerSplit):
    title = "Label Studio JSON"
    suffixes = (".json",)

    @classmethod
    def parse(cls, root: Path, file: str) -> list[Entry] | None:
        try:
            tasks = json.loads((root / file).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise BadSample(export_issues.BAD_JSON, f"{file}: {error!s:.100}") from error
        if not (isinstance(tasks, list) and all(map(_is_task, tasks))):
            return None
        entries = []
        for number, task in enumerate(tasks, 1):
            location = f"{file} task {task.get('id', number)}"
            # A task that was skipped or not yet done is unlabelled, and not background.
            done = [entry for entry in task["annotations"] if not entry.get("was_cancelled")]
            if done:
                add_objects = partial(_add_regions, done, location)
                entries.append(Entry(location, _image_of(task["data"]), add_objects))
        return entries


def _is_task(task: object) -> bool:
    return (
        isinstance(task, dict)
        and isinstance(task.get("data"), dict)
        and isinstance(task.get("annotations"), list)
        and all(isinstance(annotation, dict) for annotation in task["annotations"])
    )


def _image_of(data: dict[str, Any]) -> str:
    """The project chooses the key. Local storage has the path after ``?d=``."""
    paths = (str(value).rpartition("?d=")[2].partition("?")[0] for value in data.values())
    return next((path for path in paths if stem_and_suffix(path)[1] in IMAGE_SUFFIXES), "")


def _add_regions(
    annotations: list[dict[str, Any]], location: str, records: Records, size: tuple[int, int]
) -> None:
    chosen = next((entry for entry in annotations if entry.get("ground_truth")), annotations[-1])
    if len(annotations) > 1:
        records.issues.add(export_issues.SEVERAL_ANNOTATIONS, location)
    x_scale, y_scale = size[0] / 100, size[1] / 100
    # A region is one result with its labels, or several results with the same id.
    regions: dict[object, dict[str, Any]] = {}
    for position, result in enumerate(chosen["result"]):
        regions.setdefault(result.get("id", position), {}).update(result.get("value", {}))
    for number, value in enumerate(regions.values(), 1):
        where = f"{location} region {number}"
        if "rle" in value:
            raise BadSample(export_issues.BRUSH_MASKS)
        if "points" not in value and "x" not in value:  # A choice or a relation.
            continue
        if "points" not in value and "height" not in value and "radiusX" not in value:
            records.issues.add(export_issues.NO_AREA_SHAPE, where)
            continue
        names = [name for key in value if key.endswith("labels") for name in value[key]]
        if len(set(names)) != 1:
            raise ValueError(f"a region with {len(set(names))} labels")
        degrees = value.get("rotation", 0)
        if "points" in value:
            ring = [v for x, y in value["points"] for v in (x * x_scale, y * y_scale)]
            records.add_object(where, names[0], segmentation=[ring])
        elif "radiusX" in value:
            x, y = value["x"] * x_scale, value["y"] * y_scale
            radii = value["radiusX"] * x_scale, value["radiusY"] * y_scale
            records.add_object(
                where, names[0], segmentation=[ellipse_outline(x, y, *radii, degrees)]
            )
        else:  # Label Studio rotates a box about its top left corner.
            diagonal = complex(value["width"] * x_scale, value["height"] * y_scale)
            corner = complex(value["x"] * x_scale, value["y"] * y_scale)
            start = corner + diagonal / 2 * (cmath.rect(1, math.radians(degrees)) - 1)
            box = [start.real, start.imag, diagonal.real, diagonal.imag]
            records.add_box(where, names[0], box, degrees)
