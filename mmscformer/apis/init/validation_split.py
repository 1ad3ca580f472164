"""Chooses validation images that a model has not seen, in any form, so that its score holds."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from ...checkpoint.records import value_at
from ...data import duplicates
from ...data.bit_depth import Levels
from ...data.fingerprints import were_trained_on
from ...data.splits import Holdout, draw_for, in_split
from ...errors import ConfigError
from ...text import format_list
from .plan import Setup

_HOLDOUT_FRACTION = 0.2
_MAX_HOLDOUT_IMAGES = 1000
_MAX_GROUP_FRACTION = 0.4  # Related images are held out whole only up to this part of the data.
_MAX_COPIES = 4  # A larger group of related images is taken for a video.


class Sample(NamedTuple):
    """A labelled image of any task."""

    name: str
    path: str
    labels: Collection[int]  # The classes that the model can learn from it.
    levels: Levels | None
    kind: int = 0  # Each kind gets a validation image: a classifier's class, or "has objects".


class SplitPlan(NamedTuple):
    train: list[Sample]
    val: list[Sample]
    notes: list[str]
    is_from_training_set: bool  # Whether validation reads the training set's files.
    holdout: Holdout | None = None  # The rule that then takes its training part.
    left_out: Sequence[str] = ()  # Otherwise, the validation split's images that are not scored.


def plan_split(
    train: Sequence[Sample], val: Sequence[Sample] | None, classes: Sequence[str], setup: Setup
) -> SplitPlan:
    """Leave the training images out of ``val``. If none is left or given, hold some out."""
    plan = None if val is None else _without_training_images(train, val, setup)
    if plan is None:
        plan = _held_out(train, setup)
        if val is not None:
            plan.notes.append(
                "Every labelled validation image is also trained on, so part of the training set "
                "is held out instead."
            )
    for samples, problem in (
        (plan.train, "no training image, which cannot be learnt"),
        (plan.val, "no validation image, which the score says nothing about"),
    ):
        counts = Counter(label for sample in samples for label in sample.labels)
        absent = [name for label, name in enumerate(classes) if not counts[label]]
        if absent:
            plan.notes.append(f"Classes with {problem}: {format_list(map(repr, absent), 10)}.")
    return plan


def _without_training_images(
    train: Sequence[Sample], val: Sequence[Sample], setup: Setup
) -> SplitPlan | None:
    paths = [sample.path for sample in (*train, *val)]
    thumbnails = duplicates.thumbnails(paths)
    is_copy = duplicates.copies_of(paths[: len(train)], paths[len(train) :], thumbnails)
    is_known = _trained_on_by_source(val, setup) or [False] * len(val)
    is_left_out = [copy or known for copy, known in zip(is_copy, is_known, strict=True)]
    left_out = [sample.name for sample in compress(val, is_left_out)]
    kept = [sample for sample, out in zip(val, is_left_out, strict=True) if not out]
    if left_out and not any(sample.labels for sample in kept):
        return None
    notes = []
    names = [Path(path).name for path in paths]  # Without their folders, which tell the splits.
    pairs = map(sorted, duplicates.consecutive_frames(names, thumbnails))
    following = {second for first, second in pairs if first < len(train) <= second}
    frames = [names[index] for index in sorted(following) if not is_left_out[index - len(train)]]
    if frames:
        notes.append(
            f"{len(frames):,} validation images look like the next frame of a training image, "
            f"which flatters the score: {format_list(frames)}. Split videos by clip."
        )
    if left_out:
        notes.append(
            f"{len(left_out):,} of the {len(val):,} validation images are also trained on, or are "
            f"copies of such images, and are left out of the score: {format_list(left_out)}."
        )
    return SplitPlan(list(train), kept, notes, False, left_out=left_out)


def _trained_on_by_source(samples: Sequence[Sample], setup: Setup) -> list[bool] | None:
    """Return whether the initial weights have trained on each image, or None if they do not say."""
    paths = [sample.path for sample in samples]
    return were_trained_on(setup.trained_on, paths) if setup.trained_on else None


def _possibly_trained_on(samples: Sequence[Sample], setup: Setup) -> list[bool]:
    """For a source that records only its hold-out rule, rule out all that may have trained.

    It validated on the images with the lowest draws. Among more images, as many of the lowest are
    those again, or new ones.
    """
    run = setup.earlier_run
    holdout = value_at(run, "recipe.data.train.holdout")
    count = value_at(run, "samples.val")
    if not (holdout and count):
        return [False] * len(samples)
    share = min(holdout["share"], (count - 0.5) / len(samples))
    names, paths, _, _, kinds = zip(*samples, strict=True)
    return in_split(names, Holdout(**{**holdout, "share": share}), paths, kinds)  # type: ignore[typeddict-item]


def _held_out(samples: Sequence[Sample], setup: Setup) -> SplitPlan:
    num_labelled = sum(bool(sample.labels) for sample in samples)
    if num_labelled < 2:
        raise ConfigError("One labelled image cannot be split for validation. Label more.")
    share = float(f"{min(_HOLDOUT_FRACTION, _MAX_HOLDOUT_IMAGES / num_labelled):.2g}")
    is_known = _trained_on_by_source(samples, setup) or _possibly_trained_on(samples, setup)
    groups, notes = _related_groups(samples, share)
    val = _choose(groups, samples, is_known, share, setup.seed)
    if not any(samples[index].labels for index in val):
        if any(is_known):
            raise ConfigError(
                "The model of --from has trained on all the images that could be held out, so no "
                "score would be valid. Add new labelled images, or give a validation split."
            )
        notes.append(
            "No image can be held out: they are copies of one photo, or each is the only one of "
            "a class. So validation uses the training images, and its score says nothing about "
            "new ones. Label more."
        )
        return SplitPlan(list(samples), list(samples), notes, True)

    # The config states the plain rule, which also sorts images added later, and its exceptions.
    holdout = Holdout(part="train", share=share, seed=setup.seed, stable=True)
    for index, sample in enumerate(samples):
        if (index in val) != (draw_for(sample.name, setup.seed) < share):
            exceptions = "always_val" if index in val else "always_train"
            holdout.setdefault(exceptions, []).append(sample.name)  # type: ignore[misc]
    return SplitPlan(
        [sample for index, sample in enumerate(samples) if index not in val],
        [sample for index, sample in enumerate(samples) if index in val],
        notes,
        is_from_training_set=True,
        holdout=holdout,
    )


class _Group(NamedTuple):
    members: list[int]
    draw: float | None = None  # Replaces the draw of its first member's name.


def _related_groups(samples: Sequence[Sample], share: float) -> tuple[list[_Group], list[str]]:
    """Group the copies of a photo and the frames of a video. A long video is cut in two."""
    paths = [sample.path for sample in samples]
    thumbnails = duplicates.thumbnails(paths)
    exact = list(duplicates.exact_copies(paths))
    links = (
        exact,
        duplicates.near_copies(thumbnails),
        duplicates.consecutive_frames(paths, thumbnails),
    )
    members_by_id = defaultdict(list)
    for index, group in enumerate(duplicates.groups_of(len(paths), *links)):
        members_by_id[group].append(index)
    copy_ids = duplicates.groups_of(len(paths), exact)
    kind_sizes = Counter(sample.kind for sample in samples)
    groups, cuts = [], []
    for members in members_by_id.values():
        kinds = {samples[index].kind for index in members}
        if len(members) <= max(
            _MAX_COPIES, _MAX_GROUP_FRACTION * sum(kind_sizes[k] for k in kinds)
        ):
            groups.append(_Group(members))
            continue
        members.sort(key=lambda index: duplicates.natural_order(paths[index]))
        start = {copy_ids[index] for index in members[: -max(1, round(share * len(members)))]}
        end = [index for index in members if copy_ids[index] not in start]
        groups.append(_Group([index for index in members if copy_ids[index] in start], 1))
        if end:
            groups.append(_Group(end, 0))
            cuts.append(samples[end[0]].name)
    note = (
        "Many images look like the frames of one video, so its end is held out, from "
        f"{format_list(cuts)}. Other scenes will score lower."
    )
    return groups, [note] if cuts else []


def _choose(
    groups: list[_Group], samples: Sequence[Sample], is_known: list[bool], share: float, seed: int
) -> set[int]:
    """Return the indices of the images to hold out."""

    def draw(group: _Group) -> float:
        name = min(samples[index].name.partition(".rf.")[0] for index in group.members)
        return draw_for(name, seed) if group.draw is None else group.draw

    in_training = Counter(label for sample in samples for label in sample.labels)
    val: set[int] = set()
    kinds_in_val = set()
    for group in sorted(groups, key=draw):
        members = group.members
        kind = max(samples[index].kind for index in members)
        labels = Counter(label for index in members for label in samples[index].labels)
        is_too_much = len(members) > max(1, _MAX_GROUP_FRACTION * len(samples) - len(val))
        is_wanted = draw(group) < share and not is_too_much
        is_needed = kind not in kinds_in_val and bool(labels)
        is_last_of_a_class = any(in_training[label] == count for label, count in labels.items())
        is_allowed = (
            group.draw != 1 and not is_last_of_a_class and not any(is_known[i] for i in members)
        )
        if is_allowed and (is_wanted or is_needed):
            val.update(members)
            in_training -= labels
            if labels:
                kinds_in_val.add(kind)
    return val
