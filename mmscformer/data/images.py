"""Reads images the same way for training, validation and prediction."""

import io
import os
import struct
import threading
import warnings
from collections.abc import Collection, Iterator, Mapping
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
    has_extra_band,
    is_deep,
    is_misread,
    is_proved_whole,
    is_tiff,
    read_bands,
    refuse_pages,
)
from .validation import BadSample, Issue, IssueLog, Severity, raising_data_errors, switch
from .validation_cache import recall

_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .avif .jp2"
IMAGE_SUFFIXES = frozenset(_SUFFIXES.split())
# Pillow needs a plug-in for these. They are found all the same, to be reported and not missed.
_FOREIGN_SUFFIXES = ".heic .heif .jxl .dng .dcm"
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
    f"If the labelling tool ignored EXIF, use {switch('--ignore-exif')}.",
)
EXIF_UNCHECKABLE = Issue(
    Severity.NOTE,
    "images with an EXIF rotation that their labels' size neither confirms nor rules out",
    "They are turned upright; if the labels then miss their objects, use "
    f"{switch('--ignore-exif')}.",
)
ANIMATED = Issue(Severity.NOTE, "animations", "Their first frame is read.")
FLATTENED = Issue(
    Severity.NOTE,
    "drawings that show only through their transparency",
    "Dark ones are put on white, and light ones on black.",
)
_REMARKS = {"animated": ANIMATED, "band": EXTRA_BAND, "ink": FLATTENED}
_ORIENTATION_TAG = 0x0112
# For each EXIF orientation: whether to transpose, then the steps down the rows and the columns.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_ALIKE = 32  # Levels of 255.
_MUCH = 0.25
IMAGE_SUFFIXES |= set(_FOREIGN_SUFFIXES.split())


class Header(NamedTuple):
    stored_size: tuple[int, int]  # Width, height.
    orientation: int
    format: str
    mode: str
    remarks: tuple[str, ...] = ()
    levels: Levels | None = None  # Of a 16-bit image that was decoded.

    def size(self, ignore_exif: bool = False) -> tuple[int, int]:
        """The width and height that ``read_image`` gives."""
        is_sideways = self.orientation >= 5 and not ignore_exif
        return self.stored_size[::-1] if is_sideways else self.stored_size


def find_images(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The images at any depth, sorted, without hidden files and folders."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link that leads back up.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if not f.startswith(".") and f != "__MACOSX")
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        found += [path for path in paths if path.suffix.lower() in suffixes]
    return sorted(found, key=str)


class _PillowsLimitLifted:
    """It is one setting for all threads, so the last reader to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._readers = threading.Lock(), 0
        self._limit = Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._readers += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                Image.MAX_IMAGE_PIXELS = self._limit


_OUR_LIMIT_ONLY = _PillowsLimitLifted()


@contextmanager
def open_image(file: str | Path | io.IOBase) -> Iterator[Image.Image]:
    """Open with Pillow, under our size limit in place of its own. Any failure becomes BadSample."""
    try:
        with _OUR_LIMIT_ONLY, Image.open(file) as image:  # type: ignore[arg-type]
            if image.width * image.height > MAX_PIXELS:
                raise BadSample(TOO_LARGE, f"{image.width}x{image.height}")
            yield image
    except Image.UnidentifiedImageError as error:
        raise BadSample(UNREADABLE, "not an image in a known format, or only its start") from error
    except (OSError, SyntaxError, ValueError, EOFError, cv2.error) as error:
        raise BadSample(UNREADABLE, getattr(error, "strerror", None) or str(error)) from error


def _orientation(image: Image.Image) -> int:
    # Not getexif(), which decodes a whole PNG to look for a tag after the pixels.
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
    return orientation if orientation in _TURNS else 1


def _is_turned_tiff(image: Image.Image) -> bool:
    """Pillow turns these upright itself, as it loads them."""
    return getattr(image, "tag_v2", {}).get(_ORIENTATION_TAG, 1) != 1


def read_header(path: str | Path, decode: bool = False) -> Header:
    """Check an image quickly. It is decoded only if asked, or if it ends unexpectedly."""
    question = "pixels" if decode else "header"
    size, turn, kind, mode, remarks, levels = recall(path, question, lambda: _header(path, decode))
    return Header(tuple(size), turn, kind, mode, tuple(remarks), levels and Levels(*levels))


def checked_header(
    path: str | Path, name: str, decode: bool, white: int | None, issues: IssueLog
) -> Header:
    """``read_header`` for a dataset's image, with its notes filed and its ``white`` checked."""
    header = read_header(path, decode or (white or WHITE_16_BIT) < WHITE_16_BIT)
    for remark in header.remarks:
        issues.add(_REMARKS[remark], name)
    if white:
        bit_depth.refuse_too_bright(header.levels, white)
        if bit_depth.is_nearly_black(header.levels, white):
            issues.add(bit_depth.NEARLY_BLACK, name)
    return header


class _BeyondPillow(Exception):
    """A TIFF for ``_tiff_samples``."""


@contextmanager
def _open_whole(path: str | Path) -> Iterator[Image.Image]:
    """``open_image``, for a file of which Pillow sees all that matters."""
    try:
        with open_image(path) as image:
            if is_misread(image):
                raise _BeyondPillow
            refuse_pages(image)
            yield image
    except BadSample as error:
        if isinstance(error.__cause__, Image.UnidentifiedImageError) and is_tiff(path):
            raise _BeyondPillow from error
        raise


def _tiff_samples(path: str | Path) -> np.ndarray:
    try:
        return _unsigned_bgr(read_bands(path, MAX_PIXELS))
    except (OSError, ValueError, struct.error) as error:
        raise BadSample(UNREADABLE, str(error)) from error


def _unsigned_bgr(bands: np.ndarray) -> np.ndarray:
    if bands.dtype.kind == "f" or bands.min() < 0 or bands.max() > WHITE_16_BIT:
        raise BadSample(NO_RANGE)
    bands = bands if bands.dtype == np.uint8 else bands.astype(np.uint16)
    return bands.repeat(3 // bands.shape[2], axis=2)[..., ::-1]


def _header(path: str | Path, decode: bool) -> list[Any]:
    try:
        with _open_whole(path) as image:
            if image.mode == "F":
                raise BadSample(NO_RANGE)
            kind, levels = image.format or "", None
            stored = [list(image.size), int(_orientation(image)), kind, image.mode]
            remarks = ["band"] * has_extra_band(image)
            if kind in ("JPEG", "MPO"):  # A phone's second frame is a depth map or a preview.
                is_proved = decode and is_proved_whole(path)
                if not is_proved and (decode or not _ends_rightly(path, kind)):
                    image.load()
                return [*stored, remarks, None]
            remarks += ["animated"] * (kind != "TIFF" and getattr(image, "is_animated", False))
            if decode or image.mode == "I" or not _ends_rightly(path, kind):
                image.load()
                pixels, is_ink = _samples(image, path)
                remarks, levels = remarks + ["ink"] * is_ink, bit_depth.levels_of(pixels)
            return [*stored, remarks, levels]
    except _BeyondPillow:
        pixels = _tiff_samples(path)
        return [list(pixels.shape[1::-1]), 1, "TIFF", "RGB", [], bit_depth.levels_of(pixels)]


def _ends_rightly(path: str | Path, kind: str) -> bool:
    if not (ending := _ENDINGS.get(kind)):
        return False
    with open(path, "rb") as file:  # noqa: PTH123  # Called once for each image: no Path.
        file.seek(-len(ending), os.SEEK_END)
        return file.read() == ending


def read_samples(path: str | Path) -> tuple[np.ndarray, int]:
    """Return the stored pixels as (H, W, 3) BGR of 8 or 16 bits, and the EXIF orientation."""
    try:
        with _open_whole(path) as image:
            orientation = _orientation(image)
            return _samples(image, path)[0], orientation
    except _BeyondPillow:
        return _tiff_samples(path), 1


def _samples(image: Image.Image, path: str | Path) -> tuple[np.ndarray, bool]:
    """And whether they had to be put on a ground."""
    ending = _ENDINGS.get(image.format or "")
    is_colour = image.mode == "RGB" or (image.mode == "RGBA" and is_deep(image))
    is_plain_tiff = image.format == "TIFF" and is_colour and not _is_turned_tiff(image)
    if (ink := flattened_ink(image)) is not None:
        return ink[..., ::-1], True
    if (ending and image.mode != "CMYK") or is_plain_tiff:
        # OpenCV, as in the toolboxes' loader, so that ordinary images come out identical.
        encoded = np.fromfile(path, np.uint8)
        if ending and encoded[-len(ending) :].tobytes() != ending:
            image.load()  # OpenCV would fill in what is missing.
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        if (pixels := cv2.imdecode(encoded, flags)) is not None:
            return pixels, False
    return _converted(image), False


def _converted(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return _unsigned_bgr(np.asarray(image)[..., None])
    return np.asarray(image.convert("RGB"))[..., ::-1]


def from_pillow(image: Image.Image, white: int = WHITE_16_BIT) -> np.ndarray:
    """As ``read_image`` gives its file, but not turned."""
    ink = flattened_ink(image)
    return bit_depth.to_8_bits(_converted(image), white) if ink is None else ink[..., ::-1]


def read_image(
    path: str | Path, ignore_exif: bool = False, white: int = WHITE_16_BIT
) -> np.ndarray:
    """Return an image upright, as (H, W, 3) 8-bit BGR.

    Args:
        path: The file.
        ignore_exif: Leave the pixels as they are stored.
        white: The value in a 16-bit image that becomes 255, such as 4095 for a 12-bit sensor.
    """
    pixels, orientation = read_samples(path)
    pixels = bit_depth.to_8_bits(pixels, white)
    if orientation in _TURNS and not ignore_exif:
        transpose, row_step, column_step = _TURNS[orientation]
        pixels = (pixels.swapaxes(0, 1) if transpose else pixels)[::row_step, ::column_step]
    return np.require(pixels, requirements=["C", "W"])


def read_as_dataset(settings: Mapping[str, Any], path: str) -> np.ndarray:
    """An image, as the dataset with these settings reads it."""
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


def flattened_ink(image: Image.Image) -> np.ndarray | None:
    """As RGB on a plain ground, if much of what shows has the colour of what is hidden."""
    if image.mode not in ("RGBA", "LA", "PA") and "transparency" not in image.info:
        return None
    if image.mode.startswith("I"):
        return None
    rgba = np.asarray(image.convert("RGBA"))
    alpha = rgba[..., 3]
    if (least := alpha.min()) == alpha.max() or least > _ALIKE:
        return None
    hidden, shown = (rgba[part][:, :3].astype(np.int16) for part in (alpha == least, alpha > least))
    colour = np.median(hidden, axis=0)
    plain, lost = ((np.abs(each - colour).max(axis=1) < _ALIKE).mean() for each in (hidden, shown))
    if plain < 1 - _MUCH or lost < _MUCH:
        return None
    ground = Image.new("RGBA", image.size, "white" if colour.mean() < 128 else "black")
    return np.asarray(Image.alpha_composite(ground, Image.fromarray(rgba)))[..., :3]
