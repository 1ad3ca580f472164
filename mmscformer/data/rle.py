"""COCO's run-length masks, made without pycocotools so that every task can write them."""

from typing import Any

import numpy as np


def encode(mask: np.ndarray) -> dict[str, Any]:
    """Return a (H, W) boolean mask in COCO's compressed form, with the counts as text."""
    height, width = mask.shape
    used = np.flatnonzero(mask.any(axis=0))
    first, last = (used[0], used[-1] + 1) if len(used) else (0, 0)
    column_major = mask[:, first:last].T.ravel()  # Only these columns need transposing.
    changes = np.flatnonzero(np.diff(column_major, prepend=False, append=False)) + first * height
    runs = np.diff(changes[changes < mask.size], prepend=0, append=mask.size)
    return {"size": [height, width], "counts": _to_text(runs.tolist())}


def _to_text(runs: list[int]) -> str:
    """Five bits a letter, low bits first; from the fourth on, a run less the one two before."""
    letters = []
    for position, run in enumerate(runs):
        value = run - runs[position - 2] if position > 2 else run
        while not -16 <= value < 16:
            letters.append(48 + 32 + (value & 31))
            value >>= 5
        letters.append(48 + (value & 31))
    return bytes(letters).decode()


def run_lengths(text: str) -> np.ndarray:
    """The runs that compressed counts stand for. Raises ValueError if they are malformed."""
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - 48
    if len(codes) == 0 or codes.min() < 0 or codes.max() > 63 or codes[-1] >= 32:
        raise ValueError("malformed counts")
    ends = np.flatnonzero(codes < 32)
    starts = np.concatenate([[0], ends[:-1] + 1])
    places = np.arange(len(codes)) - np.repeat(starts, ends - starts + 1)
    if places.max() > 6:
        raise ValueError("malformed counts")
    digits = np.where((codes >= 16) & (codes < 32), codes - 32, codes & 31)  # The last is signed.
    runs = np.add.reduceat(digits << (5 * places), starts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
