"""The files of a data set as it was downloaded, and which split each belongs to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path

from .findings import Fault, Faulty, Severity
from .pictures import PICTURE_SUFFIXES

NOT_TEXT = Fault(Severity.RECORD, "label files that are not UTF-8 text", "Save them as UTF-8.")
UNREADABLE_LABELS = Fault(Severity.RECORD, "label files that cannot be read", "Restore them.")

_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_NOT_DATA = ("__MACOSX", "work_dirs")


def folded(name: str) -> str:
    """In a form that survives a move between systems."""
    return unicodedata.normalize("NFC", name).casefold()


@cache
def split_of(name: str) -> str | None:
    """'train', 'val' or 'test', if a word of a relative path says so. The last one counts."""
    words = re.findall(r"[a-z]+", name.lower())
    return next((_SPLIT_BY_WORD[word] for word in reversed(words) if word in _SPLIT_BY_WORD), None)


def stem_and_suffix(name: str) -> tuple[str, str]:
    stem, dot, suffix = name.rpartition(".")
    return (stem, f".{suffix.lower()}") if dot and "/" not in suffix else (name, "")


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def base_of(name: str) -> str:
    return name.rpartition("/")[2]


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise Faulty(NOT_TEXT, f"at byte {error.start}") from error
    except OSError as error:
        raise Faulty(UNREADABLE_LABELS, error.strerror or "") from error
    if "\0" in text:
        raise Faulty(NOT_TEXT, "it holds zero bytes")
    return text


class Tree:
    """All the files below a folder, each by its path from there, with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self._walk()):
            self._by_suffix[stem_and_suffix(name)[1]].append(name)

    def _walk(self) -> Iterator[str]:
        ancestors: dict[str, set[str]] = {}
        for parent, folders, names in os.walk(self.root, followlinks=True):
            above = ancestors.get(os.path.dirname(parent), set())  # noqa: PTH120
            if (real := os.path.realpath(parent)) in above:  # A link that leads back up.
                folders.clear()
                continue
            ancestors[parent] = {*above, real}
            folders[:] = (f for f in folders if not f.startswith(".") and f not in _NOT_DATA)
            prefix = f"{Path(parent).relative_to(self.root).as_posix()}/".removeprefix("./")
            yield from (prefix + name for name in names if not name.startswith("."))

    def ending_in(self, *suffixes: str) -> list[str]:
        return sorted(name for suffix in suffixes for name in self._by_suffix.get(suffix, ()))

    @cached_property
    def pictures(self) -> list[str]:
        return self.ending_in(*PICTURE_SUFFIXES)

    @cached_property
    def pictures_by_name(self) -> dict[str, list[str]]:
        """By their folded names, with and without the suffix."""
        index = defaultdict(list)
        for picture in self.pictures:
            index[name := folded(base_of(picture))].append(picture)
            index[stem_and_suffix(name)[0]].append(picture)
        return dict(index)


def by_split(names: Iterable[str]) -> dict[str, list[str]]:
    """Files by their folders' split. Beside a training folder, the others stand under ''."""
    splits = defaultdict(list)
    for name in names:
        splits[split_of(folder_of(name)) or ""].append(name)
    if "train" not in splits and (loose := splits.pop("", None)):
        splits["train"] = loose
    return dict(splits)


def validation_split(splits: Iterable[str]) -> tuple[str | None, list[str]]:
    """The split to validate on, None for a held-out share, and any note on that choice."""
    splits = set(splits)
    if "val" in splits or "test" not in splits:
        return "val" if "val" in splits else None, []
    return "test", [
        "There is no validation split, so the test split picks the best checkpoint. Its score is "
        "then a little high."
    ]
