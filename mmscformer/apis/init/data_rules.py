"""What ``init`` decides from the data for every task: the white level, flips and scale."""

import re
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from ...data import bit_depth
from ...text import format_list
from .validation_split import Sample

_SIDE_WORD = re.compile(
    "left|right|lefty|righty|(left|right)(hand|arm|leg|foot|eye|ear|lung|kidney|turn|lane|side).*"
    "|(turn|keep|go)(left|right)|(north|south)?(east|west)(bound)?|(counter|anti)?clockwise|ccw"
    "|starboard|lhs|rhs|mirrored|links|linke[rs]?|rechts|rechte[rs]?|gauche|droite?"
    "|izquierd[ao]|derech[ao]|sinistr[ao]|destr[ao]|esquerd[ao]|direit[ao]|(лев|прав)(ый|ая|ое|о)"  # noqa: RUF001
    "|.*(左|右|왼|오른|←|→).*"
)
_SIDE_ABBREVIATIONS = (("l", "r"), ("lt", "rt"), ("lh", "rh"), ("lv", "rv"), ("fl", "fr"))
_MAX_LOST_FRACTION = 0.4  # A class counts as lost if more of it is too small or thin to learn.
_MIN_THICKNESS = 1.5  # In pixels of the model's input.
_MAX_LONG_SIDE = 4096  # Training takes crops, but validation and prediction take whole images.

# Maps a scale factor to the fraction of each class that is too small or thin at that scale.
LostFractions = Callable[[float], np.ndarray]


def plan_white(train: Sequence[Sample], val: Sequence[Sample]) -> tuple[int | None, list[str]]:
    """Return the datasets' ``white`` setting, which fits both splits, and any notes on it."""
    samples = [*train, *val]
    white = bit_depth.fitting_white(sample.levels for sample in samples)
    if white is None:
        return None, []
    train_white = bit_depth.fitting_white(sample.levels for sample in train)
    val_white = bit_depth.fitting_white(sample.levels for sample in val)
    dark = [sample.name for sample in samples if bit_depth.is_nearly_black(sample.levels, white)]
    notes = []
    if train_white and val_white and train_white != val_white:
        notes.append(
            f"The 16-bit training images fit into 0 to {train_white}, and the validation images "
            f"into 0 to {val_white}. Both are read with white={white}, so one split looks darker. "
            "If they come from different sensors, rescale them."
        )
    elif dark:
        issue = bit_depth.NEARLY_BLACK
        notes.append(f"With white={white}, {issue.summary}: {format_list(dark)}. {issue.remedy}")
    return white, notes


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return set(re.split(r"[\s\d_\-./,:()]+", spaced.casefold()))


def _reason_not_to_flip(classes: Sequence[str]) -> str | None:
    words = {name: _words(name) for name in classes}
    all_words = set().union(*words.values())
    sides = {word for pair in _SIDE_ABBREVIATIONS if all_words.issuperset(pair) for word in pair}
    sides |= set(filter(_SIDE_WORD.fullmatch, all_words))
    characters = [name for name in classes if re.fullmatch(r"\w|\d+", name)]
    if len(characters) >= max(5, len(classes) / 2):
        return "the classes look like letters or numbers"
    sided = [name for name in classes if words[name] & sides]
    if sided:
        return f"the names suggest sides ({format_list(map(repr, sided))})"
    return None


def choose_flip(classes: Sequence[str], wanted: bool | None) -> tuple[bool, str]:
    """Return whether to flip training images, and a line that explains the choice."""
    if wanted is not None:
        return wanted, f"images are {'' if wanted else 'not '}mirrored in training, as asked"
    reason = _reason_not_to_flip(classes)
    if reason:
        return False, f"images are not mirrored in training, as {reason}; --flip overrides"
    return True, "images are mirrored in training; give --no-flip if left and right matter"


def factor_that_keeps_detail(lost: LostFractions, factor: float, long_side: float) -> float:
    """Return the scale factor, or a larger one if it would lose a class.

    The factor is doubled until even half of it loses no class, but never beyond the full size.
    """
    max_factor = min(1, _MAX_LONG_SIDE / long_side)
    if factor >= max_factor or lost(factor).max() <= _MAX_LOST_FRACTION:
        return factor
    factor = min(max_factor, 2 * factor)
    while factor < max_factor and lost(factor / 2).max() > _MAX_LOST_FRACTION:
        factor = min(max_factor, 2 * factor)
    return factor


def lost_classes(fractions: np.ndarray, classes: Sequence[str]) -> str:
    """Return the classes with too large a fraction lost, as text, or '' if there are none."""
    pairs = zip(classes, fractions, strict=True)
    names = [name for name, fraction in pairs if fraction > _MAX_LOST_FRACTION]
    return format_list(map(repr, names), 5) if names else ""


def thin_region_fractions(
    load_maps: Callable[[], Sequence[tuple[np.ndarray, float]]], num_classes: int
) -> LostFractions:
    """Return a function that measures the fraction of each class's pixels in too thin regions.

    ``load_maps`` returns label maps, each with the scale factor that fits it to the typical size.
    """

    def lost(factor: float) -> np.ndarray:
        thin, total = np.zeros(256), np.zeros(256)
        for labels, fit in load_maps():
            # A morphological opening of all classes at once.
            side = max(1, round(_MIN_THICKNESS / (factor * fit)))
            kernel = np.ones((side, side), np.uint8)
            anchor = ((side - 1) // 2,) * 2  # Mirrors the erosion's anchor if the side is even.
            is_inside = cv2.erode(labels, kernel) == cv2.dilate(labels, kernel)
            is_thick = cv2.dilate(is_inside.view(np.uint8), kernel, anchor=anchor).view(bool)
            thin += np.bincount(labels[~is_thick], minlength=256)
            total += np.bincount(labels.ravel(), minlength=256)
        return (thin / np.maximum(total, 1))[:num_classes]

    return lost


def typical_size(sizes: Sequence[tuple[int, int]]) -> tuple[float, float]:
    """Return the median long side and the median short side."""
    short, long = np.median(np.sort(sizes, axis=1), axis=0).tolist()
    return long, short
