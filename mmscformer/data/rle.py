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
    # Work on the runs, cut at the ends of the columns, so that the image's size costs nothing.
    starts, ends = runs.cumsum().reshape(-1, 2)[runs[1::2] > 0].T
    num_columns = (ends - 1) // height - starts // height + 1
    offsets = np.arange(num_columns.sum()) - np.repeat(
        num_columns.cumsum() - num_columns, num_columns
    )
    columns = np.repeat(starts // height, num_columns) + offsets
    tops = (np.repeat(starts, num_columns) - columns * height).clip(min=0)
    bottoms = (np.repeat(ends, num_columns) - columns * height).clip(max=height)
    top, bottom, left, right = map(int, (tops.min(), bottoms.max(), columns[0], columns[-1] + 1))
    origins = (columns - left) * (bottom - top) - top
    edges = np.stack([origins + tops, origins + bottoms], 1).ravel()
    lengths = np.diff(edges, prepend=0, append=(right - left) * (bottom - top))
    pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(right - left, -1)
    return (slice(top, bottom), slice(left, right)), pixels.T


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
    """Like pycocotools' ``merge``, which allocates four bytes for each pixel of the image."""
    windows = [window for window in map(decode_window, masks) if window[1].size]
    if not windows:
        return masks[0]
    top, left = (min(slices[axis].start for slices, _ in windows) for axis in (0, 1))
    bottom, right = (max(slices[axis].stop for slices, _ in windows) for axis in (0, 1))
    merged = np.zeros((bottom - top, right - left), bool)
    for (rows, columns), pixels in windows:
        merged[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left] |= (
            pixels
        )
    height, width = masks[0]["size"]
    return encode_window(merged, top, left, (height, width))
