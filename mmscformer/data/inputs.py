"""Expands the files, folders and globs that a command is given, and names their outputs."""

import glob
import os
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from .images import IMAGE_SUFFIXES
from .tree import data_folders, find_images

_VIDEO_SUFFIXES = ".mp4 .m4v .mov .3gp .avi .mkv .webm .mpg .mpeg .ts .mts .m2ts .wmv .flv .ogv"
VIDEO_SUFFIXES = frozenset(_VIDEO_SUFFIXES.split())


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
        elif path.is_dir():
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
        if path == root:
            return False
        return is_output(path.parent) or not data_folders(path.parent, [path.name])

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
