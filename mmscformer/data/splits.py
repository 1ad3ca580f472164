"""Holds out a validation split, keeping the copies of one photo together."""

import hashlib
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TypedDict

from ..errors import ConfigError
from ..text import format_list
from .validation_cache import recall

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]+\.\w+")


class _Share(TypedDict):
    part: str
    share: float
    seed: int


class Holdout(_Share, total=False):
    copies_together: bool
    always_train: list[str]  # Images by name, without which a class would not be learnt.


def in_split(
    names: Sequence[str],
    holdout: Holdout | None,
    paths: Sequence[str] | None = None,
    kinds: Sequence[int] | None = None,
) -> list[bool]:
    """Whether each image belongs to the part that ``holdout`` names; all do if it is None.

    The split is the same on any machine and in any order. ``paths`` serve to find copies. Each of
    the images' ``kinds`` is split apart, so that both parts get some of it.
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


def _digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]


def _size(path: str) -> int | None:
    try:
        return os.path.getsize(path)  # noqa: PTH202  # Path is slow for 100,000 names.
    except (OSError, ValueError):
        return None


def photo_numbers(paths: Sequence[str]) -> list[int]:
    """A number for each image, which its copies share. Only files of equal size are read."""
    sizes = list(map(_size, paths))
    counts = Counter(sizes)
    leaders = list(range(len(paths)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    first: dict[tuple[str, str], int] = {}
    for index, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        copy = _ROBOFLOW_COPY.fullmatch(path.rpartition(os.sep)[2])
        marks = [("name", copy[1])] if copy else []
        if size is not None and counts[size] > 1:
            marks.append(("bytes", recall(path, "digest", partial(_digest, path))))
        for mark in marks:
            leaders[leader(index)] = leader(first.setdefault(mark, index))
    return [leader(index) for index in range(len(paths))]


def describe_overlap(
    training: Sequence[str], others: Sequence[str], split: str = "val"
) -> str | None:
    """Says which of a split's images the model also trains on, if any."""
    numbers = photo_numbers([*training, *others])
    trained = set(numbers[: len(training)])
    pairs = zip(others, numbers[len(training) :], strict=True)
    if not (shared := [path for path, number in pairs if number in trained]):
        return None
    return (
        f"{split} shares images with train, which flatters its scores: {len(shared):,} of its "
        f"{len(others):,} are identical files, or Roboflow's copies of one photo "
        f"({format_list(Path(path).name for path in shared)}). Remove them from one of the two."
    )
