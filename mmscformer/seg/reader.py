"""Reads and checks folders of images and masks, for training, testing, init and check-data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..console import with_progress
from ..data.source import DatasetSource
from ..data.splits import in_split
from ..data.validation import BadSample, Issue, IssueLog, Severity
from ..data.validation_cache import cached
from . import label_maps
from .label_maps import IGNORE, PALETTE_SWITCH, VALUES_SWITCH, Encoding
from .pairing import Pair, find_pairs

BINARY = Issue(Severity.NOTE, "the masks hold only 0 and 255", "255 is read as label 1.")
UNCLEAR_255 = Issue(
    Severity.FATAL,
    "255 may be a class or may mean 'ignore'",
    f"Give each class's value with {VALUES_SWITCH}; 255 is ignored unless it is listed. If some "
    "masks write a class as 1 and others as 255, export them all the same way.",
)
PALETTES_DIFFER = Issue(
    Severity.FATAL,
    "one value has different colours in different palette masks",
    f"If colour gives the class, use {PALETTE_SWITCH}; if the value, {VALUES_SWITCH}.",
)
ONE_LABEL = Issue(
    Severity.FATAL,
    "the masks hold fewer than two classes, so there is nothing to learn",
    f"Check the export, and {VALUES_SWITCH}.",
)
UNCLEAR_IGNORED = Issue(
    Severity.FATAL,
    "the last class is in no mask, so the classes may include the one that is ignored",
    f"If so, leave its name out. If not, give each class's value with {VALUES_SWITCH}.",
)
NO_PAIRS = Issue(Severity.FATAL, "no usable pairs of image and mask", "Check both folders.")


class Histogram(NamedTuple):
    values: np.ndarray
    pixels: np.ndarray


@dataclass
class Scan:
    """The image-mask pairs in two folders, and a histogram of each mask that was opened."""

    pairs: list[Pair]
    histograms: dict[str, Histogram]
    issues: IssueLog
    palette_clash: str = ""

    @property
    def mask_files(self) -> list[Path]:
        return [pair.mask for pair in self.pairs if isinstance(pair.mask, Path)]

    @property
    def stored_values(self) -> list[int]:
        histograms = self.histograms.values()
        return sorted({value for histogram in histograms for value in histogram.values.tolist()})


class MaskSet(NamedTuple):
    """One split's pairs and their encoding. It is valid only if ``issues`` has no errors."""

    pairs: list[Pair]
    encoding: Encoding
    pixels: dict[str, np.ndarray]  # Per-class pixel counts of each mask that was opened.
    issues: IssueLog


def pair_folders(source: DatasetSource, decode: bool = False) -> Scan:
    """Pair the files, and check their headers. With ``decode``, every image is fully decoded."""
    issues = IssueLog(source.labels, source.skip_bad)
    decode = decode or source.skip_bad  # Only decoding finds corrupt pixel data.
    return Scan(find_pairs(source, decode, issues), {}, issues)


def count_values(scan: Scan, encoding: Encoding | None, max_masks: int | None = None) -> None:
    """Count the values in every mask, or in ``max_masks`` evenly spaced ones, and drop bad masks.

    Masks that ``encoding`` reads by colour or threshold are converted to labels first.
    """
    converter = None if encoding is None or encoding.is_by_value else encoding
    masks = list(zip(scan.pairs, scan.mask_files, strict=True))
    is_sampled = masks and not scan.issues.skip_bad
    stride = math.ceil(len(masks) / max_masks) if max_masks and is_sampled else 1
    first_colours: dict[int, tuple[list[int], str]] = {}
    bad_names = set()
    for pair, mask in with_progress(masks[::stride], "Reading masks"):
        count = partial(_count_values, mask, converter)
        try:
            values, pixels, palette = cached(mask, f"values {converter}", count)
        except BadSample as error:
            scan.issues.add_error(error, mask.name)
            bad_names.add(pair.name)
            continue
        scan.histograms[pair.name] = Histogram(np.array(values), np.array(pixels))
        for value, colour in zip(values, palette, strict=False):
            first, where = first_colours.setdefault(value, (colour, mask.name))
            if first != colour:
                scan.palette_clash = f"{value} is {first} in {where}, {colour} in {mask.name}"
    scan.pairs = [pair for pair in scan.pairs if pair.name not in bad_names]


def _count_values(mask: Path, converter: Encoding | None) -> list[list[Any]]:
    """Return a mask's distinct values, their pixel counts, and their palette colours, if any."""
    if converter is None:
        stored, palette = label_maps.read_stored(mask)
    else:
        stored, palette = label_maps.read_labels(mask, converter), None
    counts = np.bincount(stored.ravel())
    values = np.flatnonzero(counts).tolist()
    colours = [palette[3 * value : 3 * value + 3] for value in values] if palette else []
    return [values, counts[values].tolist(), colours]


def resolve_encoding(encoding: Encoding, *scans: Scan) -> Encoding:
    """Read 0/255 masks of two classes as 0/1, and add an error if the values are ambiguous."""
    if (
        encoding.values
        or not encoding.is_by_value
        or encoding.reduce_zero_label
        or IGNORE in encoding.ignored
    ):
        return encoding
    issues = scans[0].issues
    for scan in scans:
        if scan.palette_clash:
            scan.issues.add(PALETTES_DIFFER, scan.palette_clash)
    stored = {value for scan in scans for value in scan.stored_values}
    stored -= set(encoding.ignored)
    if stored == {0, IGNORE} and encoding.num_classes == 2:
        issues.add(BINARY)
        return replace(encoding, values=[0, IGNORE])
    has_1_with_255 = any(
        {1, IGNORE} <= set(histogram.values.tolist())
        for scan in scans
        for histogram in scan.histograms.values()
    )
    if (
        any(scan.stored_values == [0, IGNORE] for scan in scans)
        or stored == {*encoding.class_values[:-1], IGNORE}  # 255 replaces the last class.
        or (stored == {0, 1, IGNORE} and encoding.num_classes == 2 and not has_1_with_255)
    ):
        issues.add(UNCLEAR_255, f"values {sorted(stored)}, with {encoding.num_classes} classes")
    return encoding


def check_ignored(encoding: Encoding, *scans: Scan) -> None:
    """Add an error if an ignored value seems to be named as a class, shifting all later labels."""
    last = encoding.class_values[-1]
    is_shifted = (
        not (encoding.values or encoding.colours) and min(encoding.ignored, default=last) < last
    )
    if is_shifted and not any(last in scan.stored_values for scan in scans):
        scans[0].issues.add(UNCLEAR_IGNORED, f"it would have the value {last}")


def apply_encoding(scan: Scan, encoding: Encoding, source: DatasetSource) -> MaskSet:
    """Check the counted values against the classes, and keep the pairs of the source's split."""
    issues = scan.issues
    pairs, pixels = [], {}
    table = label_maps.label_table(Encoding(encoding.num_classes) if encoding.colours else encoding)
    for pair, mask in zip(scan.pairs, scan.mask_files, strict=True):
        histogram = scan.histograms.get(pair.name)
        if histogram is not None:
            labels = table[histogram.values]
            if labels.min() < 0:
                unknown = label_maps.describe_unknown(histogram.values[labels < 0], encoding)
                issues.add(label_maps.BEYOND_CLASSES, f"{mask.name} ({unknown})")
                continue
            counts = np.bincount(labels, histogram.pixels, 256)
            pixels[pair.name] = counts[: encoding.num_classes].astype(int)
        pairs.append(pair)
    names, paths = [pair.name for pair in pairs], [str(pair.image) for pair in pairs]
    pairs = list(compress(pairs, in_split(names, source.holdout, paths)))
    excluded = set(source.exclude)
    pairs = [pair for pair in pairs if pair.name not in excluded]
    if not issues.errors and not pairs:
        issues.add(NO_PAIRS, str(source.images))
    return MaskSet(pairs, encoding, pixels, issues)


def read_masks(
    source: DatasetSource, encoding: Encoding, max_masks: int | None = None, decode: bool = False
) -> MaskSet:
    """Pair and check the files in two folders. With ``decode``, every image is fully decoded."""
    scan = pair_folders(source, decode)
    count_values(scan, encoding, max_masks)
    return apply_encoding(scan, resolve_encoding(encoding, scan), source)


def require_two_classes(masks: MaskSet) -> None:
    """Add an error if all masks were opened and together hold fewer than two classes."""
    all_opened = all(pair.name in masks.pixels for pair in masks.pairs)
    if not masks.issues.errors and all_opened and np.count_nonzero(total_pixels(masks)) < 2:
        masks.issues.add(ONE_LABEL)


def total_pixels(masks: MaskSet) -> Sequence[int]:
    opened = (masks.pixels[pair.name] for pair in masks.pairs if pair.name in masks.pixels)
    return sum(opened, np.zeros(masks.encoding.num_classes, int)).tolist()
