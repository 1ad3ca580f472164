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
from .validation_cache import cached

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]+\.\w+")


class _RequiredHoldoutKeys(TypedDict):
    part: str
    share: float
    seed: int


class Holdout(_RequiredHoldoutKeys, total=False):
    copies_together: bool
    always_train: list[str]  # Names of images without which a class would have no training image.


def in_split(
    names: Sequence[str],
    holdout: Holdout | None,
    paths: Sequence[str] | None = None,
    kinds: Sequence[int] | None = None,
) -> list[bool]:
    """Return whether each image is in the part that ``holdout`` names. All are if it is None.

    The split is the same on any machine and in any order. ``paths`` are used to find duplicates.
    The split is stratified by ``kinds``, so that both parts get images of each kind.
    """
    if holdout is None:
        return [True] * len(names)
    has_valid_keys = Holdout.__required_keys__ <= set(holdout) <= set(Holdout.__annotations__)
    if not (has_valid_keys and holdout["part"] in ("train", "val") and 0 < holdout["share"] < 1):
        raise ConfigError(
            f"holdout must be like dict(part='val', share=0.2, seed=0), not {holdout}."
        )

    def shuffle_key(group: list[int]) -> bytes:
        name = min(names[index] for index in group)
        return hashlib.sha256(f"{holdout['seed']}/{name}".encode(errors="replace")).digest()

    group_ids: Sequence[int] = range(len(names))
    if holdout.get("copies_together"):
        group_ids = _duplicate_groups(paths or names)
    groups_by_id = defaultdict(list)
    for index, group_id in enumerate(group_ids):
        groups_by_id[group_id].append(index)
    groups_by_kind = defaultdict(list)
    for group in groups_by_id.values():
        groups_by_kind[max(kinds[index] for index in group) if kinds else 0].append(group)

    held_out: set[int] = set()
    always_train = set(holdout.get("always_train", ()))
    for groups in groups_by_kind.values():
        target = len(held_out) + math.ceil(sum(map(len, groups)) * holdout["share"])
        candidates = [group for group in groups if not any(names[i] in always_train for i in group)]
        for group in sorted(candidates, key=shuffle_key)[: len(groups) - 1]:
            if len(held_out) < target:
                held_out.update(group)
    return [(index in held_out) == (holdout["part"] == "val") for index in range(len(names))]


def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]


def _file_size(path: str) -> int | None:
    try:
        return os.path.getsize(path)  # noqa: PTH202  # Path is slow for 100,000 names.
    except (OSError, ValueError):
        return None


def _duplicate_groups(paths: Sequence[str]) -> list[int]:
    """Return a group id per image, the same for duplicates. Only files of equal size are hashed."""
    sizes = list(map(_file_size, paths))
    counts = Counter(sizes)
    parents = list(range(len(paths)))  # A union-find forest.

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first: dict[tuple[str, str], int] = {}
    for index, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        copy = _ROBOFLOW_COPY.fullmatch(path.rpartition(os.sep)[2])
        keys = [("name", copy[1])] if copy else []
        if size is not None and counts[size] > 1:
            keys.append(("bytes", cached(path, "digest", partial(_file_digest, path))))
        for key in keys:
            parents[find_root(index)] = find_root(first.setdefault(key, index))
    return [find_root(index) for index in range(len(paths))]


def describe_overlap(
    training: Sequence[str], others: Sequence[str], split: str = "val"
) -> str | None:
    """Return a note on the images of a split that are also training images, or None."""
    group_ids = _duplicate_groups([*training, *others])
    trained = set(group_ids[: len(training)])
    pairs = zip(others, group_ids[len(training) :], strict=True)
    shared = [path for path, group_id in pairs if group_id in trained]
    if not shared:
        return None
    return (
        f"{split} shares images with train, which inflates its scores: {len(shared):,} of its "
        f"{len(others):,} are identical files, or Roboflow's copies of one photo "
        f"({format_list(Path(path).name for path in shared)}). Remove them from one of the two."
    )
