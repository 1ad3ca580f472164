"""Finds the pictures that are one photo: identical files, and Roboflow's augmented copies."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..errors import some_of
from .checks import recall

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]+\.\w+")


def _digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]


def _size(path: str) -> int | None:
    try:
        return os.path.getsize(path)  # noqa: PTH202  # Path is slow for 100,000 names.
    except (OSError, ValueError):
        return None


def photo_numbers(paths: Sequence[str]) -> list[int]:
    """A number for each picture, which its copies share. Only files of equal size are read."""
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


def overlap_note(training: Sequence[str], others: Sequence[str], split: str = "val") -> str | None:
    """Says which of a split's pictures the model also trains on, if any."""
    numbers = photo_numbers([*training, *others])
    trained = set(numbers[: len(training)])
    pairs = zip(others, numbers[len(training) :], strict=True)
    if not (shared := [path for path, number in pairs if number in trained]):
        return None
    return (
        f"{split} shares pictures with train, which flatters its scores: {len(shared):,} of its "
        f"{len(others):,} are identical files, or Roboflow's copies of one photo "
        f"({some_of(Path(path).name for path in shared)}). Remove them from one of the two."
    )
