"""Holds out a validation split."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

from ..errors import ConfigError
from .duplicates import exact_copies, groups_of


class _RequiredHoldoutKeys(TypedDict):
    part: str
    share: float
    seed: int


class Holdout(_RequiredHoldoutKeys, total=False):
    """A dataset's ``holdout`` setting. docs/data.md explains it."""

    stable: bool
    copies_together: bool
    always_train: list[str]
    always_val: list[str]


def draw_for(name: str, seed: int) -> float:
    """Return a number from 0 to 1 that depends only on an image's name and the seed."""
    digest = hashlib.sha256(f"{seed}/{name}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:8], "big") / 2**64


def in_split(
    names: Sequence[str],
    holdout: Holdout | None,
    paths: Sequence[str] | None = None,
    kinds: Sequence[int] | None = None,
) -> list[bool]:
    """Return whether each image is in the part that ``holdout`` names. All are if it is None.

    The split is the same on any machine and in any order. ``paths`` are used to find duplicates.
    """
    if holdout is None:
        return [True] * len(names)
    has_valid_keys = Holdout.__required_keys__ <= set(holdout) <= set(Holdout.__annotations__)
    if not (has_valid_keys and holdout["part"] in ("train", "val") and 0 < holdout["share"] < 1):
        raise ConfigError(
            f"holdout must be like dict(part='val', share=0.2, seed=0), not {holdout}."
        )
    is_stable = holdout.get("stable")
    copies = exact_copies(paths or names) if is_stable or holdout.get("copies_together") else ()
    groups = defaultdict(list)
    for index, group in enumerate(groups_of(len(names), copies)):
        groups[group].append(index)
    if is_stable:
        held_out = _below_threshold(list(groups.values()), names, holdout)
    else:
        held_out = _lowest_ranked(list(groups.values()), names, holdout, kinds)
    return [(index in held_out) == (holdout["part"] == "val") for index in range(len(names))]


def _below_threshold(groups: list[list[int]], names: Sequence[str], holdout: Holdout) -> set[int]:
    """Decide on each image alone, so that adding images moves none from training to validation."""
    train, val = set(holdout.get("always_train", ())), set(holdout.get("always_val", ()))

    def is_held_out(name: str) -> bool:
        return name in val or (
            name not in train and draw_for(name, holdout["seed"]) < holdout["share"]
        )

    return {i for group in groups if all(is_held_out(names[i]) for i in group) for i in group}


def _lowest_ranked(
    groups: list[list[int]], names: Sequence[str], holdout: Holdout, kinds: Sequence[int] | None
) -> set[int]:
    """Hold out an exact fraction of each kind of image. Stored configs depend on this rule."""
    groups_by_kind = defaultdict(list)
    for group in groups:
        groups_by_kind[max(kinds[index] for index in group) if kinds else 0].append(group)
    held_out: set[int] = set()
    always_train = set(holdout.get("always_train", ()))
    for of_kind in groups_by_kind.values():
        target = len(held_out) + math.ceil(sum(map(len, of_kind)) * holdout["share"])
        candidates = [
            group for group in of_kind if not any(names[i] in always_train for i in group)
        ]
        candidates.sort(key=lambda group: draw_for(min(names[i] for i in group), holdout["seed"]))
        for group in candidates[: len(of_kind) - 1]:
            if len(held_out) < target:
                held_out.update(group)
    return held_out
