"""Reads pictures one way for training, checking and prediction."""

import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from .findings import Fault, Faulty, Severity, switch
from .remembered import recall

_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .avif .jp2"
PICTURE_SUFFIXES = frozenset(_SUFFIXES.split())
# Pillow needs a plug-in for these. They are found all the same, to be reported and not missed.
_FOREIGN_SUFFIXES = ".heic .heif .jxl .dng .dcm"
PICTURE_SUFFIXES |= set(_FOREIGN_SUFFIXES.split())
MAX_PIXELS = 2**28  # 268 megapixels
WHITE_16_BIT = 65535

UNREADABLE = Fault(Severity.RECORD, "unreadable or truncated pictures", "Replace them.")
TOO_LARGE = Fault(
    Severity.RECORD, f"pictures of over {MAX_PIXELS:,} pixels", "Cut them into tiles."
)
NO_RANGE = Fault(
    Severity.RECORD,
    "pictures of floating-point or signed values, which have no fixed range",
    "Convert them to 8 or 16 bits.",
)
EXIF_IGNORED_BY_LABELS = Fault(
    Severity.RECORD,
    "pictures with an EXIF rotation whose labels fit the stored, unrotated pixels",
    f"If the labelling tool ignored EXIF, use {switch('--ignore-exif')}.",
)
EXIF_UNCHECKABLE = Fault(
    Severity.NOTE,
    "pictures with an EXIF rotation that their labels' size neither confirms nor rules out",
    "They are turned upright; if the labels then miss their objects, use "
    f"{switch('--ignore-exif')}.",
)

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


class Header(NamedTuple):
    stored_size: tuple[int, int]  # Width, height.
    orientation: int
    format: str
    mode: str

    def size(self, ignore_exif: bool = False) -> tuple[int, int]:
        """The width and height that ``read_picture`` gives."""
        is_sideways = self.orientation >= 5 and not ignore_exif
        return self.stored_size[::-1] if is_sideways else self.stored_size


def find_pictures(folder: Path) -> list[Path]:
    """The pictures at any depth, sorted, without hidden files and folders."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link that leads back up.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if not f.startswith(".") and f != "__MACOSX")
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        found += [path for path in paths if path.suffix.lower() in PICTURE_SUFFIXES]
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
def open_picture(file: str | Path | io.IOBase) -> Iterator[Image.Image]:
    """Open with Pillow, under our size limit in place of its own. Any failure becomes Faulty."""
    try:
        with _OUR_LIMIT_ONLY, Image.open(file) as image:  # type: ignore[arg-type]
            if image.width * image.height > MAX_PIXELS:
                raise Faulty(TOO_LARGE, f"{image.width}x{image.height}")
            yield image
    except Image.UnidentifiedImageError as error:
        raise Faulty(UNREADABLE, "not a picture in a known format, or only its start") from error
    except (OSError, SyntaxError, ValueError, EOFError, cv2.error) as error:
        raise Faulty(UNREADABLE, getattr(error, "strerror", None) or str(error)) from error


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
        except Exception:  # Viewers show a picture with broken EXIF as it is stored.
            return 1
    return orientation if orientation in _TURNS else 1


def _is_turned_tiff(image: Image.Image) -> bool:
    """Pillow turns these upright itself, as it loads them."""
    return getattr(image, "tag_v2", {}).get(_ORIENTATION_TAG, 1) != 1


def read_header(path: str | Path, decode: bool = False) -> Header:
    """Check a picture quickly. It is decoded only if asked, or if it ends unexpectedly."""
    size, *rest = recall(path, "pixels" if decode else "header", lambda: _header(path, decode))
    return Header(tuple(size), *rest)


def _header(path: str | Path, decode: bool) -> list[Any]:
    try:
        file = open(path, "rb")  # noqa: PTH123, SIM115  # Called once for each picture: no Path.
    except (OSError, ValueError) as error:
        raise Faulty(UNREADABLE, getattr(error, "strerror", None) or str(error)) from error
    with file, open_picture(file) as image:
        if image.mode == "F":
            raise Faulty(NO_RANGE)
        orientation, ending = _orientation(image), _ENDINGS.get(image.format or "")
        if ending and not decode:
            file.seek(-len(ending), os.SEEK_END)
        if decode or not ending or file.read() != ending:
            image.load()
        if (
            image.mode == "I"
            and not 0 <= (values := np.asarray(image)).min() <= values.max() <= WHITE_16_BIT
        ):
            raise Faulty(NO_RANGE)
        return [list(image.size), int(orientation), image.format or "", image.mode]


def read_samples(path: str | Path) -> tuple[np.ndarray, int]:
    """Return the stored pixels as (H, W, 3) BGR of 8 or 16 bits, and the EXIF orientation."""
    with open_picture(path) as image:
        orientation, ending = _orientation(image), _ENDINGS.get(image.format or "")
        is_plain_tiff = (
            image.format == "TIFF" and image.mode == "RGB" and not _is_turned_tiff(image)
        )
        if (ending and image.mode != "CMYK") or is_plain_tiff:
            # OpenCV, as in the toolboxes' loader, so that ordinary pictures come out identical.
            encoded = np.fromfile(path, np.uint8)
            if ending and encoded[-len(ending) :].tobytes() != ending:
                image.load()  # OpenCV would fill in what is missing.
            flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
            if (pixels := cv2.imdecode(encoded, flags)) is not None:
                return pixels, orientation
        if not image.mode.startswith(("I", "F")):
            return np.asarray(image.convert("RGB"))[..., ::-1], orientation
        grey = np.asarray(image)
        if image.mode == "F" or grey.min() < 0 or grey.max() > WHITE_16_BIT:
            raise Faulty(NO_RANGE)
        return np.repeat(grey.astype(np.uint16)[..., None], 3, axis=2), orientation


def read_picture(
    path: str | Path, ignore_exif: bool = False, white: int = WHITE_16_BIT
) -> np.ndarray:
    """Return a picture upright, as (H, W, 3) 8-bit BGR. Transparency is dropped.

    Args:
        path: The file.
        ignore_exif: Leave the pixels as they are stored.
        white: The value in a 16-bit picture that becomes 255, such as 4095 for a 12-bit sensor.
    """
    pixels, orientation = read_samples(path)
    if pixels.dtype != np.uint8:
        pixels = cv2.convertScaleAbs(pixels, alpha=255 / white)
    if orientation in _TURNS and not ignore_exif:
        transpose, row_step, column_step = _TURNS[orientation]
        pixels = (pixels.swapaxes(0, 1) if transpose else pixels)[::row_step, ::column_step]
    return np.require(pixels, requirements=["C", "W"])


def check_size(
    header: Header, labelled: tuple[int, int], ignore_exif: bool, mismatch: Fault
) -> None:
    """Raise Faulty unless the labels were made for a picture of this size."""
    size = header.size(ignore_exif)
    if size == labelled:
        return
    if header.stored_size == labelled:
        raise Faulty(EXIF_IGNORED_BY_LABELS, f"EXIF orientation {header.orientation}")
    raise Faulty(mismatch, f"picture {size[0]}x{size[1]}, labels {labelled[0]}x{labelled[1]}")


def turn_is_uncheckable(header: Header, ignore_exif: bool) -> bool:
    return header.orientation != 1 and not ignore_exif and header.size() == header.stored_size
