"""Predicts on a large image in overlapping tiles, and merges the results."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..data import rle
from ..data.predictions import Detection, ObjectRecord, Prediction
from ..streams import batched, ordered_map

MIN_TILE_SIZE = 32
_MIN_OVERLAP = 0.2  # Between neighbouring tiles, as a fraction of their side.
_MATCH_FRACTION = 0.5  # Two pieces match if they overlap by this fraction of the smaller one.
_EDGE_MARGIN = 0.01  # A box is cut off if it is this near a tile's edge, as a fraction of the side.


class Span(NamedTuple):
    """A tile's extent along one axis. It owns the part that is nearest to its own centre."""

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
    count = math.ceil((length - side) / (side * (1 - _MIN_OVERLAP))) + 1
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    borders = [0, *((a + side + b) // 2 for a, b in itertools.pairwise(starts)), length]
    return [Span(start, start + side, *borders[i : i + 2]) for i, start in enumerate(starts)]


def make_tiles(image: np.ndarray, side: int) -> list[Tile]:
    height, width = image.shape[:2]
    return [Tile(*spans) for spans in itertools.product(_spans(height, side), _spans(width, side))]


def predict_tiles(
    predict: Callable[[Sequence[np.ndarray]], list[Prediction]],
    image: np.ndarray,
    tiles: Iterator[Tile],
    batch_size: int,
    streams: int = 1,
) -> Iterator[tuple[Tile, Prediction]]:
    def predict_batch(batch: list[Tile]) -> Iterator[tuple[Tile, Prediction]]:
        corners = (tile.corners for tile in batch)
        crops = [np.ascontiguousarray(image[y1:y2, x1:x2]) for x1, y1, x2, y2 in corners]
        return zip(batch, predict(crops), strict=True)

    for pairs in ordered_map(predict_batch, batched(tiles, batch_size), streams):
        yield from pairs


def merge_labels(results: Iterator[tuple[Tile, Prediction]], size: Sequence[int]) -> np.ndarray:
    """Return the image's label map. A pixel's label comes from the tile with the most context."""
    labels = np.empty(size, np.uint8)
    for tile, prediction in results:
        assert prediction.labels is not None
        in_image = tuple(slice(span.own_start, span.own_end) for span in tile)
        in_tile = tuple(
            slice(span.own_start - span.start, span.own_end - span.start) for span in tile
        )
        labels[in_image] = prediction.labels[in_tile]
    return labels


@dataclass(eq=False)
class _Candidate:
    """One tile's detection of an object."""

    tile: Tile
    record: ObjectRecord  # In the tile's coordinates.
    box: np.ndarray  # In the image's coordinates.
    is_cut: bool  # The tile's edge may have cut it off.
    group: list["_Candidate"]  # All candidates for the same object, including this one.

    @cached_property
    def window(self) -> tuple[np.ndarray, np.ndarray]:
        """The mask's bounds in the image, and its pixels there."""
        (rows, columns), pixels = rle.decode_window(self.record["segmentation"])
        bounds = np.array([columns.start, rows.start, columns.stop, rows.stop])
        return bounds + self.tile.corners[:2] * 2, pixels

    def pixels_in(self, region: np.ndarray) -> np.ndarray:
        """Return the mask's pixels in a region that lies within its bounds."""
        bounds, pixels = self.window
        x1, y1, x2, y2 = np.maximum(region - bounds[[0, 1, 0, 1]], 0).astype(int)
        return pixels[y1:y2, x1:x2]


class _TileDetections(NamedTuple):
    corners: np.ndarray
    interior: np.ndarray  # A box that reaches outside this may continue in another tile.
    candidates: list[_Candidate]


def _is_inside(box: np.ndarray, outer: np.ndarray) -> bool:
    return bool((box[:2] >= outer[:2]).all() and (box[2:] <= outer[2:]).all())


def _areas(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(-1)


def _intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    starts, ends = np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])
    return np.concatenate([starts, ends], -1)


def _tile_detections(tile: Tile, prediction: Prediction, size: tuple[int, int]) -> _TileDetections:
    corners = np.array(tile.corners, float)
    inwards = np.array([1, 1, -1, -1])
    margin = max(2, _EDGE_MARGIN * max(prediction.width, prediction.height))
    is_border = corners == (0, 0, size[1], size[0])
    interior = np.where(is_border, -np.inf * inwards, corners + margin * inwards)
    candidates = []
    for record in prediction.objects:
        x, y, width, height = record["bbox"]
        box = np.array([x, y, x + width, y + height]) + corners[[0, 1, 0, 1]]
        candidate = _Candidate(tile, record, box, not _is_inside(box, interior), [])
        candidate.group.append(candidate)
        candidates.append(candidate)
    return _TileDetections(corners, interior, candidates)


def _matches(
    first: _TileDetections, second: _TileDetections
) -> Iterator[tuple[float, _Candidate, _Candidate]]:
    """Yield the IoU and the pair, for candidates that match where the two tiles overlap."""
    shared = _intersection(first.corners, second.corners)
    a, b = (
        _intersection(np.reshape([candidate.box for candidate in candidates], (-1, 4)), shared)
        for candidates in (first.candidates, second.candidates)
    )
    box_overlaps = _areas(_intersection(a[:, None], b))
    for i, j in np.argwhere(box_overlaps):
        one, other = first.candidates[i], second.candidates[j]
        if one.record["category_id"] != other.record["category_id"]:
            continue
        overlap, *areas = box_overlaps[i, j], _areas(a[i]), _areas(b[j])
        if "segmentation" in one.record:  # The boxes of slanted objects overlap, but not they.
            regions = [_intersection(piece.window[0], shared) for piece in (one, other)]
            both = _intersection(*regions)
            mask_areas = [one.pixels_in(regions[0]).sum(), other.pixels_in(regions[1]).sum()]
            if any(mask_areas):
                areas = mask_areas
                overlap = _areas(both) and (one.pixels_in(both) & other.pixels_in(both)).sum()
        if overlap and overlap >= _MATCH_FRACTION * min(areas):
            yield overlap / (sum(areas) - overlap), one, other


def merge_detections(
    results: Iterable[tuple[Tile, Prediction]], size: tuple[int, int]
) -> tuple[list[Detection], bool]:
    """Return the detections in an image of (height, width), and whether the model gives masks."""
    tiles = []
    has_masks = False
    for tile, prediction in results:
        tiles.append(_tile_detections(tile, prediction, size))
        has_masks = prediction.labels is not None
    all_corners = np.array([tile.corners for tile in tiles])
    neighbours = [
        np.flatnonzero(_areas(_intersection(all_corners, corners))) for corners in all_corners
    ]
    matches = [
        match
        for i, near in enumerate(neighbours)
        for j in near[near > i]
        for match in _matches(tiles[i], tiles[j])
    ]
    for _, one, other in sorted(matches, key=lambda match: -match[0]):
        # Never merge two candidates from one tile: its own NMS has already told them apart.
        if {member.tile for member in one.group}.isdisjoint(member.tile for member in other.group):
            joining = other.group
            one.group += joining
            for member in joining:
                member.group = one.group
    detections = []
    for tile_detections, near in zip(tiles, neighbours, strict=True):
        for candidate in tile_detections.candidates:
            # Drop a fragment if another tile saw its whole area and found no such object there.
            is_fragment = all(
                member.is_cut and any(_is_inside(member.box, tiles[j].interior) for j in near)
                for member in candidate.group
            )
            if candidate is candidate.group[0] and not is_fragment:
                detections.append(_merge_group(candidate.group, size))
    return detections, has_masks


def _merge_group(group: Sequence[_Candidate], size: tuple[int, int]) -> Detection:
    """Return the best candidate that shows the whole object, or else the union of them all."""
    boxes = np.array([member.box for member in group])
    box = np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])
    min_area = _MATCH_FRACTION * _areas(box)
    whole = [member for member in group if not member.is_cut and _areas(member.box) >= min_area]
    best = max(whole or group, key=lambda member: member.record["score"])
    if whole:
        group = [best]
        box = best.box
    mask = _merge_masks(group, size) if "segmentation" in best.record else None
    return Detection(best.record["category_id"], box.tolist(), mask, best.record["score"])


def _merge_masks(group: Sequence[_Candidate], size: tuple[int, int]) -> rle.Rle:
    windows = [member.window for member in group]
    masks = [rle.encode_window(pixels, top, left, size) for (left, top, *_), pixels in windows]
    return masks[0] if len(masks) == 1 else rle.union(masks)


def needs_tiles(long_side: int, trained_tile: int) -> bool:
    """Return whether a model that was trained on tiles of this size, if any, gets an image so."""
    return 0 < 2 * trained_tile < long_side
