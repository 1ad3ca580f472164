"""Predicts a large picture in overlapping tiles, a few at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..results.prediction import Prediction
from .streams import batches_of, in_order

_OVERLAP = 0.2  # At least.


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


def tiles_of(picture: np.ndarray, side: int) -> list[Tile]:
    height, width = picture.shape[:2]
    return [Tile(*each) for each in itertools.product(_spans(height, side), _spans(width, side))]


def predicted_tiles(
    predict: Callable[[Sequence[np.ndarray]], list[Prediction]],
    picture: np.ndarray,
    tiles: Iterator[Tile],
    batch_size: int,
    streams: int = 1,
) -> Iterator[tuple[Tile, Prediction]]:
    def predicted(some: list[Tile]) -> Iterator[tuple[Tile, Prediction]]:
        corners = (each.corners for each in some)
        parts = [np.ascontiguousarray(picture[y1:y2, x1:x2]) for x1, y1, x2, y2 in corners]
        return zip(some, predict(parts), strict=True)

    for pairs in in_order(predicted, batches_of(tiles, batch_size), streams):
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
