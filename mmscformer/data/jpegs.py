"""Finds damage inside a JPEG, which Pillow and OpenCV paint over with grey or garbage."""

import functools
import re
from pathlib import Path
from types import ModuleType

from ..errors import MissingDependencyError
from ..extras import require
from .findings import Fault, Faulty, Severity
from .log import warn

DAMAGED = Fault(Severity.RECORD, "JPEGs that are damaged inside", "Replace them.")

_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd([0-79])")
_HARMLESS_BYTES = 16  # Some cameras write a few.


@functools.cache
def _strict_decoder() -> ModuleType | None:
    try:
        return require("simplejpeg")
    except MissingDependencyError as error:
        warn(f"JPEGs are not checked for damage: {error}")
        return None


def is_proved_whole(path: str | Path) -> bool:
    """False if this cannot tell. Raises Faulty if the coded pixels do not add up."""
    if (decoder := _strict_decoder()) is None:
        return False
    encoded = Path(path).read_bytes()
    try:
        decoder.decode_jpeg(encoded, "GRAY", min_height=1, min_width=1)  # At an eighth of its size.
    except ValueError as error:
        if _is_damage(str(error), encoded):
            raise Faulty(DAMAGED, str(error)) from error
        return False
    return True


def _is_damage(complaint: str, encoded: bytes) -> bool:
    if not (left_over := _LEFT_OVER.search(complaint)):
        return "Corrupt JPEG data" in complaint and not re.search("extraneous|ICC", complaint)
    count, end = int(left_over[1]), encoded.rfind(b"\xff\xd9")
    is_padding = left_over[2] == "9" and len(set(encoded[end - count : end])) == 1
    return count > _HARMLESS_BYTES and not is_padding
