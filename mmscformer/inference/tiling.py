"""Predicts on a large image in overlapping tiles, and merges the results."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..data import rle
from ..data.predictions import Detection, ObjectRecord, Prediction
from .streams import batched, ordered_map

_OVERLAP = 0.2  # At least.
_SAME = 0.5  # Of the smaller of two boxes, as far as both tiles see them.
_NEAR_EDGE = 0.01  # Of a tile's side, and at least two pixels.


class Span(NamedTuple):
    """A tile along one axis, and the part of that which is nearer its middle than another's."""

    start: int
    end: int
    own_start: int
    own_end: int


class Tile(NamedTuple):
    rows: Span
    columns: Span

    @property
    def corners(self) -> tuple[int, int, int, int]:
        return self.columns.start, self.rows.start, self.columns.end, self.rows.end


def _spans(length: int, side: int) -> list[Span]:
    if length <= side:
        return [Span(0, length, 0, length)]
    count = math.ceil((length - side) / (side * (1 - _OVERLAP))) + 1
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    borders = [0, *((a + side + b) // 2 for a, b in itertools.pairwise(starts)), length]
    return [Span(start, start + side, *borders[i : i + 2]) for i, start in enumerate(starts)]


def tiles_of(image: np.ndarray, side: int) -> list[Tile]:
    height, width = image.shape[:2]
    return [Tile(*each) for each in itertools.product(_spans(height, side), _spans(width, side))]


def predicted_tiles(
    predict: Callable[[Sequence[np.ndarray]], list[Prediction]],
    image: np.ndarray,
    tiles: Iterator[Tile],
    batch_size: int,
    streams: int = 1,
) -> Iterator[tuple[Tile, Prediction]]:
    def predicted(some: list[Tile]) -> Iterator[tuple[Tile, Prediction]]:
        corners = (each.corners for each in some)
        parts = [np.ascontiguousarray(image[y1:y2, x1:x2]) for x1, y1, x2, y2 in corners]
        return zip(some, predict(parts), strict=True)

    for pairs in ordered_map(predicted, batched(tiles, batch_size), streams):
        yield from pairs


def joined_labels(predicted: Iterator[tuple[Tile, Prediction]], size: Sequence[int]) -> np.ndarray:
    """Each pixel's label is from the tile that saw the most around it."""
    labels = np.empty(size, np.uint8)
    for tile, prediction in predicted:
        assert prediction.labels is not None
        inside = tuple(
            slice(each.own_start - each.start, each.own_end - each.start) for each in tile
        )
        labels[tuple(slice(*each[2:]) for each in tile)] = prediction.labels[inside]
    return labels


@dataclass(eq=False)
class _Sighting:
    tile: Tile
    found: ObjectRecord  # In the tile's own pixels.
    box: np.ndarray
    is_cut: bool
    group: list["_Sighting"]


class _Seen(NamedTuple):
    corners: np.ndarray
    interior: np.ndarray  # A box that leaves this may go on in another tile.
    sightings: list[_Sighting]


def _is_inside(box: np.ndarray, outer: np.ndarray) -> bool:
    return bool((box[:2] >= outer[:2]).all() and (box[2:] <= outer[2:]).all())


def _areas(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(-1)


def _common(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    starts, ends = np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])
    return np.concatenate([starts, ends], -1)


def _seen(tile: Tile, prediction: Prediction, size: tuple[int, int]) -> _Seen:
    corners = np.array(tile.corners, float)
    inwards = np.array([1, 1, -1, -1])
    margin = max(2, _NEAR_EDGE * max(prediction.width, prediction.height))
    is_border = corners == (0, 0, size[1], size[0])
    interior = np.where(is_border, -np.inf * inwards, corners + margin * inwards)
    sightings = []
    for found in prediction.objects:
        x, y, width, height = found["bbox"]
        box = np.array([x, y, x + width, y + height]) + corners[[0, 1, 0, 1]]
        sightings.append(each := _Sighting(tile, found, box, not _is_inside(box, interior), []))
        each.group.append(each)
    return _Seen(corners, interior, sightings)


def _likely_pairs(first: _Seen, second: _Seen) -> Iterator[tuple[float, _Sighting, _Sighting]]:
    """One tile's objects are never paired: its own NMS has told them apart."""
    shared = _common(first.corners, second.corners)
    a, b = (
        _common(np.reshape([each.box for each in seen.sightings], (-1, 4)), shared)
        for seen in (first, second)
    )
    areas_a, areas_b, both = _areas(a)[:, None], _areas(b), _areas(_common(a[:, None], b))
    for i, j in np.argwhere((both > 0) & (both >= _SAME * np.minimum(areas_a, areas_b))):
        one, other = first.sightings[i], second.sightings[j]
        if one.found["category_id"] == other.found["category_id"]:
            yield both[i, j] / (areas_a[i, 0] + areas_b[j] - both[i, j]), one, other


def merged_objects(
    predicted: Iterable[tuple[Tile, Prediction]], size: tuple[int, int]
) -> tuple[list[Detection], bool]:
    """In the whole image of (height, width), and whether the model gives masks."""
    tiles, has_masks = [], False
    for tile, prediction in predicted:
        tiles.append(_seen(tile, prediction, size))
        has_masks = prediction.labels is not None
    corners = np.array([each.corners for each in tiles])
    neighbours = [np.flatnonzero(_areas(_common(corners, each))) for each in corners]
    pairs = [
        pair
        for i, near in enumerate(neighbours)
        for j in near[near > i]
        for pair in _likely_pairs(tiles[i], tiles[j])
    ]
    for _, one, other in sorted(pairs, key=lambda pair: -pair[0]):
        if {each.tile for each in one.group}.isdisjoint(each.tile for each in other.group):
            joining = other.group
            one.group += joining
            for each in joining:
                each.group = one.group
    objects = []
    for seen, near in zip(tiles, neighbours, strict=True):
        for each in seen.sightings:
            # Only a piece, in a place that another tile saw whole and took for something else.
            is_scrap = all(
                member.is_cut and any(_is_inside(member.box, tiles[j].interior) for j in near)
                for member in each.group
            )
            if each is each.group[0] and not is_scrap:
                objects.append(_one_object(each.group, size))
    return objects, has_masks


def _one_object(group: Sequence[_Sighting], size: tuple[int, int]) -> Detection:
    """The best view of the whole of it, or else its pieces together."""
    boxes = np.array([each.box for each in group])
    box = np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])
    whole = [each for each in group if not each.is_cut and _areas(each.box) >= _SAME * _areas(box)]
    best = max(whole or group, key=lambda each: each.found["score"])
    if whole:
        group, box = [best], best.box
    mask = _joined_mask(group, size) if "segmentation" in best.found else None
    return Detection(best.found["category_id"], box.tolist(), mask, best.found["score"])


def _joined_mask(group: Sequence[_Sighting], size: tuple[int, int]) -> rle.Rle:
    parts = []
    for each in group:
        (rows, columns), pixels = rle.decode_window(each.found["segmentation"])
        top, left = each.tile.rows.start + rows.start, each.tile.columns.start + columns.start
        parts.append(rle.encode_window(pixels, top, left, size))
    return parts[0] if len(parts) == 1 else rle.union(parts)
