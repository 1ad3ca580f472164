"""Finds images that show the same thing: copies of one photo, and consecutive frames of a video."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from PIL import ImageOps

from ..console import with_progress
from ..streams import ordered_map, usable_cores
from ..text import format_list
from .images import open_image, read_stored_pixels
from .validation import BadSample
from .validation_cache import cached

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]+\.\w+")
THUMBNAIL_SIDE = 16
MAX_READING_THREADS = 8  # Decoding releases the GIL, but the code around it does not.
# In a near copy, no thumbnail pixel differs by more than this many standard deviations.
_MAX_COPY_DIFFERENCE = 0.3
_MIN_FRAME_CORRELATION = 0.85
# Candidates for near copies share one of several hashes, each the signs of random projections.
_NUM_HASHES, _HASH_BITS, _NEIGHBOURS = 12, 16, 4

Link = tuple[int, int]  # The indices of two images that show the same thing.


def groups_of(count: int, *links: Iterable[Link]) -> list[int]:
    """Return a group id for each of ``count`` items. Linked items get the same id."""
    parents = list(range(count))  # A union-find forest.

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for some in links:
        for first, second in some:
            parents[find_root(first)] = find_root(second)
    return [find_root(index) for index in range(count)]


def exact_copies(paths: Sequence[str]) -> Iterator[Link]:
    """Link identical files, and Roboflow's copies. Only files of equal size are hashed."""
    sizes = list(map(_file_size, paths))
    counts = Counter(sizes)
    first: dict[tuple[str, str], int] = {}
    for index, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        original = roboflow_original(path)
        if original:
            yield index, first.setdefault(("name", original), index)
        if size is not None and counts[size] > 1:
            digest = cached(path, "digest", partial(_file_digest, path))
            yield index, first.setdefault(("bytes", digest), index)


def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]


def _file_size(path: str) -> int | None:
    try:
        return os.path.getsize(path)  # noqa: PTH202  # Path is slow for 100,000 names.
    except (OSError, ValueError):
        return None


def roboflow_original(path: str) -> str | None:
    """Return the name that Roboflow's copies of one image share, or None for any other file."""
    copy = _ROBOFLOW_COPY.fullmatch(path.rpartition(os.sep)[2])
    return copy[1] if copy else None


def thumbnail(path: str) -> np.ndarray:
    """Return a tiny, standardised copy of an image, flattened. It is 0 for an unreadable one."""
    blank = np.zeros(3 * THUMBNAIL_SIDE**2, np.float32)
    try:
        pixels = _small_rgb(path).astype(np.float32)
    except BadSample:
        return blank
    small = cv2.resize(pixels, (THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA).ravel()
    std = small.std()
    return (small - small.mean()) / std if std > 1 else blank  # A blank image resembles nothing.


def thumbnails(paths: Sequence[str]) -> np.ndarray:
    """Return each image's ``thumbnail`` as a row."""
    rows = np.zeros((len(paths), 3 * THUMBNAIL_SIDE**2), np.float16)
    results = ordered_map(thumbnail, paths, min(usable_cores(), MAX_READING_THREADS))
    for index, row in enumerate(with_progress(results, "Looking for copies", len(paths))):
        rows[index] = row
    return rows


def _small_rgb(path: str) -> np.ndarray:
    if not path.lower().endswith((".jpg", ".jpeg")):
        return read_stored_pixels(path)[0][..., ::-1]
    with open_image(path) as image:
        image.draft("RGB", (8 * THUMBNAIL_SIDE,) * 2)  # Decodes at a fraction of the size.
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def near_copies(rows: np.ndarray) -> list[Link]:
    """Return the pairs of ``thumbnails`` rows that differ only by size, compression or brightness.

    Where all images look alike, as on a production line, the threshold is lower.
    """
    random = np.random.default_rng(0)
    planes = random.standard_normal((rows.shape[1], _NUM_HASHES * _HASH_BITS), np.float32)
    chunks = np.array_split(rows, len(rows) // 4096 + 1)
    signs = np.concatenate([chunk.astype(np.float32) @ planes > 0 for chunk in chunks])
    hashes = signs.reshape(len(rows), _NUM_HASHES, _HASH_BITS) @ (1 << np.arange(_HASH_BITS))
    candidates: set[Link] = set()
    for column in hashes.T:
        order = np.argsort(column, kind="stable")
        for step in range(1, _NEIGHBOURS + 1):
            first, second = order[:-step], order[step:]
            is_same = column[first] == column[second]
            candidates.update(zip(first[is_same].tolist(), second[is_same].tolist(), strict=True))

    def difference(first: int, second: int) -> float:
        return float(np.abs(rows[first] - rows[second]).max())

    limit = _MAX_COPY_DIFFERENCE
    if len(rows) > 4:
        pairs = (random.choice(len(rows), 2, replace=False) for _ in range(200))
        limit = min(limit, float(np.median([difference(*pair) for pair in pairs])) / 12)
    return [
        pair for pair in sorted(candidates) if rows[pair[0]].any() and difference(*pair) < limit
    ]


def natural_order(path: str) -> list[tuple[int, str]]:
    """Return a sort key under which frame2 comes before frame10."""
    parts = re.split(r"([0-9]+)", path.partition(".rf.")[0])
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if i % 2 else (0, part)
        for i, part in enumerate(parts)
    ]


def consecutive_frames(paths: Sequence[str], rows: np.ndarray) -> Iterator[Link]:
    """Link images whose names differ only in their numbers, follow each other, and look alike."""
    sequences = defaultdict(list)
    for index, path in enumerate(paths):
        folder, _, name = path.partition(".rf.")[0].rpartition(os.sep)
        sequences[folder, re.sub(r"[0-9]+", "", name)].append(index)
    for indices in sequences.values():
        for first, second in pairwise(sorted(indices, key=lambda i: natural_order(paths[i]))):
            correlation = np.mean(rows[first] * rows[second], dtype=np.float32)
            if correlation > _MIN_FRAME_CORRELATION:
                yield first, second


def copies_of(
    training: Sequence[str], others: Sequence[str], rows: np.ndarray | None
) -> list[bool]:
    """Return whether each of ``others`` is a training image, or a copy of one.

    Near copies count if ``rows`` has the thumbnails of all the images.
    """
    paths = [*training, *others]
    links = [] if rows is None else near_copies(rows)
    groups = groups_of(len(paths), exact_copies(paths), links)
    trained = set(groups[: len(training)])
    return [group in trained for group in groups[len(training) :]]


def describe_overlap(
    training: Sequence[str], others: Sequence[str], split: str = "val", near: bool = False
) -> str | None:
    """Return a note on the images of a split that are also training images, or None."""
    is_copy = copies_of(training, others, thumbnails([*training, *others]) if near else None)
    shared = [Path(path).name for path, copy in zip(others, is_copy, strict=True) if copy]
    if not shared:
        return None
    return (
        f"{split} shares images with train, which inflates its scores: {len(shared):,} of its "
        f"{len(others):,} are copies of training images ({format_list(shared)}). Remove them from "
        "one of the two, or run init again, which leaves them out."
    )
