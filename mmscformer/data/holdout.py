"""Splits one set of pictures into a training and a validation part."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

from ..errors import ConfigError
from .copies import photo_numbers


class _Share(TypedDict):
    part: str
    share: float
    seed: int


class Holdout(_Share, total=False):
    copies_together: bool
    always_train: list[str]  # Pictures by name, without which a class would not be learnt.


def in_part(
    names: Sequence[str],
    holdout: Holdout | None,
    paths: Sequence[str] | None = None,
    kinds: Sequence[int] | None = None,
) -> list[bool]:
    """Whether each picture belongs to the part that ``holdout`` names; all do if it is None.

    The split is the same on any machine and in any order. ``paths`` serve to find copies. Each of
    the pictures' ``kinds`` is split apart, so that both parts get some of it.
    """
    if holdout is None:
        return [True] * len(names)
    if not Holdout.__required_keys__ <= set(holdout) <= set(Holdout.__annotations__) or not (
        holdout["part"] in ("train", "val") and 0 < holdout["share"] < 1
    ):
        raise ConfigError(
            f"holdout must be like dict(part='val', share=0.2, seed=0), not {holdout}."
        )

    def lot(photo: list[int]) -> bytes:
        name = min(names[index] for index in photo)
        return hashlib.sha256(f"{holdout['seed']}/{name}".encode(errors="replace")).digest()

    copies = defaultdict(list)
    numbers = photo_numbers(paths or names) if holdout.get("copies_together") else range(len(names))
    for index, number in enumerate(numbers):
        copies[number].append(index)
    by_kind = defaultdict(list)
    for photo in copies.values():
        by_kind[max(kinds[index] for index in photo) if kinds else 0].append(photo)

    held_out: set[int] = set()
    needed = set(holdout.get("always_train", ()))
    for photos in by_kind.values():
        wanted = len(held_out) + math.ceil(sum(map(len, photos)) * holdout["share"])
        free = [photo for photo in photos if not any(names[index] in needed for index in photo)]
        for photo in sorted(free, key=lot)[: len(photos) - 1]:
            if len(held_out) < wanted:
                held_out.update(photo)
    return [(index in held_out) == (holdout["part"] == "val") for index in range(len(names))]
