"""Finds the objects that no anchor matches, and adds anchors for the classes that need them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# mmdet's RPN trains on an object only if an anchor overlaps it by this IoU.
MATCHING_IOU = 0.3
_PLANNED_IOU = 0.4  # Leaves a margin for random resizing.
_MAX_UNMATCHED_FRACTION = 0.25
_MAX_ANCHORS = 20  # At each position.
_MIN_SCALE, _MAX_RATIO = 1, 20


class Anchors(NamedTuple):
    """An RPN's anchors. A scale is a multiple of the stride, and a ratio is height over width."""

    strides: Sequence[int]
    scales: list[float]
    ratios: list[float]

    def best_ious(self, sides: np.ndarray) -> np.ndarray:
        """Return the IoU of each (width, height) with its best anchor, at the usual offset."""
        best = np.zeros(len(sides))
        shapes = np.array([(s / r**0.5, s * r**0.5) for s in self.scales for r in self.ratios])
        for stride in self.strides:
            for shape in shapes * stride:
                # On average the nearest anchor's centre is a quarter of a stride away.
                overlap = np.minimum(np.minimum(sides, shape), (sides + shape) / 2 - stride / 4)
                area = overlap.clip(min=0).prod(axis=1)
                best = np.maximum(best, area / (sides.prod(axis=1) + shape.prod() - area))
        return best

    def with_scale_for(self, size: float) -> "Anchors":
        stride = min(self.strides, key=lambda stride: abs(np.log(size / stride / self.scales[0])))
        scale = round(max(size / stride, _MIN_SCALE), 1)
        return self._replace(scales=sorted({*self.scales, scale}))

    def with_ratio(self, ratio: float) -> "Anchors":
        ratio = round(min(max(ratio, 1 / _MAX_RATIO), _MAX_RATIO), 2)
        return self._replace(ratios=sorted({*self.ratios, ratio}))


def class_fractions(labels: np.ndarray, is_chosen: np.ndarray, num_classes: int = 0) -> np.ndarray:
    """Return the fraction of each class's objects that ``is_chosen`` marks."""
    totals = np.bincount(labels, minlength=num_classes)
    return np.bincount(labels, is_chosen, num_classes) / np.maximum(totals, 1)


def covering_every_class(anchors: Anchors, sides: np.ndarray, labels: np.ndarray) -> Anchors:
    """Add scales and ratios while a class has many unmatched objects, and more would match."""

    def shortfall(candidate: Anchors) -> float:
        ious = candidate.best_ious(sides)
        unmatched = [class_fractions(labels, ious < iou) for iou in (MATCHING_IOU, _PLANNED_IOU)]
        return float((np.array(unmatched) - _MAX_UNMATCHED_FRACTION).clip(min=0).sum())

    while shortfall(anchors):
        is_unmatched = anchors.best_ious(sides) < _PLANNED_IOU
        is_needy = class_fractions(labels, is_unmatched)[labels] > _MAX_UNMATCHED_FRACTION
        widths, heights = sides[is_unmatched & is_needy].T
        # Quartiles, since some of these objects may be too small and others too large.
        sizes = np.percentile(np.sqrt(widths * heights), [25, 50, 75], method="nearest").tolist()
        ratios = np.percentile(heights / widths, [25, 50, 75], method="nearest").tolist()
        candidates = [anchors.with_scale_for(size) for size in sizes]
        candidates += [a.with_ratio(ratio) for a in (anchors, *candidates) for ratio in ratios]
        affordable = [a for a in candidates if _count(a) <= _MAX_ANCHORS]
        best = min([anchors, *affordable], key=lambda a: (shortfall(a), _count(a)))
        if best == anchors:
            break
        anchors = best
    return anchors


def _count(anchors: Anchors) -> int:
    return len(anchors.scales) * len(anchors.ratios)
