"""What ``init`` decides from the data for every task: splits, flips and scale."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ...data import bit_depth
from ...data.bit_depth import Levels
from ...data.splits import Holdout, describe_overlap, in_split
from ...errors import ConfigError
from ...text import format_list

_SIDE = re.compile(
    "left|right|lefty|righty|(left|right)(hand|arm|leg|foot|eye|ear|lung|kidney|turn|lane|side).*"
    "|(turn|keep|go)(left|right)|(north|south)?(east|west)(bound)?|(counter|anti)?clockwise|ccw"
    "|starboard|lhs|rhs|mirrored|links|linke[rs]?|rechts|rechte[rs]?|gauche|droite?"
    "|izquierd[ao]|derech[ao]|sinistr[ao]|destr[ao]|esquerd[ao]|direit[ao]|(лев|прав)(ый|ая|ое|о)"  # noqa: RUF001
    "|.*(左|右|왼|오른|←|→).*"
)
_PAIRS = (("l", "r"), ("lt", "rt"), ("lh", "rh"), ("lv", "rv"), ("fl", "fr"))
LostShares = Callable[[float], np.ndarray]  # From a zoom to each class's share that is too thin.
_MOST = 0.4
_THINNEST_REGION = 1.5  # Pixels, as the model sees them.
_LONGEST_SIDE = 4096  # Validation and prediction still take a whole image.
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 1000


class Sample(NamedTuple):
    """An image, of whichever task."""

    name: str
    path: str
    labels: Collection[int]  # Those that it teaches.
    levels: Levels | None
    kind: int = 0  # As its dataset gives to ``in_split``.


def plan_holdouts(samples: Sequence[Sample], seed: int) -> list[Holdout | None]:
    """For training and validation. Copies stay together, and every class keeps an image.

    Where that leaves nothing to hold out, both are None.
    """
    names, paths, _, _, kinds = zip(*samples, strict=True)
    parts = _holdouts(sum(bool(each.labels) for each in samples), seed)
    extra = Holdout(**parts[0], copies_together=True)
    while True:
        pairs = list(zip(samples, in_split(names, extra, paths, kinds), strict=True))
        held_out = [each for each, trains in pairs if not trains and each.labels]
        learnt = {label for each, trains in pairs if trains for label in each.labels}
        needed = []
        for each in held_out:
            if not learnt.issuperset(each.labels):
                needed.append(each.name)
                learnt.update(each.labels)
        if not held_out:
            return [None, None]
        if not needed:
            return [extra | part for part in parts]
        extra["always_train"] = [*extra.get("always_train", ()), *needed]


def _holdouts(images: int, seed: int) -> list[Holdout]:
    """The ``holdout`` of the training and of the validation set."""
    if images < 2:
        raise ConfigError("One labelled image cannot be split for validation. Label more.")
    share = float(f"{min(_HELD_OUT_SHARE, _MOST_HELD_OUT / images):.2g}")
    return [Holdout(part=part, share=share, seed=seed) for part in ("train", "val")]


def split_notes(
    classes: Sequence[str], train: Sequence[Sample], val: Sequence[Sample], is_held_out: bool
) -> list[str]:
    notes = []
    for samples, words in (
        (train, "no training image, which cannot be learnt"),
        (val, "no validation image, which the score says nothing about"),
    ):
        counts = Counter(label for each in samples for label in each.labels)
        if absent := [name for label, name in enumerate(classes) if not counts[label]]:
            notes.append(f"Classes with {words}: {format_list(map(repr, absent), 10)}.")
    if not is_held_out:
        notes += filter(None, [describe_overlap([s.path for s in train], [s.path for s in val])])
    elif train == val:
        notes.append(
            "No image can be held out: they are copies of one photo, or each is the only one of "
            "a class. So validation uses the training images, and its score says nothing about "
            "new ones. Label more."
        )
    return notes


def plan_white(train: Sequence[Sample], val: Sequence[Sample]) -> tuple[dict[str, int], list[str]]:
    """The datasets' ``white``, which holds every 16-bit image of both, and any notes on it."""
    samples = [*train, *val]
    if (white := bit_depth.white_for(each.levels for each in samples)) is None:
        return {}, []
    notes = []
    whites = [bit_depth.white_for(each.levels for each in part) for part in (train, val)]
    if None not in whites and whites[0] != whites[1]:
        notes.append(
            f"The 16-bit training images fit into 0 to {whites[0]}, and the validation images "
            f"into 0 to {whites[1]}. Both are read with white={white}, so the one looks darker. If "
            "they come from different sensors, rescale them."
        )
    elif dark := [each.name for each in samples if bit_depth.is_nearly_black(each.levels, white)]:
        fault = bit_depth.NEARLY_BLACK
        notes.append(f"With white={white}, {fault.summary}: {format_list(dark)}. {fault.remedy}")
    return {"white": white}, notes


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return set(re.split(r"[\s\d_\-./,:()]+", spaced.casefold()))


def _why_not(classes: Sequence[str]) -> str | None:
    words = {name: _words(name) for name in classes}
    every = set().union(*words.values())
    sides = {word for pair in _PAIRS if every.issuperset(pair) for word in pair}
    sides |= set(filter(_SIDE.fullmatch, every))
    characters = [name for name in classes if re.fullmatch(r"\w|\d+", name)]
    if len(characters) >= max(5, len(classes) / 2):
        return "the classes look like letters or numbers"
    if sided := [name for name in classes if words[name] & sides]:
        return f"the names suggest sides ({format_list(map(repr, sided))})"
    return None


def choose_flip(classes: Sequence[str], wanted: bool | None) -> tuple[bool, str]:
    """Whether to flip, and that in words."""
    if wanted is not None:
        return wanted, f"images are {'' if wanted else 'not '}mirrored in training, as asked"
    if reason := _why_not(classes):
        return False, f"images are not mirrored in training, as {reason}; --flip overrides"
    return True, "images are mirrored in training; give --no-flip if left and right matter"


def zoom_that_keeps(lost: LostShares, zoom: float, long_side: float) -> float:
    """``zoom``, or if that loses a class, one with detail to spare, up to the full size."""
    most = min(1, _LONGEST_SIDE / long_side)
    if zoom >= most or lost(zoom).max() <= _MOST:
        return zoom
    while (zoom := min(most, 2 * zoom)) < most and lost(zoom / 2).max() > _MOST:
        pass
    return zoom


def lost_classes(lost: LostShares, zoom: float, classes: Sequence[str]) -> str:
    """For a message; empty if there are none."""
    names = [name for name, share in zip(classes, lost(zoom), strict=True) if share > _MOST]
    return format_list(map(repr, names), 5) if names else ""


def thin_regions(maps: Callable[[], Sequence[tuple[np.ndarray, float]]], count: int) -> LostShares:
    """``maps`` gives label maps, each with the factor that fits it to the typical size."""

    def lost(zoom: float) -> np.ndarray:
        pixels = np.zeros((2, 256))
        for labels, fit in maps():
            side = max(1, round(_THINNEST_REGION / (zoom * fit)))
            kernel, mirrored = np.ones((side, side), np.uint8), ((side - 1) // 2,) * 2
            is_inside = cv2.erode(labels, kernel) == cv2.dilate(labels, kernel)
            is_thick = cv2.dilate(is_inside.view(np.uint8), kernel, anchor=mirrored).view(bool)
            pixels += [
                np.bincount(each, minlength=256) for each in (labels[~is_thick], labels.ravel())
            ]
        return (pixels[0] / np.maximum(pixels[1], 1))[:count]

    return lost


def typical_size(sizes: Sequence[tuple[int, int]]) -> tuple[float, float]:
    """The median long side and the median short side."""
    short, long = np.median(np.sort(sizes, axis=1), axis=0).tolist()
    return long, short


def under_one_root(*paths: str) -> tuple[str, list[str]]:
    """The folder that holds all the paths, and each one from there."""
    root = os.path.commonpath([Path(path).parent for path in paths])
    return root, [Path(path).relative_to(root).as_posix() for path in paths]
