"""Encodes and decodes COCO's run-length masks."""

from typing import Any, TypedDict

import numpy as np

from ..extras import require


class Rle(TypedDict):
    size: list[int]  # Height, width.
    counts: str


def encode(mask: np.ndarray) -> Rle:
    """Return a (H, W) boolean mask in COCO's compressed form, with the counts as text."""
    by_column = np.zeros(mask.shape, np.uint8, order="F")
    used = np.flatnonzero(mask.any(axis=0))  # Only these columns need transposing.
    if len(used):
        by_column[:, used[0] : used[-1] + 1] = mask[:, used[0] : used[-1] + 1]
    counts = require("pycocotools.mask").encode(by_column)["counts"]
    return {"size": list(mask.shape), "counts": counts.decode()}


def from_pycocotools(mask: Any) -> Rle:
    """Convert a pycocotools mask's counts from bytes, which JSON cannot hold, to text."""
    return {"size": mask["size"], "counts": mask["counts"].decode()}


def run_lengths(text: str) -> np.ndarray:
    """Decode compressed counts into run lengths. Raise ValueError if they are malformed."""
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - 48
    if len(codes) == 0 or codes.min() < 0 or codes.max() > 63 or codes[-1] >= 32:
        raise ValueError("malformed counts")
    ends = np.flatnonzero(codes < 32)
    starts = np.concatenate([[0], ends[:-1] + 1])
    positions = np.arange(len(codes)) - np.repeat(starts, ends - starts + 1)
    if positions.max() > 6:
        raise ValueError("malformed counts")
    # The last digit of each number is signed.
    digits = np.where((codes >= 16) & (codes < 32), codes - 32, codes & 31)
    runs = np.add.reduceat(digits << (5 * positions), starts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def decode_window(mask: Rle) -> tuple[tuple[slice, slice], np.ndarray]:
    """Return the slices that bound a mask and its pixels there, without decoding the full mask."""
    height = mask["size"][0]
    runs = run_lengths(mask["counts"])
    runs = runs[: len(runs) // 2 * 2]  # Drop a final run of background.
    if not runs[1::2].any():
        return (slice(0, 0), slice(0, 0)), np.zeros((0, 0), bool)
    left, runs[0] = divmod(int(runs[0]), height)
    runs = np.append(runs, -runs.sum() % height)
    columns = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(-1, height)
    top, bottom = np.flatnonzero(columns.any(axis=0))[[0, -1]].tolist()
    window = slice(top, bottom + 1), slice(left, left + len(columns))
    return window, columns[:, window[0]].T


def area(mask: Rle) -> int:
    return int(require("pycocotools.mask").area(mask))


def encode_window(pixels: np.ndarray, top: int, left: int, size: tuple[int, int]) -> Rle:
    """Encode a mask of ``size`` (height, width) that is empty outside the window ``pixels``."""
    height, width = size
    columns, rows = np.nonzero(np.diff(pixels.T, prepend=False, append=False))
    changes = (columns + left) * height + rows + top
    # A position occurs twice where a run continues into the next column.
    positions, counts = np.unique(changes, return_counts=True)
    positions = positions[(counts == 1) & (positions < height * width)]
    runs = np.diff(positions, prepend=0, append=height * width).tolist()
    uncompressed = {"size": [height, width], "counts": runs}
    return from_pycocotools(require("pycocotools.mask").frPyObjects(uncompressed, height, width))


def union(masks: list[Rle]) -> Rle:
    return from_pycocotools(require("pycocotools.mask").merge(masks))
