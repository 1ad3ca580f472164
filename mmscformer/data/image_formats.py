"""Handles what Pillow and OpenCV miss: corrupt JPEG data, and the bands and pages of TIFFs."""

import functools
import itertools
import re
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image, ImageSequence

from ..console import warn
from ..errors import MissingDependencyError
from ..extras import require
from .validation import BadSample, Issue, Severity

DAMAGED_JPEG = Issue(Severity.RECORD, "JPEGs that are damaged inside", "Replace them.")
UNSUPPORTED_BANDS = Issue(
    Severity.RECORD, "images with bands that cannot be read", "Export the 1 or 3 that matter."
)
MULTIPLE_PAGES = Issue(
    Severity.RECORD,
    "TIFFs with several pages, such as slices or channels",
    "Export the page that was labelled, or merge 3 channels into one RGB image.",
)
NO_CODEC = Issue(
    Severity.RECORD, "TIFFs whose compression needs another package", "pip install imagecodecs."
)
EXTRA_BAND = Issue(Severity.NOTE, "RGB images with extra bands", "Only R, G and B are read.")

_EXTRANEOUS_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd([0-79])")
_MAX_HARMLESS_BYTES = 16  # Some cameras write a few extraneous bytes.
# TIFF tag numbers and tag values.
_SUBFILE, _BITS, _PHOTOMETRIC, _SAMPLES, _PLANAR, _EXTRA = 254, 258, 262, 277, 284, 338
_GREY, _RGB = (0, 1), 2
_ALPHAS = (1, 2)
_PREVIEW_OR_MASK = 0b101
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@functools.cache
def _strict_decoder() -> ModuleType | None:
    try:
        return require("simplejpeg")
    except MissingDependencyError as error:
        warn(f"JPEGs are not checked for damage: {error}")
        return None


def verify_jpeg(path: str | Path) -> bool:
    """Return True if a JPEG is intact and False if that is unknown. Raise BadSample if corrupt."""
    decoder = _strict_decoder()
    if decoder is None:
        return False
    encoded = Path(path).read_bytes()
    try:
        decoder.decode_jpeg(encoded, "GRAY", min_height=1, min_width=1)  # At an eighth of its size.
    except ValueError as error:
        if _is_damage(str(error), encoded):
            raise BadSample(DAMAGED_JPEG, str(error)) from error
        return False
    return True


def _is_damage(message: str, encoded: bytes) -> bool:
    match = _EXTRANEOUS_BYTES.search(message)
    if not match:
        return "Corrupt JPEG data" in message and not re.search("extraneous|ICC", message)
    count = int(match[1])
    end = encoded.rfind(b"\xff\xd9")
    is_padding = match[2] == "9" and len(set(encoded[end - count : end])) == 1
    return count > _MAX_HARMLESS_BYTES and not is_padding


def is_tiff(path: str | Path) -> bool:
    with Path(path).open("rb") as file:
        return file.read(4) in _TIFF_SIGNATURES


def is_high_bit_depth(image: Image.Image) -> bool:
    return bool(np.max(_tags(image).get(_BITS, 1)) > 8)


def _tags(image: Image.Image) -> dict:
    return getattr(image, "tag_v2", {})


def _num_bands(image: Image.Image) -> int:
    tags = _tags(image)
    return tags.get(_SAMPLES, 1) - sum(kind in _ALPHAS for kind in tags.get(_EXTRA, ()))


def has_extra_band(image: Image.Image) -> bool:
    return _tags(image).get(_PHOTOMETRIC) == _RGB and _num_bands(image) > 3 and image.mode != "RGBA"


def is_misread(image: Image.Image) -> bool:
    """Return whether Pillow or OpenCV would read only a TIFF's first band, or mix the bands up."""
    tags = _tags(image)
    is_high_bit_planar = tags.get(_PLANAR) == 2 and is_high_bit_depth(image)
    return _num_bands(image) > 1 and (tags.get(_PHOTOMETRIC) in _GREY or is_high_bit_planar)


def check_single_page(image: Image.Image) -> None:
    """Raise BadSample for a multi-page TIFF. Previews and pyramid levels do not count as pages."""
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        size = image.size
        pages = sum(
            page.size == size and not _tags(page).get(_SUBFILE, 0) & _PREVIEW_OR_MASK
            for page in ImageSequence.Iterator(image)
        )
        image.seek(0)
        if pages > 1:
            raise BadSample(MULTIPLE_PAGES, f"{pages} pages")


def read_bands(path: str | Path, max_pixels: int) -> np.ndarray:
    """Return a TIFF's stored values as (H, W, 1 or 3). Raise ValueError if the file is broken."""
    with require("tifffile").TiffFile(path) as file:
        if not file.pages:
            raise ValueError("the file ends before its first page")
        page = file.pages[0]
        bands = page.samplesperpixel - sum(kind in _ALPHAS for kind in page.extrasamples)
        if bands not in (1, 3):
            raise BadSample(UNSUPPORTED_BANDS, f"{bands} bands; only 1 or 3 are read")
        others = itertools.islice(file.pages, 1, None)
        pages = 1 + sum(other.shape == page.shape and not other.is_reduced for other in others)
        if pages > 1:
            raise BadSample(MULTIPLE_PAGES, f"{pages} pages")
        if page.imagewidth * page.imagelength > max_pixels:
            raise ValueError(f"over {max_pixels:,} pixels")
        try:
            pixels = page.asarray(squeeze=False)[:, 0]  # Planes, rows, columns, samples.
        except Exception as error:  # Each codec has errors of its own.
            if "imagecodecs" in str(error):
                raise BadSample(NO_CODEC, page.compression.name) from error
            raise ValueError(str(error)) from error
    return np.concatenate(list(pixels), axis=-1)[..., :bands]
