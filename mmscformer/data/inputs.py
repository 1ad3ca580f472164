"""Turns files, folders and globs into pictures, each with an output name of its own."""

import glob
import os
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from .pictures import PICTURE_SUFFIXES, find_pictures

VIDEO_SUFFIXES = frozenset(
    [".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"]
)


def find_inputs(
    inputs: Iterable[str | os.PathLike[str]],
    excluded: Iterable[Path] = (),
    suffixes: Collection[str] = PICTURE_SUFFIXES,
) -> tuple[dict[Path, Path], list[str]]:
    """Return each picture with its path below the inputs' common folder, and the inputs with none.

    Folders and globs do not reach into ``excluded``; a file that is named outright is always taken.
    """
    pictures: dict[Path, None] = {}
    roots, empty = [], []
    excluded = [folder.resolve() for folder in excluded]
    for given in (os.fspath(each) for each in inputs):
        path = Path(os.path.normpath(Path(given).expanduser().absolute()))
        if path.is_file():
            root, found = path.parent, [path]
        else:
            root, found = (
                (path, find_pictures(path, suffixes)) if path.is_dir() else _expand(path, suffixes)
            )
            found = [
                each for each in found if not any(map(each.resolve().is_relative_to, excluded))
            ]
        if found:
            roots.append(root)
            pictures.update(dict.fromkeys(found))
        else:
            empty.append(given)
    base = os.path.commonpath(roots) if roots else ""
    return {path: path.relative_to(base) for path in pictures}, empty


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
            found += find_pictures(path, suffixes)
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
