"""Lists the files below a folder, the same way for every command and format."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path

from .images import IMAGE_SUFFIXES
from .layout import base_of, fold_name, stem_and_suffix
from .own_outputs import is_predicted_dataset, without_outputs

_SKIPPED_FOLDERS = ("__MACOSX", "work_dirs")
_ULTRALYTICS_RUNS = ("detect", "segment", "obb", "pose")  # In runs/, with drawings and labels.


class Tree:
    """An index of all files below a folder, as relative paths with forward slashes.

    It leaves out hidden files, and the folders that we or Ultralytics wrote results into.

    Attributes:
        folders: Those that were entered, each with a final slash. The root is "".
        predicted_datasets: The folders that were left out as results of ``predict --save-labels``.
    """

    def __init__(
        self, root: Path, files: Iterable[str], folders: set[str], predicted_datasets: list[Path]
    ) -> None:
        self.root = root
        self.folders = folders
        self.predicted_datasets = predicted_datasets
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        for name in sorted(files):
            self._by_suffix[stem_and_suffix(name)[1]].append(name)

    def ending_in(self, *suffixes: str) -> list[str]:
        """Return the files that have one of these lower-case suffixes, sorted."""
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

    def below(self, prefix: str, root: Path) -> "Tree":
        """Return the part of this tree that is in one of its ``folders``, under a new root."""

        def inside(names: Iterable[str]) -> list[str]:
            return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

        files = [name for names in self._by_suffix.values() for name in inside(names)]
        predicted = [p for p in self.predicted_datasets if p.is_relative_to(self.root / prefix)]
        return Tree(root, files, set(inside(self.folders)), predicted)


_LISTED: ContextVar[dict[Path, Tree] | None] = ContextVar("listed_folders", default=None)


@contextmanager
def listing_once() -> Iterator[None]:
    """Keep each folder's listing until the block ends. Commands use this as a decorator."""
    listed = _LISTED.get()
    token = _LISTED.set({} if listed is None else listed)
    try:
        yield
    finally:
        _LISTED.reset(token)


def list_folder(root: Path) -> Tree:
    """Return the files below ``root``. Within ``listing_once``, no folder is walked twice."""
    listed = _LISTED.get()
    if listed is None:
        return _walk(root)
    if root not in listed:
        listed[root] = _part_of_another(root, listed.values()) or _walk(root)
    return listed[root]


def find_images(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the paths of the images at any depth, sorted."""
    return [folder / name for name in list_folder(folder).ending_in(*suffixes)]


def data_folders(parent: Path, names: Iterable[str]) -> list[str]:
    """Return those of a folder's subfolders that may hold data."""
    skipped = _SKIPPED_FOLDERS + (_ULTRALYTICS_RUNS if parent.name == "runs" else ())
    visible = [name for name in names if not name.startswith(".") and name not in skipped]
    return without_outputs(parent, visible)


def _part_of_another(root: Path, trees: Iterable[Tree]) -> Tree | None:
    for tree in trees:
        prefix = _prefix_of(root.absolute(), tree.root.absolute())
        if prefix in tree.folders:
            return tree.below(prefix, root)
    return None


def _prefix_of(folder: Path, root: Path) -> str:
    """Return how the names of a folder's files start in a Tree. Outside the root, none do."""
    if not folder.is_relative_to(root):
        return "/"
    return "".join(f"{part}/" for part in folder.relative_to(root).parts)


def _walk(root: Path) -> Tree:
    files: list[str] = []
    entered: set[str] = set()
    predicted_datasets: list[Path] = []
    real_ancestors: dict[Path, set[str]] = {}
    for path, subfolders, names in os.walk(root, followlinks=True):
        folder = Path(path)
        real_path = os.path.realpath(folder)
        above = real_ancestors.get(folder.parent, set())
        if real_path in above:  # Symlinks can form a cycle.
            subfolders.clear()
            continue
        real_ancestors[folder] = {*above, real_path}
        kept = data_folders(folder, subfolders)
        for name in sorted(set(subfolders) - set(kept)):
            if not name.startswith((".", "before_")) and is_predicted_dataset(folder / name):
                predicted_datasets.append(folder / name)
        subfolders[:] = kept
        prefix = _prefix_of(folder, root)
        entered.add(prefix)
        files += [prefix + name for name in names if not name.startswith(".")]
    return Tree(root, files, entered, predicted_datasets)
