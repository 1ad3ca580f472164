"""Finds out how a user's masks encode their classes, where no option says so."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from ...console import with_progress
from ...data.images import open_image
from ...data.validation import BadSample
from ...errors import DataError
from ...seg import reader
from ...seg.class_files import ListedClass
from ...seg.label_maps import IGNORE, Encoding, is_lossy, read_stored
from ...text import format_list

# If no classes are named, more values than this probably come from smoothed edges.
_MAX_UNNAMED_CLASSES = 32
_MAX_COUNTED_VALUE = 20  # Up to this, values count the classes. Larger ones are shades of grey.
_MAX_SAMPLED_MASKS = 50
_NOISE = 32  # JPEG changes flat regions by less than this.

Colour = tuple[int, ...]


class Appearance(NamedTuple):
    """What a sample of the masks looks like."""

    has_colours: bool = False  # In RGB. Palette masks have values too.
    has_palette: bool = False
    threshold: int | None = None  # Set for two classes whose edges are soft.
    alpha: bool = False


def _sample(masks: Sequence[Path]) -> Sequence[Path]:
    return masks[:: len(masks) // _MAX_SAMPLED_MASKS + 1]


def appearance_of(masks: Sequence[Path]) -> Appearance:
    has_colours = has_palette = has_transparency = is_soft = False
    greys, alphas = _Shades(), _Shades()
    visible: set[Colour] = set()
    for path in _sample(masks):
        try:
            with open_image(path) as image:
                if image.mode.startswith(("I", "F")):
                    return Appearance()
                is_soft |= is_lossy(image.format or "", path)
                has_palette |= image.mode == "P"
                rgba = np.asarray(image.convert("RGBA"))
        except BadSample:  # Reading all the masks will report it.
            continue
        rgb, alpha = rgba[..., :3], rgba[..., 3]
        has_colours |= bool(np.ptp(rgb, axis=2).max() > (_NOISE if is_soft else 0))
        has_transparency |= bool(alpha.min() < alpha.max())
        greys.add(rgb.max(axis=2))
        alphas.add(alpha)
        if len(visible) <= _MAX_UNNAMED_CLASSES:
            visible |= _distinct_colours(rgb[alpha == alpha.max()]) if alpha.any() else set()
    if has_palette:
        return Appearance(has_palette=True)
    if has_transparency and not 1 < len(visible) <= _MAX_UNNAMED_CLASSES:
        if not alphas.are_two():
            raise DataError(
                f"The labels seem to be in the alpha channel of masks such as {masks[0]}, and it "
                "has more than two values. Export grey masks with one value per class."
            )
        return Appearance(threshold=(alphas.values()[-1] + 1) // 2, alpha=True)
    is_soft |= len(greys.values()) > _MAX_UNNAMED_CLASSES
    if is_soft and not has_colours and greys.values()[-1] > 255 - _NOISE and greys.are_two():
        return Appearance(threshold=128)
    return Appearance(has_colours and not is_soft)


class _Shades:
    """Counts the values of 8-bit masks: in all pixels, and away from any edge."""

    def __init__(self) -> None:
        self._all, self._flat = np.zeros(256, int), np.zeros(256, int)

    def add(self, pixels: np.ndarray) -> None:
        contrast = cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
        self._all += np.bincount(pixels.ravel(), minlength=256)
        self._flat += np.bincount(pixels[contrast < _NOISE], minlength=256)

    def values(self) -> list[int]:
        return np.flatnonzero(self._all).tolist() or [0]

    def are_two(self) -> bool:
        """Return whether all regions are dark or bright, with other shades only at their edges."""
        brightest = self.values()[-1]
        margin = max(1, brightest // 5)
        return self._flat[margin : brightest + 1 - margin].sum() <= 1e-4 * self._flat.sum()


def _distinct_colours(pixels: np.ndarray) -> set[Colour]:
    """Return the colours of (..., 3) pixels, or just enough of them to be too many for classes."""
    packed = np.unique(pixels.reshape(-1, 3).astype(np.int32) @ [1 << 16, 1 << 8, 1])
    return {(v >> 16, v >> 8 & 255, v & 255) for v in packed[: 2 * IGNORE].tolist()}


def encoding_of_colours(masks: Sequence[Path]) -> Encoding:
    """Return an encoding with one class for each colour in the masks. Black comes first."""
    colours: set[Colour] = set()
    for path in with_progress(masks, "Collecting colours"):
        try:
            colours |= _distinct_colours(read_stored(path, by_colour=True)[0])
        except BadSample:
            continue
        if len(colours) > _MAX_UNNAMED_CLASSES:
            raise DataError(
                f"The masks have over {_MAX_UNNAMED_CLASSES} colours, as in {path}. If each is a "
                "class, list them with --palette. Otherwise export masks without smoothed edges."
            )
    if len(colours) < 2:
        raise DataError(f"The masks, such as {masks[0]}, have only one colour. Check the export.")
    return Encoding(len(colours), colours=[list(colour) for colour in sorted(colours)])


def encoding_of_list(
    listed: list[ListedClass],
    appearance: Appearance,
    masks: Sequence[Path],
    also_ignored: list[Any],
) -> Encoding | None:
    """Return the classes' colours or values as a class file lists them, or None if it has none."""
    classes = [entry for entry in listed if not entry.is_void]
    void = [entry for entry in listed if entry.is_void]
    colours = [entry.colour for entry in classes if entry.colour]
    if len(colours) == len(classes) and (appearance.has_colours or appearance.has_palette):
        ignored = [entry.colour for entry in void if entry.colour]
        ignored += [key for key in also_ignored if isinstance(key, list) and key not in ignored]
        in_palettes = _palette_colours(masks) if appearance.has_palette else {}
        border = in_palettes.pop(IGNORE, None)  # Pascal VOC draws it around each object.
        if all(colour in colours + ignored for colour in in_palettes.values()):
            ignored += [border] if border and border not in colours + ignored else []
            return Encoding(len(classes), colours=colours, ignored=ignored)
    values = [entry.value for entry in classes]
    if appearance.has_colours or (values == list(range(len(classes))) and not void):
        return None
    ignored_values = {
        *(entry.value for entry in void),
        *(v for v in also_ignored if type(v) is int),
    }
    return Encoding(len(classes), values, ignored=sorted(ignored_values))


def _palette_colours(masks: Sequence[Path]) -> dict[int, list[int]]:
    colours = {}
    for path in _sample(masks):
        try:
            stored, palette = read_stored(path)
        except BadSample:
            continue
        for value in np.unique(stored).tolist() if palette else ():
            colours[value] = (palette or [])[3 * value : 3 * value + 3]
    return colours


def encoding_of_values(
    scans: list[reader.Scan], reduce_zero_label: bool, ignored: Sequence[int]
) -> Encoding:
    """Return an encoding with one class for each value in the masks."""
    stored = sorted(
        {value for scan in scans for value in scan.stored_values if value not in ignored}
    )
    labels = [value for value in stored if value != IGNORE]
    if len(labels) > _MAX_UNNAMED_CLASSES:
        raise DataError(
            f"The masks hold {len(stored)} different values, up to {stored[-1]}. If each is a "
            "class, name them with --classes. Otherwise export masks with one value per class, "
            "without smoothed edges."
        )
    if len(stored) > 2:
        _refuse_object_numbers(scans[0])
        _refuse_interpolated(scans[0], stored)
    largest = max(labels, default=0)
    if (
        len(labels) > 1
        and labels == list(range(1, largest + 1))
        and not (reduce_zero_label or ignored)
    ):
        return Encoding(largest, values=labels)
    if reduce_zero_label or largest <= max(_MAX_COUNTED_VALUE, len(labels)):
        count = sum(value not in ignored for value in range(int(reduce_zero_label), largest + 1))
        return Encoding(max(2, count), reduce_zero_label=reduce_zero_label, ignored=ignored)
    if IGNORE in stored:  # The values are shades of grey, so 255 may well be a class.
        scans[0].issues.add(reader.UNCLEAR_255, f"values {stored}")
    labels = labels if len(labels) > 1 else [0, *labels]
    return Encoding(len(labels), values=labels, ignored=ignored)


def _refuse_object_numbers(scan: reader.Scan) -> None:
    """Classes are absent here and there, but object numbers always run from 0 without a gap."""
    values = [histogram.values.tolist() for histogram in scan.histograms.values()]
    has_no_gaps = all(in_mask == list(range(len(in_mask))) for in_mask in values)
    if has_no_gaps and len({len(in_mask) for in_mask in values} - {1}) >= 4:
        raise DataError(
            f"{scan.issues.source}: the masks seem to number their objects 1, 2, 3 and so on, not "
            "their classes. To make all objects one class, give --threshold 1. If the values are "
            "classes, name them with --classes."
        )


def _refuse_interpolated(scan: reader.Scan, stored: list[int]) -> None:
    """Refuse values that lie only on the slope from one region's value to another's."""
    size = stored[-1] + 1
    total, on_slope = np.zeros(size), np.zeros(size)
    kernel = np.ones((5, 5), np.uint8)
    for path in _sample(scan.mask_files):
        pixels = read_stored(path)[0]
        is_between = (cv2.erode(pixels, kernel) < pixels) & (pixels < cv2.dilate(pixels, kernel))
        total += np.bincount(pixels.ravel(), minlength=size)[:size]
        on_slope += np.bincount(pixels[is_between], minlength=size)[:size]
    blended = [v for v in stored if total[v] and on_slope[v] > 0.95 * total[v]]
    if blended:
        real = " ".join(str(value) for value in stored if value not in blended)
        raise DataError(
            f"{scan.issues.source}: the values {format_list(map(str, blended), 10)} occur only "
            "along the edges between others, as in masks that were resized with interpolation. "
            f"Resize them by nearest neighbour, or give --values {real} --ignore "
            f"{' '.join(map(str, blended))}. If they are classes, name all with --classes."
        )


def numbered_classes(encoding: Encoding, by_colour: bool = False) -> list[str]:
    """Return names for classes that nobody has named."""
    starts_at_zero = not (encoding.reduce_zero_label or 0 in encoding.ignored)
    if encoding.num_classes == 2 and starts_at_zero:
        return ["background", "foreground"]
    if encoding.colours and by_colour:
        return ["class_{}_{}_{}".format(*colour) for colour in encoding.colours]
    return [f"class_{value}" for value in encoding.class_values]


def reordered(encoding: Encoding, names: list[str], order: list[str]) -> Encoding:
    """Return the encoding that gives the classes ``names`` the labels of ``order``."""
    if order == names:
        return encoding
    positions = [names.index(name) for name in order]
    if encoding.colours:
        return replace(encoding, colours=[encoding.colours[i] for i in positions])
    ignored = [*encoding.ignored, 0] if encoding.reduce_zero_label else encoding.ignored
    return Encoding(len(order), [encoding.class_values[i] for i in positions], ignored=ignored)
