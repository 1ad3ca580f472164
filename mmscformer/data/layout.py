"""Finds the files of a dataset, their splits, and the inputs of a command."""

import glob
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path

from .images import IMAGE_SUFFIXES, find_images
from .own_outputs import is_predicted_dataset, without_outputs
from .validation import BadSample, Issue, Severity

NOT_TEXT = Issue(Severity.RECORD, "label files that are not UTF-8 text", "Save them as UTF-8.")
UNREADABLE_LABELS = Issue(Severity.RECORD, "label files that cannot be read", "Restore them.")
_VIDEO_SUFFIXES = ".mp4 .m4v .mov .3gp .avi .mkv .webm .mpg .mpeg .ts .mts .m2ts .wmv .flv .ogv"
VIDEO_SUFFIXES = frozenset(_VIDEO_SUFFIXES.split())
_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_SKIPPED_FOLDERS = ("__MACOSX", "work_dirs")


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


class Tree:
    """An index of all files below a folder, as relative paths with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.predicted_datasets: list[Path] = []  # They are skipped, like all our outputs.
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self._walk()):
            self._by_suffix[stem_and_suffix(name)[1]].append(name)

    def _walk(self) -> Iterator[str]:
        ancestors: dict[str, set[str]] = {}
        for parent, folders, names in os.walk(self.root, followlinks=True):
            above = ancestors.get(os.path.dirname(parent), set())  # noqa: PTH120
            real = os.path.realpath(parent)
            if real in above:  # Symlinks can form a cycle.
                folders.clear()
                continue
            ancestors[parent] = {*above, real}
            visible = [f for f in folders if not f.startswith(".") and f not in _SKIPPED_FOLDERS]
            if Path(parent).name == "runs":  # Ultralytics saves its predictions as labels there.
                visible = [f for f in visible if f not in ("detect", "segment", "obb", "pose")]
            latest = (Path(parent, f) for f in visible if not f.startswith("before_"))
            self.predicted_datasets += filter(is_predicted_dataset, latest)
            folders[:] = without_outputs(Path(parent), visible)
            prefix = f"{Path(parent).relative_to(self.root).as_posix()}/".removeprefix("./")
            yield from (prefix + name for name in names if not name.startswith("."))

    def ending_in(self, *suffixes: str) -> list[str]:
        return sorted(name for suffix in suffixes for name in self._by_suffix.get(suffix, ()))

    @cached_property
    def images(self) -> list[str]:
        return self.ending_in(*IMAGE_SUFFIXES)

    @cached_property
    def images_by_name(self) -> dict[str, list[str]]:
        """The images by their case-folded file names, both with and without the suffix."""
        index = defaultdict(list)
        for image in self.images:
            name = fold_name(base_of(image))
            index[name].append(image)
            index[stem_and_suffix(name)[0]].append(image)
        return dict(index)


def find_inputs(
    inputs: Iterable[str | os.PathLike[str]],
    suffixes: Collection[str] = IMAGE_SUFFIXES,
) -> tuple[dict[Path, Path], list[str]]:
    """Expand files, folders and globs into image paths.

    Folders and globs skip our own outputs. A file that is named directly is always kept.

    Returns:
        Each image's path relative to the inputs' common folder, by its absolute path, and the
        inputs that matched no image.
    """
    images: dict[Path, None] = {}
    roots, empty = [], []
    for given in (os.fspath(source) for source in inputs):
        path = Path(os.path.normpath(Path(given).absolute()))
        if path.is_file():
            root, found = path.parent, [path]
        else:
            if path.is_dir():
                root, found = path, find_images(path, suffixes)
            else:
                root, found = _expand_glob(path, suffixes)
        if found:
            roots.append(root)
            images.update(dict.fromkeys(found))
        else:
            empty.append(given)
    base = os.path.commonpath(roots) if roots else ""
    return {path: path.relative_to(base) for path in images}, empty


def _expand_glob(pattern: Path, suffixes: Collection[str]) -> tuple[Path, list[Path]]:
    root = next(parent for parent in pattern.parents if parent.is_dir())
    below = pattern.relative_to(root)
    if below.suffix.lower() in suffixes:  # So that *.jpg finds .JPG too.
        any_case = "".join(f"[{c.lower()}{c.upper()}]" for c in below.suffix[1:])
        below = below.with_suffix(f".{any_case}")

    @cache
    def is_output(path: Path) -> bool:
        return path != root and (
            is_output(path.parent) or not without_outputs(path.parent, [path.name])
        )

    found = []
    for match in sorted(glob.glob(str(below), root_dir=root, recursive=True)):  # noqa: PTH207
        path = root / match
        if is_output(path if path.is_dir() else path.parent):
            continue
        if path.is_dir():
            found += find_images(path, suffixes)
        elif path.suffix.lower() in suffixes:
            found.append(path)
    return root, found


def output_stems(names: Iterable[Path]) -> list[str]:
    """Return unique output stems. Names that would collide, ignoring case, keep their extension."""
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
