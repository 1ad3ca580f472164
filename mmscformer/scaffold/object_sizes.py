"""How large and how thin a detector's objects are, and what scaling does to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..det.formats.coco_pictures import Picture
from .fine_detail import lost_classes, zoom_that_keeps
from .planning import Budget

TOO_SMALL, _TOO_THIN = 4, 2  # Pixels across, as the model sees them.
_TOO_LONG = 20  # Times their width, so that no anchor fits them.


@dataclass(frozen=True)
class Measures:
    """Of each object, once its picture is fitted to the typical size."""

    sides: np.ndarray  # Width and height.
    thickness: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, pictures: Sequence[Picture], long: float, short: float) -> "Measures":
        rows = []
        for p in pictures[:: math.ceil(len(pictures) / 5000)]:
            fit = min(long / max(p.width, p.height), short / min(p.width, p.height))
            for each in p.trained_objects:
                width, height = each.box[2:]
                # A slanting line has a large box, and little in it.
                thickness = min(width, height, 1.5 * each.area / math.hypot(width, height))
                rows.append((width * fit, height * fit, thickness * fit, each.label))
        table = np.array(rows or [(long / 8, long / 8, long / 8, 0)])
        return cls(table[:, :2], table[:, 2], table[:, 3].astype(int))

    @property
    def sizes(self) -> np.ndarray:
        return np.sqrt(self.sides.prod(axis=1))

    @property
    def room(self) -> float:
        """The side of a crop that holds most of them whole."""
        return 1.25 * float(np.percentile(self.sides.max(axis=1), 90))

    def _shares(self, count: int, is_chosen: np.ndarray) -> np.ndarray:
        totals = np.bincount(self.labels, minlength=count)
        return np.bincount(self.labels, is_chosen, count) / np.maximum(totals, 1)

    def _lost(self, count: int, zoom: float) -> np.ndarray:
        is_lost = (self.sizes * zoom < TOO_SMALL) | (self.thickness * zoom < _TOO_THIN)
        return self._shares(count, is_lost)

    def keeping_detail(
        self, zoom: float, long: float, classes: Sequence[str], size: int | None, budget: Budget
    ) -> tuple[float, tuple[str, ...]]:
        """The zoom, raised if crops can then hold the objects, and what to say of that."""
        lost, notes = partial(self._lost, len(classes)), []
        larger = zoom if size else zoom_that_keeps(lost, zoom, long)
        if larger > zoom and self.room * larger <= budget.long_side:
            notes.append(
                f"Scaled to {long * zoom:.0f} pixels, {lost_classes(lost, zoom, classes)} would be "
                f"too small or thin to find. So pictures keep {long * larger:.0f} pixels, and "
                "training takes crops. That is slower; --size overrides it."
            )
            zoom = larger
        if names := lost_classes(lost, zoom, classes):
            notes.append(
                f"At this scale many objects of {names} are under {TOO_SMALL} pixels across or "
                f"{_TOO_THIN} thick, and will be missed. Raise --size, or cut the pictures "
                "into tiles."
            )
        is_long = self.sides.max(axis=1) > _TOO_LONG * self.sides.min(axis=1)
        if names := lost_classes(lambda _: self._shares(len(classes), is_long), zoom, classes):
            notes.append(
                f"Many objects of {names} are over {_TOO_LONG} times as long as they are wide. "
                "Boxes suit such thin shapes badly; `init semantic`, on masks, does better."
            )
        return zoom, tuple(notes)
