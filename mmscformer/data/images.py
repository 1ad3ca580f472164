"""Reads images the same way for training, validation and prediction."""

import io
import os
import struct
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from . import bit_depth
from .bit_depth import WHITE_16_BIT, Levels
from .image_formats import (
    EXTRA_BAND,
    check_single_page,
    has_extra_band,
    is_high_bit_depth,
    is_misread,
    is_tiff,
    read_bands,
    verify_jpeg,
)
from .validation import BadSample, Issue, IssueLog, Severity, describe_option, raising_data_errors
from .validation_cache import cached

_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .avif .jp2"
# Pillow needs a plugin for these. They are listed so that they are reported, not silently skipped.
_PLUGIN_SUFFIXES = ".heic .heif .jxl .dng .dcm"
IMAGE_SUFFIXES = frozenset(_SUFFIXES.split() + _PLUGIN_SUFFIXES.split())
MAX_PIXELS = 2**28  # 268 megapixels
UNREADABLE = Issue(Severity.RECORD, "unreadable or truncated images", "Replace them.")
TOO_LARGE = Issue(Severity.RECORD, f"images of over {MAX_PIXELS:,} pixels", "Cut them into tiles.")
NO_RANGE = Issue(
    Severity.RECORD,
    "images of floating-point or signed values, which have no fixed range",
    "Convert them to 8 or 16 bits.",
)
EXIF_IGNORED_BY_LABELS = Issue(
    Severity.RECORD,
    "images with an EXIF rotation whose labels fit the stored, unrotated pixels",
    f"If the labelling tool showed them unrotated, use {describe_option('--ignore-exif')}. If it "
    "showed them upright, swap the width and height that the labels state.",
)
EXIF_UNCHECKABLE = Issue(
    Severity.NOTE,
    "images with an EXIF rotation that cannot be checked against their labels' size",
    "They are rotated upright. If the labels then miss their objects, use "
    f"{describe_option('--ignore-exif')}.",
)
ANIMATED = Issue(Severity.NOTE, "animations", "Their first frame is read.")
FLATTENED = Issue(
    Severity.NOTE,
    "drawings that are visible only in their alpha channel",
    "Dark ones are put on white, and light ones on black.",
)
_ISSUE_BY_REMARK = {"animated": ANIMATED, "band": EXTRA_BAND, "ink": FLATTENED}
_ORIENTATION_TAG = 0x0112
# For each EXIF orientation: whether to transpose, then the steps down the rows and the columns.
_EXIF_TRANSFORMS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_LEVEL_TOLERANCE = 32  # 8-bit values that are closer than this count as equal.
_SIGNIFICANT_FRACTION = 0.25


class Header(NamedTuple):
    stored_size: tuple[int, int]  # Width, height.
    orientation: int
    format: str
    mode: str
    remarks: tuple[str, ...] = ()  # Keys of _ISSUE_BY_REMARK.
    levels: Levels | None = None  # Only for a 16-bit image that was decoded.

    def size(self, ignore_exif: bool = False) -> tuple[int, int]:
        """Return the width and height that the image has after ``read_image``."""
        is_sideways = self.orientation >= 5 and not ignore_exif
        return self.stored_size[::-1] if is_sideways else self.stored_size


class _LiftPillowLimit:
    """Lifts Pillow's size limit. All threads share it, so the last reader restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._limit = Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = None
            self._readers += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                Image.MAX_IMAGE_PIXELS = self._limit


_NO_PILLOW_LIMIT = _LiftPillowLimit()


@contextmanager
def open_image(file: str | Path | io.IOBase) -> Iterator[Image.Image]:
    """Open with Pillow, under our size limit in place of its own. Any failure becomes BadSample."""
    try:
        with _NO_PILLOW_LIMIT, Image.open(file) as image:  # type: ignore[arg-type]
            if image.width * image.height > MAX_PIXELS:
                raise BadSample(TOO_LARGE, f"{image.width}x{image.height}")
            yield image
    except Image.UnidentifiedImageError as error:
        raise BadSample(UNREADABLE, "unknown image format, or an incomplete header") from error
    except (OSError, SyntaxError, ValueError, EOFError, cv2.error) as error:
        raise BadSample(UNREADABLE, getattr(error, "strerror", None) or str(error)) from error


def _orientation(image: Image.Image) -> int:
    # Avoid getexif(), which decodes a whole PNG to look for a tag after the pixels.
    if not image.info.get("exif"):
        return 1
    exif = Image.Exif()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exif.load(image.info["exif"])
            orientation = exif.get(_ORIENTATION_TAG)
        except Exception:  # Viewers show an image with broken EXIF as it is stored.
            return 1
    return orientation if orientation in _EXIF_TRANSFORMS else 1


def _is_rotated_tiff(image: Image.Image) -> bool:
    """Return whether a TIFF has an orientation tag, which Pillow applies itself when loading."""
    return getattr(image, "tag_v2", {}).get(_ORIENTATION_TAG, 1) != 1


def read_header(path: str | Path, decode: bool = False) -> Header:
    """Check an image quickly. It is decoded only if asked, or if it lacks an end marker."""
    key = "pixels" if decode else "header"
    fields = cached(path, key, lambda: _inspect(path, decode))
    size, orientation, file_format, mode, remarks, levels = fields
    levels = Levels(*levels) if levels else None
    return Header(tuple(size), orientation, file_format, mode, tuple(remarks), levels)


def checked_header(
    path: str | Path, name: str, decode: bool, white: int | None, issues: IssueLog
) -> Header:
    """Return an image's header, add its notes to ``issues``, and check it against ``white``."""
    header = read_header(path, decode or (white or WHITE_16_BIT) < WHITE_16_BIT)
    for remark in header.remarks:
        issues.add(_ISSUE_BY_REMARK[remark], name)
    if white:
        bit_depth.check_brightness(header.levels, white)
        if bit_depth.is_nearly_black(header.levels, white):
            issues.add(bit_depth.NEARLY_BLACK, name)
    return header


class _NeedsTifffile(Exception):
    """Raised for a TIFF that Pillow cannot read correctly, and that needs ``_read_tiff``."""


@contextmanager
def _open_or_defer(path: str | Path) -> Iterator[Image.Image]:
    """Like ``open_image``, but raise _NeedsTifffile if Pillow cannot read a TIFF correctly."""
    try:
        with open_image(path) as image:
            if is_misread(image):
                raise _NeedsTifffile
            check_single_page(image)
            yield image
    except BadSample as error:
        if isinstance(error.__cause__, Image.UnidentifiedImageError) and is_tiff(path):
            raise _NeedsTifffile from error
        raise


def _read_tiff(path: str | Path) -> np.ndarray:
    try:
        return _to_unsigned_bgr(read_bands(path, MAX_PIXELS))
    except (OSError, ValueError, struct.error) as error:
        raise BadSample(UNREADABLE, str(error)) from error


def _to_unsigned_bgr(bands: np.ndarray) -> np.ndarray:
    if bands.dtype.kind == "f" or bands.min() < 0 or bands.max() > WHITE_16_BIT:
        raise BadSample(NO_RANGE)
    bands = bands if bands.dtype == np.uint8 else bands.astype(np.uint16)
    return bands.repeat(3 // bands.shape[2], axis=2)[..., ::-1]


def _inspect(path: str | Path, decode: bool) -> list[Any]:
    """Return a Header's fields as a list. Checkpoints store a digest of its repr."""
    try:
        with _open_or_defer(path) as image:
            if image.mode == "F":
                raise BadSample(NO_RANGE)
            file_format = image.format or ""
            stored = [list(image.size), int(_orientation(image)), file_format, image.mode]
            remarks = ["band"] if has_extra_band(image) else []
            # An MPO's second frame is a depth map or a preview, so it is not an animation.
            if file_format in ("JPEG", "MPO"):
                is_verified = decode and verify_jpeg(path)
                if not is_verified and (decode or not _has_end_marker(path, file_format)):
                    image.load()
                return [*stored, remarks, None]
            if file_format != "TIFF" and getattr(image, "is_animated", False):
                remarks.append("animated")
            levels = None
            if decode or image.mode == "I" or not _has_end_marker(path, file_format):
                image.load()
                pixels, is_flattened = _decode(image, path)
                if is_flattened:
                    remarks.append("ink")
                levels = bit_depth.levels_of(pixels)
            return [*stored, remarks, levels]
    except _NeedsTifffile:
        pixels = _read_tiff(path)
        return [list(pixels.shape[1::-1]), 1, "TIFF", "RGB", [], bit_depth.levels_of(pixels)]


def _has_end_marker(path: str | Path, file_format: str) -> bool:
    marker = _END_MARKERS.get(file_format)
    if not marker:
        return False
    with open(path, "rb") as file:  # noqa: PTH123  # Path is slow for 100,000 images.
        file.seek(-len(marker), os.SEEK_END)
        return file.read() == marker


def read_stored_pixels(path: str | Path) -> tuple[np.ndarray, int]:
    """Return the stored pixels as (H, W, 3) BGR of 8 or 16 bits, and the EXIF orientation."""
    try:
        with _open_or_defer(path) as image:
            orientation = _orientation(image)
            return _decode(image, path)[0], orientation
    except _NeedsTifffile:
        return _read_tiff(path), 1


def _decode(image: Image.Image, path: str | Path) -> tuple[np.ndarray, bool]:
    """Return the BGR pixels, and whether they were flattened onto a plain background."""
    marker = _END_MARKERS.get(image.format or "")
    is_colour = image.mode == "RGB" or (image.mode == "RGBA" and is_high_bit_depth(image))
    is_plain_tiff = image.format == "TIFF" and is_colour and not _is_rotated_tiff(image)
    flattened = _flatten_drawing(image)
    if flattened is not None:
        return flattened[..., ::-1], True
    if (marker and image.mode != "CMYK") or is_plain_tiff:
        # Decode with OpenCV, as the toolboxes do, so that ordinary images come out identical.
        encoded = np.fromfile(path, np.uint8)
        if marker and encoded[-len(marker) :].tobytes() != marker:
            image.load()  # Raises for a truncated file, which OpenCV would silently pad.
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        pixels = cv2.imdecode(encoded, flags)
        if pixels is not None:
            return pixels, False
    return _pillow_to_bgr(image), False


def _pillow_to_bgr(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return _to_unsigned_bgr(np.asarray(image)[..., None])
    return np.asarray(image.convert("RGB"))[..., ::-1]


def from_pillow(image: Image.Image, white: int = WHITE_16_BIT) -> np.ndarray:
    """Convert a PIL image to 8-bit BGR as ``read_image`` would, but without any EXIF rotation."""
    flattened = _flatten_drawing(image)
    if flattened is not None:
        return flattened[..., ::-1]
    return bit_depth.to_8_bits(_pillow_to_bgr(image), white)


def read_image(
    path: str | Path, ignore_exif: bool = False, white: int = WHITE_16_BIT
) -> np.ndarray:
    """Return an image upright, as (H, W, 3) 8-bit BGR.

    Args:
        path: The file.
        ignore_exif: Leave the pixels as they are stored.
        white: The value in a 16-bit image that becomes 255, such as 4095 for a 12-bit sensor.
    """
    pixels, orientation = read_stored_pixels(path)
    pixels = bit_depth.to_8_bits(pixels, white)
    if orientation in _EXIF_TRANSFORMS and not ignore_exif:
        transpose, row_step, column_step = _EXIF_TRANSFORMS[orientation]
        pixels = (pixels.swapaxes(0, 1) if transpose else pixels)[::row_step, ::column_step]
    return np.require(pixels, requirements=["C", "W"])


def read_as_dataset(settings: Mapping[str, Any], path: str) -> np.ndarray:
    """Read an image as the dataset with these settings does."""
    with raising_data_errors(path):
        return read_image(
            path, settings.get("ignore_exif", False), settings.get("white", WHITE_16_BIT)
        )


def check_size(
    header: Header, labelled: tuple[int, int], ignore_exif: bool, mismatch: Issue
) -> None:
    """Raise BadSample unless the labels were made for an image of this size."""
    size = header.size(ignore_exif)
    if size == labelled:
        return
    if header.stored_size == labelled:
        raise BadSample(EXIF_IGNORED_BY_LABELS, f"EXIF orientation {header.orientation}")
    raise BadSample(mismatch, f"image {size[0]}x{size[1]}, labels {labelled[0]}x{labelled[1]}")


def is_rotation_ambiguous(header: Header, ignore_exif: bool) -> bool:
    return header.orientation != 1 and not ignore_exif and header.size() == header.stored_size


def _flatten_drawing(image: Image.Image) -> np.ndarray | None:
    """Return a transparent drawing as RGB on a plain background, or None for any other image.

    In a drawing, many visible pixels have the same colour as the transparent ones, so they would
    vanish if the alpha channel were just dropped.
    """
    if image.mode not in ("RGBA", "LA", "PA") and "transparency" not in image.info:
        return None
    if image.mode.startswith("I"):
        return None
    rgba = np.asarray(image.convert("RGBA"))
    alpha = rgba[..., 3]
    min_alpha = alpha.min()
    if min_alpha == alpha.max() or min_alpha > _LEVEL_TOLERANCE:
        return None
    hidden = rgba[alpha == min_alpha][:, :3].astype(np.int16)
    visible = rgba[alpha > min_alpha][:, :3].astype(np.int16)
    colour = np.median(hidden, axis=0)
    hidden_matching, visible_matching = (
        (np.abs(pixels - colour).max(axis=1) < _LEVEL_TOLERANCE).mean()
        for pixels in (hidden, visible)
    )
    if hidden_matching < 1 - _SIGNIFICANT_FRACTION or visible_matching < _SIGNIFICANT_FRACTION:
        return None
    background = Image.new("RGBA", image.size, "white" if colour.mean() < 128 else "black")
    return np.asarray(Image.alpha_composite(background, Image.fromarray(rgba)))[..., :3]
