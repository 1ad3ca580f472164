"""TIFFs with more in them than a picture viewer shows: bands and pages."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from ..extras import require
from .findings import Fault, Faulty, Severity

BANDS = Fault(
    Severity.RECORD, "pictures with bands that cannot be read", "Export the 1 or 3 that matter."
)
PAGES = Fault(
    Severity.RECORD,
    "TIFFs of several pages, such as slices or channels",
    "Export the page that was labelled, or merge 3 channels into one RGB picture.",
)
NO_CODEC = Fault(
    Severity.RECORD, "TIFFs whose compression needs another package", "pip install imagecodecs."
)
EXTRA_BAND = Fault(Severity.NOTE, "RGB pictures with further bands", "Only the RGB is read.")

_SUBFILE, _BITS, _PHOTOMETRIC, _SAMPLES, _PLANAR, _EXTRA = 254, 258, 262, 277, 284, 338
_GREY, _RGB = (0, 1), 2
_ALPHAS = (1, 2)
_PREVIEW_OR_MASK = 0b101
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_tiff(path: str | Path) -> bool:
    with Path(path).open("rb") as file:
        return file.read(4) in _SIGNATURES


def is_deep(image: Image.Image) -> bool:
    return bool(np.max(_tags(image).get(_BITS, 1)) > 8)


def _tags(image: Image.Image) -> dict:
    return getattr(image, "tag_v2", {})


def _bands(image: Image.Image) -> int:
    tags = _tags(image)
    return tags.get(_SAMPLES, 1) - sum(kind in _ALPHAS for kind in tags.get(_EXTRA, ()))


def has_extra_band(image: Image.Image) -> bool:
    return _tags(image).get(_PHOTOMETRIC) == _RGB and _bands(image) > 3 and image.mode != "RGBA"


def is_misread(image: Image.Image) -> bool:
    """Whether Pillow or OpenCV would give its first band alone, or scramble them."""
    tags = _tags(image)
    is_deep_planar = tags.get(_PLANAR) == 2 and is_deep(image)
    return _bands(image) > 1 and (tags.get(_PHOTOMETRIC) in _GREY or is_deep_planar)


def refuse_pages(image: Image.Image) -> None:
    """Previews, and the smaller levels of a pyramid, are no pages."""
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        size = image.size
        pages = sum(
            page.size == size and not _tags(page).get(_SUBFILE, 0) & _PREVIEW_OR_MASK
            for page in ImageSequence.Iterator(image)
        )
        image.seek(0)
        if pages > 1:
            raise Faulty(PAGES, f"{pages} pages")


def read_bands(path: str | Path, most_pixels: int) -> np.ndarray:
    """The stored values as (H, W, 1 or 3). Raises ValueError if the file is broken."""
    with require("tifffile").TiffFile(path) as file:
        if not file.pages:
            raise ValueError("only its start is there")
        page = file.pages[0]
        bands = page.samplesperpixel - sum(kind in _ALPHAS for kind in page.extrasamples)
        if bands not in (1, 3):
            raise Faulty(BANDS, f"{bands} bands; only 1 or 3 are read")
        others = itertools.islice(file.pages, 1, None)
        if pages := sum(p.shape == page.shape and not p.is_reduced for p in others):
            raise Faulty(PAGES, f"{pages + 1} pages")
        if page.imagewidth * page.imagelength > most_pixels:
            raise ValueError(f"over {most_pixels:,} pixels")
        try:
            pixels = page.asarray(squeeze=False)[:, 0]  # Planes, rows, columns, samples.
        except Exception as error:  # Each codec has errors of its own.
            if "imagecodecs" in str(error):
                raise Faulty(NO_CODEC, page.compression.name) from error
            raise ValueError(str(error)) from error
    return np.concatenate(list(pixels), axis=-1)[..., :bands]
