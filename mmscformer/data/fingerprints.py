"""Recognises the images that a model has trained on, even renamed, resized or compressed again."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from ..checkpoint.trained_on import HASH_BYTES, TrainedOn
from ..console import warn, with_progress
from ..fileio import atomic_write
from ..streams import ordered_map, usable_cores
from .duplicates import (
    MAX_READING_THREADS,
    THUMBNAIL_SIDE,
    roboflow_original,
    thumbnail,
    thumbnails,
)
from .validation_cache import cache_file, file_stamp

_BLOCK_BYTES = 2**14
# On five datasets, resized and compressed copies differed from their hashes by up to 0.012, and
# unrelated photos by 0.5 on average.
_MAX_DIFFERENCE = 0.015
_MAX_COPIES = 5  # An image that matches more training images is of a scene that repeats.
_COMPARED_AT_ONCE = 2**24  # Pairs of an image and a hash.


def fingerprint(path: str) -> int:
    """Return a number that identifies a file's contents. Of a large file, parts are read."""
    digest = hashlib.sha256()
    # A file that cannot be read is reported when it is loaded.
    with suppress(OSError), Path(path).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        digest.update(str(size).encode())
        for start in range(0, size, max(_BLOCK_BYTES, size // 16)):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return int.from_bytes(digest.digest()[:7], "big")


def _name_fingerprint(path: str) -> int | None:
    """Roboflow's copies may be flipped or cropped, so that only their names connect them."""
    original = roboflow_original(path)
    if original is None:
        return None
    return int.from_bytes(hashlib.sha256(os.fsencode(original)).digest()[:7], "big")


def _cosine_basis() -> np.ndarray:
    """Return the (768, 128) matrix from a thumbnail to its coarsest cosine coefficients.

    The signs of those are the perceptual hash, so stored checkpoints depend on this matrix.
    """
    cosines = cv2.dct(np.eye(THUMBNAIL_SIDE), flags=cv2.DCT_ROWS)
    brightness, red_green, yellow_blue = (1 / 3, 1 / 3, 1 / 3), (1, -1, 0), (0.5, 0.5, -1)
    columns = []
    for colour, side, kept in (
        (brightness, 10, slice(1, 99)),  # The mean brightness of a thumbnail is always 0.
        (red_green, 4, slice(15)),
        (yellow_blue, 4, slice(15)),
    ):
        for row, column in list(np.ndindex(side, side))[kept]:
            pattern = np.outer(cosines[:, row], cosines[:, column])
            weight = 1 + row + column  # Fine detail is weaker in photos, and should count as much.
            columns.append(weight * np.multiply.outer(pattern, colour).ravel())
    return np.stack(columns, axis=1).astype(np.float32)


_BASIS = _cosine_basis()


def record_images(paths: Iterable[str]) -> TrainedOn:
    """Return the record of these training images. It is cached while none of them changes."""
    paths = sorted(set(paths))
    stamps = hashlib.sha256(ascii([(path, file_stamp(path)) for path in paths]).encode())
    file = cache_file("training images", Path.cwd(), *paths[:1], *paths[-1:])
    with suppress(OSError, ValueError, LookupError):
        stored = json.loads(file.read_bytes())
        if stored["stamps"] == stamps.hexdigest():
            return TrainedOn.from_meta(stored)
    files: set[int] = set()
    hashes = []
    results = ordered_map(_identify, paths, min(usable_cores(), MAX_READING_THREADS))
    for numbers, bits in with_progress(results, "Recording the training images", len(paths)):
        files.update(numbers)
        hashes.append(bits)
    record = TrainedOn(frozenset(files), tuple(sorted(hashes)))
    with suppress(OSError):  # With a read-only cache folder, the images are just read again.
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as stream:
            stream.write(json.dumps({**record.to_meta(), "stamps": stamps.hexdigest()}).encode())
    return record


def _identify(path: str) -> tuple[list[int], bytes]:
    signs = thumbnail(path) @ _BASIS > 0
    numbers = [fingerprint(path), _name_fingerprint(path)]
    return [number for number in numbers if number is not None], np.packbits(signs).tobytes()


def identify_set(paths: Iterable[str]) -> str:
    """Return a text that identifies a set of files by their names and sizes, wherever they lie."""
    entries = []
    for path in map(Path, paths):
        with suppress(OSError):
            entries.append((path.name, path.stat().st_size))
    return hashlib.sha256(ascii(sorted(entries)).encode()).hexdigest()[:16]


def were_trained_on(record: TrainedOn, paths: Sequence[str]) -> list[bool]:
    """Return whether each image is among the recorded ones, as the same file or as a copy."""
    if not record:
        return [False] * len(paths)
    is_known = np.array([fingerprint(path) in record.files for path in paths], bool)
    others = np.flatnonzero(~is_known).tolist()
    if record.hashes and others:
        matches = _count_matches(record.hashes, thumbnails([paths[index] for index in others]))
        repeating = matches > _MAX_COPIES
        if repeating.mean() > 0.5:  # As on a production line. Leaving them out would leave nothing.
            warn(
                "Most images look like many of those that the model trained on, so only unchanged "
                "files can be recognised. Leave out any that you have exported again."
            )
            matches[repeating] = 0
        is_known[others] = matches > 0
    # Unrelated datasets share names such as frame_1, so names count only beside other evidence.
    has_known_name = np.array([_name_fingerprint(path) in record.files for path in paths], bool)
    if (has_known_name & is_known).any():
        is_known |= has_known_name
    return is_known.tolist()


def _count_matches(hashes: Sequence[bytes], rows: np.ndarray) -> np.ndarray:
    """Return how many of the hashes fit each thumbnail.

    A bit counts by the size of its coefficient, since compression flips only the small ones.
    """
    packed = np.frombuffer(b"".join(hashes), np.uint8).reshape(-1, HASH_BYTES)
    signs = 2 * np.unpackbits(packed, axis=1).astype(np.float32) - 1
    counts = np.zeros(len(rows), int)
    step = max(16, _COMPARED_AT_ONCE // len(signs))
    for start in range(0, len(rows), step):
        coefficients = rows[start : start + step].astype(np.float32) @ _BASIS
        total = np.abs(coefficients).sum(axis=1, keepdims=True)
        agreement = coefficients @ signs.T  # It is the total if all signs agree.
        counts[start : start + step] = (agreement > (1 - 2 * _MAX_DIFFERENCE) * total).sum(axis=1)
    return counts
