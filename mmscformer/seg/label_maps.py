"""Reads mask files into class labels, whether they store values, a palette or colours."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from ..data.images import open_image
from ..data.rle import Rle
from ..data.validation import BadSample, Issue, Severity, describe_option
from ..errors import ConfigError

VALUES_SWITCH = describe_option("--values", "values=[...]")
PALETTE_SWITCH = describe_option("--palette R,G,B ...", "colours=[[R, G, B], ...]")
IGNORE_SWITCH = describe_option("--ignore", "ignored=[...]")
IGNORE = 255
MAX_CLASSES = 255

LOSSY = Issue(
    Severity.RECORD,
    "masks in a lossy format such as JPEG, which invents labels at every edge",
    "Export them as PNG; converting the JPEGs will not help.",
)
COLOUR_MASK = Issue(
    Severity.RECORD,
    "colour masks",
    f"Give each class's colour with {PALETTE_SWITCH}.",
)
UNKNOWN_COLOUR = Issue(
    Severity.RECORD,
    "colours that are not in the palette",
    f"Add their classes, mark them as void with {IGNORE_SWITCH}, or export the masks without "
    "smoothed edges.",
)
BEYOND_CLASSES = Issue(
    Severity.RECORD,
    "labels beyond the classes",
    f"If such a label means void, use {IGNORE_SWITCH}; 255 always does. Otherwise name a class for "
    f"every label, or give each class's value with {VALUES_SWITCH}.",
)
FRACTIONAL = Issue(
    Severity.RECORD, "masks of fractional or negative values", "Export the labels as integers."
)

_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF")


class Polygons(NamedTuple):
    """A label map that is drawn from objects, in their order, on a background of 0."""

    size: tuple[int, int]  # Width, height.
    objects: list[tuple[int, Rle]]  # Each one's label and mask.


@dataclass(frozen=True)
class Encoding:
    """How the mask files encode each class.

    Attributes:
        num_classes: How many classes there are.
        values: Each class's value in a one-channel mask. By default, its label.
        colours: Each class's RGB in a colour or palette mask.
        reduce_zero_label: 0 means 'ignore', and the classes count from 1.
        ignored: More values that mean 'ignore', or colours if ``colours`` is set. Unless
            ``values`` is given, the classes take the remaining values in order.
        threshold: There are two classes, and the second has this value or a larger one. The masks
            may then have soft edges, or be JPEGs.
        alpha: ``threshold`` applies to the alpha channel.
    """

    num_classes: int
    values: Sequence[int] | None = None
    colours: Sequence[Sequence[int]] | None = None
    reduce_zero_label: bool = False
    ignored: Sequence[Any] = ()
    threshold: int | None = None
    alpha: bool = False

    @property
    def is_by_value(self) -> bool:
        """Whether each stored value stands for one class."""
        return not (self.colours or self.threshold)

    @property
    def class_values(self) -> list[int]:
        if self.values is not None:
            return list(self.values)
        free = (value for value in count(int(self.reduce_zero_label)) if value not in self.ignored)
        return list(islice(free, self.num_classes))

    def __post_init__(self) -> None:
        if not 2 <= self.num_classes <= MAX_CLASSES:
            raise ConfigError(
                f"Semantic segmentation takes 2 to {MAX_CLASSES} classes, the background included, "
                f"not {self.num_classes}."
            )
        for name, shape, maximum in (("values", (), 65535), ("colours", (3,), 255)):
            given = getattr(self, name)
            if given is not None and not _is_valid_table(
                given, (self.num_classes, *shape), maximum
            ):
                raise ConfigError(
                    f"{name} must hold a different {'RGB triple' if shape else 'integer'} from 0 "
                    f"to {maximum} for each of the {self.num_classes} classes, not {given}."
                )
        has_table = self.values or self.colours or self.reduce_zero_label or self.ignored
        if (self.threshold is not None or self.alpha) and (
            has_table or self.num_classes != 2 or (self.threshold or 0) < 1
        ):
            raise ConfigError(
                "A threshold is 1 or more, and separates exactly two classes. It cannot be "
                "combined with values, colours, ignored values or reduce_zero_label."
            )
        if self.reduce_zero_label and (self.values or self.colours):
            raise ConfigError("reduce_zero_label cannot be combined with values or colours.")
        taken = [*(self.colours or self.values or ()), *self.ignored]
        shape, maximum = ((3,), 255) if self.colours else ((), 65535)
        if self.ignored and not _is_valid_table(taken, (len(taken), *shape), maximum):
            raise ConfigError(
                f"The ignored entries must be {'R,G,B colours' if self.colours else 'mask values'} "
                f"that do not repeat and that no class uses, not {list(self.ignored)}."
            )


def _is_valid_table(given: Sequence[object], shape: tuple[int, ...], maximum: int) -> bool:
    """Return whether ``given`` has this shape, distinct rows, and integers up to ``maximum``."""
    try:
        array = np.array(given)
    except ValueError:
        return False
    if array.shape != shape or array.dtype.kind != "i":
        return False
    is_in_range = 0 <= array.min() <= array.max() <= maximum
    return is_in_range and len(np.unique(array, axis=0)) == len(array)


def is_lossy(file_format: str, path: str | Path) -> bool:
    if file_format == "WEBP":
        return b"VP8L" not in Path(path).read_bytes()[:4096]
    return file_format in _LOSSY_FORMATS


def read_stored(path: str | Path, by_colour: bool = False) -> tuple[np.ndarray, list[int] | None]:
    """Return a mask's (H, W) values, or its (H, W, 3) RGB if ``by_colour``, and its palette."""
    with open_image(path) as image:
        if is_lossy(image.format or "", path):
            raise BadSample(LOSSY, image.format or "")
        palette = image.getpalette() if image.mode in ("P", "PA") else None
        if by_colour or image.mode in ("CMYK", "YCbCr"):
            image = image.convert("RGB")
        stored = np.asarray(image)
    if stored.ndim == 3 and stored.shape[2] == 2:
        stored = stored[..., 0]
    elif stored.ndim == 3:
        stored = stored[..., :3]
        if by_colour:
            return stored, None
        if (stored[..., 0] != stored[..., 1]).any() or (stored[..., 0] != stored[..., 2]).any():
            raise BadSample(COLOUR_MASK)
        stored = stored[..., 0]
    if stored.dtype == bool:
        return stored.astype(np.uint8), None
    if stored.dtype.kind != "u":
        if not (0 <= stored.min() <= stored.max() <= 65535) or (stored % 1).any():
            raise BadSample(FRACTIONAL)
        stored = stored.astype(np.uint16)
    return stored, palette


def _read_shades(path: str | Path, alpha: bool) -> np.ndarray:
    with open_image(path) as image:
        if alpha:
            return np.asarray(image.convert("RGBA").getchannel("A"))
        if len(image.getbands()) == 1 and image.mode != "1":
            return np.asarray(image)
        return np.asarray(image.convert("RGB")).max(axis=2)


def read_labels(path: str | Path | Polygons, encoding: Encoding) -> np.ndarray:
    """Return (H, W) 8-bit labels, with 255 where the mask says 'ignore'."""
    if isinstance(path, Polygons):
        drawn = np.zeros(path.size[::-1], np.uint8, order="F")  # As pycocotools decodes.
        for label, rle in path.objects:
            np.copyto(drawn, np.uint8(label), where=mask_utils.decode(rle).view(bool))
        return np.ascontiguousarray(drawn)
    if encoding.threshold:
        return (_read_shades(path, encoding.alpha) >= encoding.threshold).astype(np.uint8)
    stored, _ = read_stored(path, encoding.colours is not None)
    if stored.ndim == 3:
        labels = _labels_of_colours(stored, [*(encoding.colours or ()), *encoding.ignored])
        return np.where(labels < encoding.num_classes, labels, IGNORE).astype(np.uint8)
    labels = label_table(encoding)[stored]
    if labels.min() < 0:
        raise BadSample(BEYOND_CLASSES, describe_unknown(np.unique(stored[labels < 0]), encoding))
    return labels.astype(np.uint8)


def label_table(encoding: Encoding) -> np.ndarray:
    """Return a lookup table from stored values to labels, with -1 for unknown values."""
    table = np.full(65536, -1, np.int16)
    table[[IGNORE, 0] if encoding.reduce_zero_label else IGNORE] = IGNORE
    table[list(encoding.ignored)] = IGNORE
    table[encoding.class_values] = np.arange(encoding.num_classes)
    return table


def describe_unknown(values: np.ndarray, encoding: Encoding) -> str:
    shown = ", ".join(map(str, values[:5].tolist())) + (", ..." if len(values) > 5 else "")
    return f"label {shown}, with {encoding.num_classes} classes"


def _labels_of_colours(rgb: np.ndarray, colours: Sequence[Sequence[int]]) -> np.ndarray:
    def packed(array: np.ndarray) -> np.ndarray:
        red, green, blue = (array[..., i].astype(np.int32) for i in range(3))
        return red << 16 | green << 8 | blue

    pixels, known = packed(rgb), packed(np.array(colours))
    order = known.argsort().astype(np.uint16)
    labels = order[np.searchsorted(known[order], pixels).clip(max=len(known) - 1)]
    is_unknown = known[labels] != pixels
    if is_unknown.any():
        raise BadSample(UNKNOWN_COLOUR, ",".join(map(str, rgb[is_unknown][0].tolist())))
    return labels
