"""What ``init`` does for a validation score that can be believed."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..data import bit_depth
from ..data.bit_depth import Levels
from ..data.copies import overlap_note
from ..data.holdout import Holdout, in_part
from ..errors import some_of
from . import planning


class Sample(NamedTuple):
    """A picture, of whichever task."""

    name: str
    path: str
    labels: Collection[int]  # Those that it teaches.
    levels: Levels | None
    kind: int = 0  # As its data set gives to ``in_part``.


def plan_holdouts(samples: Sequence[Sample], seed: int) -> list[Holdout | None]:
    """For training and validation. Copies stay together, and every class keeps a picture.

    Where that leaves nothing to hold out, both are None.
    """
    names, paths, _, _, kinds = zip(*samples, strict=True)
    parts = planning.holdouts(sum(bool(each.labels) for each in samples), seed)
    extra = Holdout(**parts[0], copies_together=True)
    while True:
        pairs = list(zip(samples, in_part(names, extra, paths, kinds), strict=True))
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


def split_notes(
    classes: Sequence[str], train: Sequence[Sample], val: Sequence[Sample], is_held_out: bool
) -> list[str]:
    notes = []
    for samples, words in (
        (train, "no training picture, which cannot be learnt"),
        (val, "no validation picture, which the score says nothing about"),
    ):
        counts = Counter(label for each in samples for label in each.labels)
        if absent := [name for label, name in enumerate(classes) if not counts[label]]:
            notes.append(f"Classes with {words}: {some_of(map(repr, absent), 10)}.")
    if not is_held_out:
        notes += filter(None, [overlap_note([s.path for s in train], [s.path for s in val])])
    elif train == val:
        notes.append(
            "No picture can be held out: they are copies of one photo, or each is the only one of "
            "a class. So validation uses the training pictures, and its score says nothing about "
            "new ones. Label more."
        )
    return notes


def plan_white(train: Sequence[Sample], val: Sequence[Sample]) -> tuple[dict[str, int], list[str]]:
    """The data sets' ``white``, which holds every 16-bit picture of both, and any notes on it."""
    samples = [*train, *val]
    if (white := bit_depth.white_for(each.levels for each in samples)) is None:
        return {}, []
    notes = []
    whites = [bit_depth.white_for(each.levels for each in part) for part in (train, val)]
    if None not in whites and whites[0] != whites[1]:
        notes.append(
            f"The 16-bit training pictures fit into 0 to {whites[0]}, and the validation pictures "
            f"into 0 to {whites[1]}. Both are read with white={white}, so the one looks darker. If "
            "they come from different sensors, rescale them."
        )
    elif dark := [each.name for each in samples if bit_depth.is_nearly_black(each.levels, white)]:
        fault = bit_depth.NEARLY_BLACK
        notes.append(f"With white={white}, {fault.summary}: {some_of(dark)}. {fault.remedy}")
    return {"white": white}, notes
