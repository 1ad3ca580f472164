"""Reads what the names of a dataset's files say: their parts, and their splits."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from .validation import BadSample, Issue, Severity

NOT_TEXT = Issue(Severity.RECORD, "label files that are not UTF-8 text", "Save them as UTF-8.")
UNREADABLE_LABELS = Issue(Severity.RECORD, "label files that cannot be read", "Restore them.")
_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def fold_name(name: str) -> str:
    """Normalise a file name's case and accents, which may change between file systems."""
    return unicodedata.normalize("NFC", name).casefold()


@cache
def split_of(name: str) -> str | None:
    """Return 'train', 'val' or 'test' for the last word of a relative path that names a split."""
    words = re.findall(r"[a-z]+", re.sub(r"train[ _-]val", "train", name.lower()))
    return next((_SPLIT_BY_WORD[word] for word in reversed(words) if word in _SPLIT_BY_WORD), None)


def stem_and_suffix(name: str) -> tuple[str, str]:
    stem, dot, suffix = name.rpartition(".")
    return (stem, f".{suffix.lower()}") if dot and "/" not in suffix else (name, "")


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def base_of(name: str) -> str:
    return name.rpartition("/")[2]


def common_folder(names: Iterable[str]) -> Path:
    """Return the deepest folder that holds all these relative paths."""
    return Path(posixpath.commonpath([folder_of(name) for name in names] or [""]))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadSample(NOT_TEXT, f"at byte {error.start}") from error
    except OSError as error:
        raise BadSample(UNREADABLE_LABELS, error.strerror or "") from error
