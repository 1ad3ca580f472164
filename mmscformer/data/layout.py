"""Finds the files of a dataset, their splits, and the inputs of a command."""

import glob
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

from ..text import normalize_name
from .images import IMAGE_SUFFIXES, find_images
from .validation import BadSample, Issue, IssueLog, Severity

NOT_TEXT = Issue(Severity.RECORD, "label files that are not UTF-8 text", "Save them as UTF-8.")
UNREADABLE_LABELS = Issue(Severity.RECORD, "label files that cannot be read", "Restore them.")
_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_NOT_DATA = ("__MACOSX", "work_dirs")
NO_FOLDER = Issue(Severity.FATAL, "there is no such folder", "Check the path.")
NO_CLASSES = Issue(
    Severity.FATAL,
    "there are no class folders with images",
    "Sort the images into one folder a class.",
)
LOOSE = Issue(Severity.RECORD, "images outside any class folder", "Move each into its class.")
UNKNOWN_CLASS = Issue(
    Severity.FATAL,
    "folders that are not among the classes",
    "Name each folder exactly as its class is named, or remove it.",
)
VIDEO_SUFFIXES = frozenset(
    [".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"]
)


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
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadSample(NOT_TEXT, f"at byte {error.start}") from error
    except OSError as error:
        raise BadSample(UNREADABLE_LABELS, error.strerror or "") from error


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
    def images(self) -> list[str]:
        return self.ending_in(*IMAGE_SUFFIXES)

    @cached_property
    def images_by_name(self) -> dict[str, list[str]]:
        """By their folded names, with and without the suffix."""
        index = defaultdict(list)
        for image in self.images:
            index[name := folded(base_of(image))].append(image)
            index[stem_and_suffix(name)[0]].append(image)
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


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "__MACOSX"


def folder_names(root: Path) -> list[str]:
    """The classes under ``root``, sorted as torchvision and mmpretrain sort them."""
    if not root.is_dir():
        return []
    return sorted(path.name for path in root.iterdir() if path.is_dir() and _is_visible(path))


def split_folders(root: Path) -> dict[str, Path]:
    """Each split's folder of class folders. Without a training split, ``root`` is that."""
    names = folder_names(root)
    if len(names) == 1 and folder_names(root / names[0]) and not split_of(names[0]):
        return split_folders(root / names[0])  # As an archive unpacks.
    splits = {split: root / n for n in names if (split := split_of(n)) and folder_names(root / n)}
    return splits if "train" in splits else {"train": root}


def labelled_images(root: Path, classes: Sequence[str], issues: IssueLog) -> list[tuple[str, int]]:
    """Each image and its label, which goes by the folder's name: a split may lack classes."""
    if not root.is_dir():
        issues.add(NO_FOLDER)
        return []
    label_of = {normalize_name(name): label for label, name in enumerate(classes)}
    samples = []
    for name in folder_names(root):
        paths = find_images(root / name)
        if (label := label_of.get(normalize_name(name))) is not None:
            samples += [(str(path), label) for path in paths]
        elif paths:
            issues.add(UNKNOWN_CLASS, repr(name))
    if not samples and not issues.count(UNKNOWN_CLASS):
        issues.add(NO_CLASSES)
        return []
    for path in sorted(root.iterdir()):
        if path.suffix.lower() in IMAGE_SUFFIXES and _is_visible(path) and path.is_file():
            issues.add(LOOSE, path.name)
    return samples


def find_inputs(
    inputs: Iterable[str | os.PathLike[str]],
    excluded: Iterable[Path] = (),
    suffixes: Collection[str] = IMAGE_SUFFIXES,
) -> tuple[dict[Path, Path], list[str]]:
    """Return each image with its path below the inputs' common folder, and the inputs with none.

    Folders and globs do not reach into ``excluded``; a file that is named outright is always taken.
    """
    images: dict[Path, None] = {}
    roots, empty = [], []
    excluded = [folder.resolve() for folder in excluded]
    for given in (os.fspath(each) for each in inputs):
        path = Path(os.path.normpath(Path(given).absolute()))
        if path.is_file():
            root, found = path.parent, [path]
        else:
            root, found = (
                (path, find_images(path, suffixes)) if path.is_dir() else _expand(path, suffixes)
            )
            found = [
                each for each in found if not any(map(each.resolve().is_relative_to, excluded))
            ]
        if found:
            roots.append(root)
            images.update(dict.fromkeys(found))
        else:
            empty.append(given)
    base = os.path.commonpath(roots) if roots else ""
    return {path: path.relative_to(base) for path in images}, empty


def _expand(pattern: Path, suffixes: Collection[str]) -> tuple[Path, list[Path]]:
    root = next(parent for parent in pattern.parents if parent.is_dir())
    below = pattern.relative_to(root)
    if below.suffix.lower() in suffixes:  # So that *.jpg finds .JPG too.
        either = "".join(f"[{c.lower()}{c.upper()}]" for c in below.suffix[1:])
        below = below.with_suffix(f".{either}")
    found = []
    for match in sorted(glob.glob(str(below), root_dir=root, recursive=True)):  # noqa: PTH207
        path = root / match
        if path.is_dir():
            found += find_images(path, suffixes)
        elif path.suffix.lower() in suffixes:
            found.append(path)
    return root, found


def output_stems(names: Iterable[Path]) -> list[str]:
    """Each name less its extension, or with it where that would collide, in any letter case."""
    names = list(names)
    stems = [name.with_suffix("").as_posix() for name in names]
    uses = Counter(stem.casefold() for stem in stems)
    taken: set[str] = set()
    unique = []
    for name, stem in zip(names, stems, strict=True):
        wanted = stem if uses[stem.casefold()] == 1 else name.as_posix()
        candidate, number = wanted, 1
        while candidate.casefold() in taken:
            number += 1
            candidate = f"{wanted}_{number}"
        taken.add(candidate.casefold())
        unique.append(candidate)
    return unique
