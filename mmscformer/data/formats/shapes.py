"""Parses and checks one annotation's box and mask, in whichever form a tool wrote them."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import permutations
from typing import Any, cast

import numpy as np
from pycocotools import mask as mask_utils

from ..rle import Rle, encode_window, from_pycocotools, run_lengths
from ..validation import BadSample, Issue
from . import coco_issues

Note = Callable[[Issue], None]  # Logs a repair that was made to the annotation.
Mask = list[list[float]] | dict[str, Any]  # Polygon rings, or RLE.
Corners = tuple[float, float, float, float]  # x1, y1, x2, y2
# pycocotools allocates by a polygon's extent, so a huge coordinate could exhaust the memory.
_MAX_IMAGE_SIDES_AWAY = 10
_MAX_POINTS = 100_000  # In one object's polygons.
_MAX_OUTLINE = 5_000_000  # Their length, in pixels.
_MAX_RINGS = 200


def _finite_numbers(values: list[Any], note: Note) -> list[float]:
    """Return the values as numbers. Raise ValueError or TypeError unless all are finite numbers."""
    try:
        total = sum(values)
    except TypeError:
        values = [float(value) for value in values]
        total = sum(values)
        note(coco_issues.TEXT_NUMBERS)
    if not math.isfinite(total):
        raise ValueError
    return values


def read_box(raw: object, note: Note) -> list[float]:
    """Return [x, y, width, height]."""
    try:
        x, y, width, height = box = _finite_numbers(raw if type(raw) is list else [], note)
    except (TypeError, ValueError, OverflowError):
        raise BadSample(coco_issues.BAD_BOX, f"{raw!r:.60}") from None
    if width < 0 or height < 0:
        note(coco_issues.BOX_BACKWARDS)
        return [min(x, x + width), min(y, y + height), abs(width), abs(height)]
    return box


def cvat_rotation(record: dict[str, Any]) -> float:
    """Return CVAT's rotation of a box about its centre, in degrees, or 0 if it has none."""
    attributes = record.get("attributes")
    degrees = attributes.get("rotation") if type(attributes) is dict else None
    return degrees % 180 if isinstance(degrees, int | float) and abs(degrees) <= 360 else 0


def rotated_bounds(box: list[float], degrees: float) -> list[float]:
    """Return the axis-aligned box around a rotated one."""
    x, y, width, height = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    new_width, new_height = width * cos + height * sin, width * sin + height * cos
    return [x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height]


def read_mask(raw: object, width: int, height: int, note: Note) -> tuple[Mask, Corners]:
    """Return a mask in a form that pycocotools reads correctly, and the corners that bound it."""
    try:
        if type(raw) is dict:
            return _read_rle(raw, width, height)
        if type(raw) is not list:
            raise ValueError("neither polygons nor RLE")
        if type(raw[0]) is dict:
            parts = [to_rle(_read_rle(part, width, height)[0], width, height) for part in raw]
            merged = mask_utils.merge(parts)
            return _read_rle({**merged, "counts": merged["counts"].decode()}, width, height)
        return _read_polygons(raw, width, height, note)
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise BadSample(coco_issues.BAD_MASK, f"{error!s:.80}" or "not finite") from None


def _is_point(item: object) -> bool:
    return type(item) is list and len(item) == 2 and type(item[0]) is not list


def _read_polygons(raw: list[Any], width: int, height: int, note: Note) -> tuple[Mask, Corners]:
    is_flat_ring = type(raw[0]) is not list
    if is_flat_ring or (len(raw[0]) == 2 and len(raw) > 1 and all(map(_is_point, raw))):
        note(coco_issues.POLYGON_RESHAPED)
        raw = [raw]
    rings = []
    has_stray = False
    for ring in raw:
        if type(ring) is not list:
            raise ValueError("a ring is not a list")
        if ring and type(ring[0]) is list:
            note(coco_issues.POLYGON_RESHAPED)
            ring = [value for x, y in ring for value in (x, y)]
        if len(ring) < 6:
            has_stray = True
        elif len(ring) % 2:
            raise ValueError("an odd number of coordinates")
        else:
            rings.append(_finite_numbers(ring, note))
    if not rings:
        raise BadSample(coco_issues.SHORT_POLYGON if any(raw) else coco_issues.NO_MASK)
    if has_stray:
        note(coco_issues.STRAY_RING)
    flat = rings[0] if len(rings) == 1 else [value for ring in rings for value in ring]
    xs, ys = sorted(flat[::2]), sorted(flat[1::2])  # Quicker than a min and a max.
    corners = xs[0], ys[0], xs[-1], ys[-1]
    if max(-corners[0], -corners[1], *corners[2:]) > _MAX_IMAGE_SIDES_AWAY * max(width, height):
        raise ValueError("a point far outside the image")
    if len(xs) > _MAX_POINTS:
        raise ValueError(f"{len(xs):,} points, where the limit is {_MAX_POINTS:,}")
    # pycocotools allocates about 100 bytes for each pixel of the outline.
    could_be_long = len(xs) * (xs[-1] - xs[0] + ys[-1] - ys[0]) > _MAX_OUTLINE
    if could_be_long and np.abs(np.diff(np.reshape(flat, (-1, 2)), axis=0)).sum() > _MAX_OUTLINE:
        raise ValueError(f"an outline of over {_MAX_OUTLINE:,} pixels")
    return rings, corners


def as_rectangle(raw: object, box: object) -> list[list[float]] | None:
    """Return the box as a polygon if ``raw`` is two opposite corners of it, and else None."""
    try:
        x1, y1, x2, y2 = np.array(raw, float).reshape(4).tolist()
        spanned = [min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)]
        matches_box = np.abs(np.array(box, float).reshape(4) - spanned).max() <= 1.5
    except (TypeError, ValueError, OverflowError):
        return None
    return [[x1, y1, x2, y1, x2, y2, x1, y2]] if matches_box and min(spanned[2:]) >= 1 else None


def include_stray_rings(raw: object, corners: Corners) -> Corners:
    """Return a mask's corners, widened to include the rings that were too short to keep."""
    rings = [ring for ring in raw if type(ring) is list] if type(raw) is list else []
    flat = [value for ring in rings if len(ring) in (2, 4) for value in ring]
    if not all(isinstance(value, int | float) for value in flat):
        return corners
    xs, ys = [*corners[::2], *flat[::2]], [*corners[1::2], *flat[1::2]]
    return min(xs), min(ys), max(xs), max(ys)


def fraction_inside(box: list[float], width: int, height: int) -> float:
    x, y, box_width, box_height = box
    inside_width = min(x + box_width, width) - max(x, 0)
    inside_height = min(y + box_height, height) - max(y, 0)
    return max(inside_width, 0) / box_width * max(inside_height, 0) / box_height


def is_far_outside(box: list[float], width: int, height: int) -> bool:
    reach = max(-box[0], -box[1], box[0] + box[2], box[1] + box[3])
    return reach > _MAX_IMAGE_SIDES_AWAY * max(width, height)


def _read_rle(raw: dict[str, Any], width: int, height: int) -> tuple[Mask, Corners]:
    if "size" in raw and [int(float(side)) for side in raw["size"]] != [height, width]:
        raise ValueError(f"size {raw['size']} is not the image's [{height}, {width}]")
    counts = raw["counts"]
    if type(counts) is str:
        runs = run_lengths(counts)
        shortest, total = runs.min(), runs.sum()
    else:
        counts = [int(count) for count in counts]
        shortest, total = min(counts), sum(counts)
    if shortest < 0 or total != width * height:
        raise ValueError(f"runs that cover {total} of {width * height} pixels")
    mask = {"counts": counts, "size": [height, width]}
    x, y, box_width, box_height = mask_utils.toBbox(to_rle(mask, width, height)).tolist()
    return mask, (x, y, x + box_width, y + box_height)


def to_rle(mask: Mask, width: int, height: int) -> Rle:
    """Return the mask as the compressed RLE that pycocotools' functions take."""
    if isinstance(mask, list):
        return from_pycocotools(mask_utils.merge(mask_utils.frPyObjects(mask, height, width)))
    if isinstance(mask["counts"], list):
        return from_pycocotools(mask_utils.frPyObjects(mask, height, width))
    return cast(Rle, mask)


def box_fits(box: list[float], corners: Corners, width: int, height: int) -> bool:
    """Return whether a box contains its mask's bounds, within 10%, and is at most 4x their area."""
    x, y, box_width, box_height = box
    left, top, right, bottom = corners
    if abs(x - left) + abs(y - top) + abs(x + box_width - right) + abs(y + box_height - bottom) < 2:
        return True
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    slack_x, slack_y = max(2, (right - left) / 10), max(2, (bottom - top) / 10)
    return (
        max(x - left, right - x - box_width) <= slack_x
        and max(y - top, bottom - y - box_height) <= slack_y
        and box_width * box_height <= 4 * (right - left + 4) * (bottom - top + 4)
    )


def _signed_bounds(ring: list[float]) -> tuple[float, float, float, float]:
    """Return (x1, y1, -x2, -y2), so that all four are larger for a ring inside this one."""
    return min(ring[::2]), min(ring[1::2]), -max(ring[::2]), -max(ring[1::2])


def _xor(first: Rle, second: Rle) -> Rle:
    runs = run_lengths(from_pycocotools(mask_utils.merge([first, second], True))["counts"]).tolist()
    inverted = {"size": first["size"], "counts": [0, *runs] if runs[0] else runs[1:]}
    not_both = mask_utils.frPyObjects(inverted, *first["size"])
    return mask_utils.merge([mask_utils.merge([first, second]), not_both], True)


def cut_holes(rings: list[list[float]], width: int, height: int) -> Rle | None:
    """Return the mask with every inner ring cut out, or None if no ring lies inside another."""
    if not 1 < len(rings) <= _MAX_RINGS:
        return None
    bounds = list(map(_signed_bounds, rings))
    nested = [
        (inner, outer)
        for inner, outer in permutations(range(len(rings)), 2)
        if all(a >= b for a, b in zip(bounds[inner], bounds[outer], strict=True))
        and bounds[inner] != bounds[outer]
    ]
    masks = mask_utils.frPyObjects(rings, height, width) if nested else []
    for inner, outer in nested:
        if mask_utils.iou([masks[inner]], [masks[outer]], [True])[0, 0] > 0.95:
            return from_pycocotools(reduce(_xor, masks))
    return None


def ellipse_outline(
    x: float, y: float, x_radius: float, y_radius: float, degrees: float = 0
) -> list[float]:
    """Return a ring of 64 points around the centre (x, y)."""
    circle = np.exp(2j * np.pi * np.arange(64) / 64)
    ellipse = x_radius * circle.real + 1j * y_radius * circle.imag
    outline = complex(x, y) + ellipse * np.exp(1j * math.radians(degrees))
    return [float(value) for point in outline for value in (point.real, point.imag)]


def check_mask_shape(mask_size: tuple[int, int], image_size: tuple[int, int]) -> None:
    """Refuse a mask of an impossible size, or far larger than its image, before it is decoded."""
    if min(mask_size) < 1:
        raise ValueError("a mask of {}x{}".format(*mask_size))
    if any(mask > 2 * image for mask, image in zip(mask_size, image_size, strict=True)):
        raise ValueError("a mask of {}x{}, over twice the image's side".format(*mask_size))


def paste_window(pixels: np.ndarray, left: int, top: int, size: tuple[int, int]) -> Mask:
    """Return the RLE of an image of (width, height) that has ``pixels`` at (left, top)."""
    width, height = size
    inside = pixels[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)]
    return dict(encode_window(inside, max(0, top), max(0, left), (height, width)))


def rectangle_outline(box: list[float], degrees: float = 0) -> list[float]:
    """Return the ring of [x, y, width, height], rotated about its centre."""
    x, y, width, height = box
    if not degrees:
        return [x, y, x + width, y, x + width, y + height, x, y + height]
    offsets = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2
    upright = width * offsets.real + 1j * height * offsets.imag
    outline = complex(x + width / 2, y + height / 2) + upright * np.exp(1j * math.radians(degrees))
    return [float(value) for point in outline for value in (point.real, point.imag)]


def merge_group(outlines: list[Mask], rectangles: list[Mask], size: tuple[int, int]) -> object:
    """Return the ``segmentation`` of one object that was drawn as a group of shapes.

    A rectangle that covers any of an outline is the box around it, and so no part of the mask.
    """
    parts = list(outlines)
    for rectangle in rectangles:
        area = _checked_rle(rectangle, size) if outlines else None
        overlaps = (
            mask_utils.area(mask_utils.merge([area, _checked_rle(outline, size)], True))
            for outline in outlines
        )
        if not any(overlaps):
            parts.append(rectangle)
    if all(isinstance(part, list) for part in parts):
        return [ring for part in parts for ring in part]
    return [_checked_rle(part, size) for part in parts]


def _checked_rle(mask: Mask, size: tuple[int, int]) -> Rle:
    return to_rle(read_mask(mask, *size, lambda issue: None)[0], *size)
