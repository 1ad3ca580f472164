"""The one reader of image and mask folders, behind training, scoring and the checks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..console import with_progress
from ..data.splits import Holdout, in_split
from ..data.validation import BadSample, Issue, IssueLog, Severity
from ..data.validation_cache import recall
from . import label_maps
from .label_maps import IGNORE, PALETTE_SWITCH, VALUES_SWITCH, Encoding
from .pairing import Pair, find_pairs

BINARY = Issue(Severity.NOTE, "the masks hold only 0 and 255", "255 is read as label 1.")
UNCLEAR_255 = Issue(
    Severity.FATAL,
    "255 may be a class or may mean 'ignore'",
    f"Give each class's value with {VALUES_SWITCH}; 255 is ignored unless it is listed. If some "
    "masks write a class as 1 and others as 255, export them alike.",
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


@dataclass(frozen=True)
class MaskSource:
    """Two folders, and how to read them. docs/data.md explains the options."""

    images: str
    masks: str
    ignore_exif: bool = False
    skip_bad: bool = False
    holdout: Holdout | None = None
    white: int | None = None


class Histogram(NamedTuple):
    values: np.ndarray
    pixels: np.ndarray


@dataclass
class Folders:
    """The pairs, and what each mask that was opened stores."""

    pairs: list[Pair]
    histograms: dict[str, Histogram]
    issues: IssueLog
    palette_clash: str = ""

    @property
    def stored_values(self) -> list[int]:
        return sorted(
            {value for each in self.histograms.values() for value in each.values.tolist()}
        )


class Masks(NamedTuple):
    """Use these only if ``issues`` has no errors."""

    pairs: list[Pair]
    encoding: Encoding
    pixels: dict[str, np.ndarray]  # Of each class, for each mask that was opened.
    issues: IssueLog


def scan_folders(
    source: MaskSource,
    colours: Encoding | None = None,
    at_most: int | None = None,
    decode: bool = False,
) -> Folders:
    """Pair the files, and count the values in the masks: all, or ``at_most`` evenly spread ones.

    With a ``colours`` encoding the masks are read through it, so the values counted are labels.
    """
    issues = IssueLog(source.masks, source.skip_bad)
    decode = decode or source.skip_bad  # Or an image that is broken inside would be kept.
    pairs = find_pairs(
        Path(source.images), Path(source.masks), source.ignore_exif, decode, issues, source.white
    )
    folders = Folders(pairs, {}, issues)
    stride = math.ceil(len(pairs) / at_most) if at_most and pairs and not source.skip_bad else 1
    first_colours: dict[int, tuple[list[int], str]] = {}
    faulty = set()
    for pair in with_progress(pairs[::stride], "Reading masks"):
        try:
            counted = recall(pair.mask, f"values {colours}", partial(_count, pair.mask, colours))
        except BadSample as error:
            issues.file(error, pair.mask.name)
            faulty.add(pair.name)
            continue
        values, pixels, palette = counted
        folders.histograms[pair.name] = Histogram(np.array(values), np.array(pixels))
        for value, colour in zip(values, palette, strict=False):
            first, where = first_colours.setdefault(value, (colour, pair.mask.name))
            if first != colour:
                folders.palette_clash = (
                    f"{value} is {first} in {where}, {colour} in {pair.mask.name}"
                )
    folders.pairs = [pair for pair in pairs if pair.name not in faulty]
    return folders


def _count(mask: Path, colours: Encoding | None) -> list[list[Any]]:
    """The values in a mask, each one's pixels, and with a palette each one's colour."""
    if colours is None:
        stored, palette = label_maps.read_stored(mask)
    else:
        stored, palette = label_maps.read_labels(mask, colours), None
    counts = np.bincount(stored.ravel())
    values = np.flatnonzero(counts).tolist()
    shown = [palette[3 * value : 3 * value + 3] for value in values] if palette else []
    return [values, counts[values].tolist(), shown]


def settle_encoding(encoding: Encoding, *all_folders: Folders) -> Encoding:
    """Read 0/255 masks of two classes as 0/1, and file an error where the values are unclear."""
    if (
        encoding.values
        or encoding.colours
        or encoding.reduce_zero_label
        or IGNORE in encoding.ignored
    ):
        return encoding
    issues = all_folders[0].issues
    for folders in all_folders:
        if folders.palette_clash:
            folders.issues.add(PALETTES_DIFFER, folders.palette_clash)
    stored = {value for folders in all_folders for value in folders.stored_values}
    stored -= set(encoding.ignored)
    if stored == {0, IGNORE} and encoding.num_classes == 2:
        issues.add(BINARY)
        return replace(encoding, values=[0, IGNORE])
    kinds = {frozenset(h.values.tolist()) for each in all_folders for h in each.histograms.values()}
    never_beside_1 = not any({1, IGNORE} <= kind for kind in kinds)
    if (
        any(folders.stored_values == [0, IGNORE] for folders in all_folders)
        or stored == {*encoding.class_values[:-1], IGNORE}  # In place of the last class.
        or (stored == {0, 1, IGNORE} and encoding.num_classes == 2 and never_beside_1)
    ):
        issues.add(UNCLEAR_255, f"values {sorted(stored)}, with {encoding.num_classes} classes")
    return encoding


def check_ignored(encoding: Encoding, *all_folders: Folders) -> None:
    """With 'void' among the names, every class after it would get its neighbour's pixels."""
    last = encoding.class_values[-1]
    is_shifted = (
        not (encoding.values or encoding.colours) and min(encoding.ignored, default=last) < last
    )
    if is_shifted and not any(last in folders.stored_values for folders in all_folders):
        all_folders[0].issues.add(UNCLEAR_IGNORED, f"it would have the value {last}")


def apply_encoding(folders: Folders, encoding: Encoding, source: MaskSource) -> Masks:
    """Check the counted values against the classes, and keep the source's part of the pairs."""
    issues, pairs, pixels = folders.issues, [], {}
    table = label_maps.label_table(Encoding(encoding.num_classes) if encoding.colours else encoding)
    for pair in folders.pairs:
        if histogram := folders.histograms.get(pair.name):
            labels = table[histogram.values]
            if labels.min() < 0:
                unknown = label_maps.describe_unknown(histogram.values[labels < 0], encoding)
                issues.add(label_maps.BEYOND_CLASSES, f"{pair.mask.name} ({unknown})")
                continue
            pixels[pair.name] = np.bincount(labels, histogram.pixels, 256)[
                : encoding.num_classes
            ].astype(int)
        pairs.append(pair)
    names, paths = [pair.name for pair in pairs], [str(pair.image) for pair in pairs]
    pairs = list(compress(pairs, in_split(names, source.holdout, paths)))
    if not issues.errors and not pairs:
        issues.add(NO_PAIRS, source.images)
    return Masks(pairs, encoding, pixels, issues)


def read_masks(
    source: MaskSource, encoding: Encoding, at_most: int | None = None, decode: bool = False
) -> Masks:
    """Pair and check two folders, without changing them. ``decode`` reads every image whole."""
    folders = scan_folders(source, encoding if encoding.colours else None, at_most, decode)
    return apply_encoding(folders, settle_encoding(encoding, folders), source)


def require_two_classes(masks: Masks) -> None:
    """File an error if training could learn nothing. A sample of the masks is no proof of that."""
    is_all_read = all(pair.name in masks.pixels for pair in masks.pairs)
    if not masks.issues.errors and is_all_read and np.count_nonzero(total_pixels(masks)) < 2:
        masks.issues.add(ONE_LABEL)


def total_pixels(masks: Masks) -> Sequence[int]:
    opened = (masks.pixels[pair.name] for pair in masks.pairs if pair.name in masks.pixels)
    return sum(opened, np.zeros(masks.encoding.num_classes, int)).tolist()
