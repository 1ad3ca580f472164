"""Polygons with one ring inside another, which COCO fills and some tools mean as a hole."""

from functools import reduce
from itertools import permutations

from pycocotools import mask as mask_utils

from ...data.rle import Rle, run_lengths, with_text_counts

_MOST_RINGS = 200


def _bounds(ring: list[float]) -> tuple[float, float, float, float]:
    return min(ring[::2]), min(ring[1::2]), -max(ring[::2]), -max(ring[1::2])


def _either_alone(first: Rle, second: Rle) -> Rle:
    runs = run_lengths(with_text_counts(mask_utils.merge([first, second], True))["counts"]).tolist()
    inverted = {"size": first["size"], "counts": [0, *runs] if runs[0] else runs[1:]}
    not_both = mask_utils.frPyObjects(inverted, *first["size"])
    return mask_utils.merge([mask_utils.merge([first, second]), not_both], True)


def with_holes(rings: list[list[float]], width: int, height: int) -> Rle | None:
    """The mask with each inner ring cut out. None if no ring lies inside another."""
    if not 1 < len(rings) <= _MOST_RINGS:
        return None
    bounds = list(map(_bounds, rings))
    nested = [
        (inner, outer)
        for inner, outer in permutations(range(len(rings)), 2)
        if all(a >= b for a, b in zip(bounds[inner], bounds[outer], strict=True))
        and bounds[inner] != bounds[outer]
    ]
    masks = mask_utils.frPyObjects(rings, height, width) if nested else []
    for inner, outer in nested:
        if mask_utils.iou([masks[inner]], [masks[outer]], [True])[0, 0] > 0.95:
            return with_text_counts(reduce(_either_alone, masks))
    return None
