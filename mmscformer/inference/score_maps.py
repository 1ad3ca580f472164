"""From a segmentor's graph to label maps, one class's full-size scores at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

Logits = Callable[[np.ndarray], np.ndarray]


def _enlarged(scores: np.ndarray, size: Sequence[int], aligns_corners: bool) -> np.ndarray:
    if not aligns_corners:
        return cv2.resize(scores, (size[1], size[0]))
    for length in size:  # The rows, and then the columns as rows.
        places = np.linspace(0, len(scores) - 1, length, dtype="f")
        before, shares = places.astype(int), (places % 1)[:, None]
        after = np.minimum(before + 1, len(scores) - 1)
        scores = (scores[before] * (1 - shares) + scores[after] * shares).T
    return scores


def _padded(pixels: np.ndarray, padding: Mapping[str, Any]) -> np.ndarray:
    unit, (height, width) = padding["multiple"], pixels.shape[2:]
    sides = zip((height, width), padding["least"], strict=True)
    size = [max(least, math.ceil(side / unit) * unit) for side, least in sides]
    canvas = np.empty((*pixels.shape[:2], *size), "f")
    canvas[:] = np.reshape(padding["rgb"], (3, 1, 1))
    canvas[..., :height, :width] = pixels
    return canvas


def _by_windows(run: Logits, pixels: np.ndarray, notes: Mapping[str, Any]) -> np.ndarray:
    spans = [
        [
            slice(max(0, min(start, length - side)), start + side)
            for start in range(0, max(length - side, 0) + stride, stride)
        ]
        for length, side, stride in zip(
            pixels.shape[2:], notes["windows"]["size"], notes["windows"]["stride"], strict=True
        )
    ]
    sums, counts = None, np.zeros(pixels.shape[2:], "f")
    for rows, columns in itertools.product(*spans):
        window = rows, columns
        logits = run(part := pixels[..., rows, columns])
        sums = np.zeros(logits.shape[:2] + counts.shape, "f") if sums is None else sums
        for place in np.ndindex(logits.shape[:2]):
            sums[place][window] += _enlarged(logits[place], part.shape[2:], notes["align_corners"])
        counts[window] += 1
    return sums / counts


def label_map(
    run: Logits, pixels: np.ndarray, sizes: Sequence[Sequence[int]], notes: Mapping[str, Any]
) -> Iterator[np.ndarray]:
    """For each picture of a batch, at its own size. Like mmseg, it enlarges in two steps."""
    (height, width), aligns = pixels.shape[2:], notes["align_corners"]
    pixels = _padded(pixels, notes["padding"]) if notes.get("padding") else pixels
    batch = _by_windows(run, pixels, notes) if notes.get("windows") else run(pixels)
    for logits, size in zip(batch, sizes, strict=True):
        planes = (_enlarged(each, pixels.shape[2:], aligns)[:height, :width] for each in logits)
        if len(logits) == 1:
            chances = np.exp(-np.logaddexp(0, -next(planes)))
            yield (_enlarged(chances, size, aligns) > notes["threshold"]).astype(np.uint8)
            continue
        best, labels = _enlarged(next(planes), size, aligns), np.zeros(size, np.uint8)
        for label, plane in enumerate(planes, 1):
            scores = _enlarged(plane, size, aligns)
            np.putmask(labels, scores > best, label)
            np.maximum(best, scores, out=best)
        yield labels
