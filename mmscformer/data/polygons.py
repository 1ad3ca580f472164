"""Turns masks into polygons that a person can edit."""

import cv2
import numpy as np

from .rle import Rle, decode_window

Ring = np.ndarray  # (N, 2) integer x and y, at the corners of pixels.
_MAX_DEVIATION = 0.75  # In pixels. It removes the steps of a slanted edge.


def rings_of(mask: Rle) -> list[Ring]:
    """Return one ring for each connected part. A hole is joined to it by a cut of no width."""
    (rows, columns), pixels = decode_window(mask)
    if not pixels.any():
        return []
    # OpenCV traces through the pixels' centres. At twice the size, those round to the corners.
    doubled = np.pad(pixels.repeat(2, 0).repeat(2, 1), 1).astype(np.uint8)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parts: dict[int, list[Ring]] = {}
    for index, (contour, parent) in enumerate(zip(contours, hierarchy[0, :, 3], strict=True)):
        exact = contour // 2
        simple = cv2.approxPolyDP(exact, _MAX_DEVIATION, closed=True)
        ring = (simple if len(simple) > 3 else exact)[:, 0] + (columns.start, rows.start)
        parts.setdefault(index if parent < 0 else parent, []).append(ring)
    return [joined(rings) for rings in parts.values()]


def joined(rings: list[Ring]) -> Ring:
    """Return one ring that visits all of them, for formats that allow an object only one."""
    first, *others = sorted(rings, key=len, reverse=True)
    detours: dict[int, list[Ring]] = {}
    for ring in others:
        distances = np.square(first[:, None] - ring).sum(2)
        at, start = np.unravel_index(distances.argmin(), distances.shape)
        detours.setdefault(int(at), []).extend(
            [ring[start:], ring[: start + 1], first[at : at + 1]]
        )
    pieces = ([first[at : at + 1], *detours.get(at, ())] for at in range(len(first)))
    return np.concatenate([piece for group in pieces for piece in group])
