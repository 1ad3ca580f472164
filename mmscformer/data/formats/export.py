"""The base classes of the label formats. They find each label's image, and the splits."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ...console import with_progress
from ..class_lists import read_class_list
from ..layout import base_of, fold_name, folder_of, split_of
from ..pairing import (
    OTHER_SPLIT,
    SEVERAL_LABELS,
    ImageFinder,
    Pairs,
    Splits,
    assign_splits,
    pair_files,
    split_lists,
    stem_of,
    upload_aliases,
)
from ..source import DatasetSource
from ..tree import Tree
from ..validation import BadSample, IssueLog
from . import export_issues
from .records import Records

_MAX_SAMPLED_FILES = 20
_CLASS_FILES = ("labelmap.txt", "labels.txt", "classes.txt")


class Export(ABC):
    """A labelling tool's export, read in place.

    Args:
        tree: Its files.
        source: Its ``labels`` are what the user named: the folder, or one file in that folder.
        issues: Gets what is repaired or wrong.
    """

    title: ClassVar[str]  # The format's name, for messages.

    def __init__(self, tree: Tree, source: DatasetSource, issues: IssueLog) -> None:
        self.tree = tree
        self.source = source
        self.path = Path(source.labels).absolute()
        self.issues = issues
        self.finder = ImageFinder(tree.images)
        # A config that holds out by rank was split only by the label files' folders, and by the
        # lists that the format itself defines. It must stay so.
        self.basic_splits = bool(source.holdout and not source.holdout.get("stable"))

    @classmethod
    @abstractmethod
    def is_in(cls, tree: Tree) -> bool:
        """Return whether the files include labels of this format."""

    @abstractmethod
    def labelled_images(self) -> dict[str, str | None]:
        """Return each labelled image, with the split that its labels state, if they do."""

    @abstractmethod
    def add_labels(self, records: Records, image: str) -> None:
        """Add the image and its objects, in pixels, to ``records``.

        Call ``add_image``, then ``add_box`` or ``add_object``, or ``reject_image`` for a bad label.
        """

    def unmatched(self) -> list[tuple[str, str | None, BadSample]]:
        """Return the location, split and error of each label that has no single image."""
        return []

    def class_names(self, images: list[str]) -> Sequence[str]:
        """Return the classes in the export's own order. If it has none, they are sorted."""
        for name in _CLASS_FILES:
            with suppress(BadSample):
                entries = read_class_list(self.tree.root / name, self.source.classes)
                return [entry.name for entry in entries]
        return ()

    def is_basic_list(self, file: str) -> bool:
        return False

    @cached_property
    def splits(self) -> Splits:
        lists = split_lists(self.tree)
        split_by_image = self.labelled_images()
        if self.basic_splits:
            lists = {file: split for file, split in lists.items() if self.is_basic_list(file)}
            lists = lists if {"train", "trainval"} & set(lists.values()) else {}
        else:
            split_by_image = {i: s or split_of(folder_of(i)) for i, s in split_by_image.items()}
        return assign_splits(self.tree, split_by_image, self.finder, lists, self.basic_splits)

    def split_names(self) -> list[str]:
        """Return the export's splits. Reading one whose labels lack their images says so."""
        without_images = [split or "train" for _, split, _ in self.unmatched()]
        return [name for name in (*self.splits.images, *without_images) if name != OTHER_SPLIT]

    def read(self) -> Records:
        """Return the labels of the source's split."""
        split = self.source.split or "train"
        images = self.splits.images.get(split, [])
        unmatched = [
            (location, error)
            for location, stated_split, error in self.unmatched()
            if (stated_split or "train") == split and not self.splits.from_lists
        ]
        if not (images or unmatched or split in self.splits.images):
            raise BadSample(export_issues.NO_SPLIT, f"{split!r}; it has {list(self.splits.images)}")
        self.splits.log(split, self.issues)
        for location, error in unmatched:
            self.issues.add_error(error, location)
        records = Records(self.issues, self.class_names(images))
        for image in with_progress(images, "Reading labels"):
            self.add_labels(records, image)
        self.note_unlabelled(images)
        return records

    def note_unlabelled(self, images: list[str]) -> None:
        folders, labelled = set(map(folder_of, images)), self.labelled_images()
        for image in self.tree.images:
            if image not in labelled and folder_of(image) in folders:
                self.issues.add(export_issues.UNLABELLED, image)


class FilePerImage(Export):
    """A format with one label file for each image, named like it."""

    suffix: ClassVar[str]

    @classmethod
    @abstractmethod
    def stated_image(cls, path: Path) -> str | None:
        """Return the image's name that the file states, "" for none, or None for another format.

        Pairing asks only if the file's own name finds no image, so ``add_labels`` may also be given
        another format's file.
        """

    @classmethod
    def is_in(cls, tree: Tree) -> bool:
        files = tree.ending_in(cls.suffix)
        for file in files[:: len(files) // _MAX_SAMPLED_FILES + 1]:
            try:
                if cls.stated_image(tree.root / file) is not None:
                    return True
            except BadSample:
                if fold_name(stem_of(file)) in tree.images_by_name:
                    return True
        return False

    @cached_property
    def pairs(self) -> Pairs:
        other_formats = set()

        def other_names(file: str) -> Iterator[str]:
            # The file's own name comes first, as the stated one goes stale when files are renamed.
            try:
                stated = self.stated_image(self.tree.root / file)
            except BadSample:
                stated = ""
            if stated is None:
                other_formats.add(file)
            name = base_of((stated or "").strip().replace("\\", "/"))
            yield from (name, stem_of(name), *upload_aliases(stem_of(file)))

        label_of, unmatched = pair_files(self.tree.ending_in(self.suffix), self.finder, other_names)
        return Pairs(
            {image: file for image, file in label_of.items() if file not in other_formats},
            {file: error for file, error in unmatched.items() if file not in other_formats},
        )

    def labelled_images(self) -> dict[str, str | None]:
        by_label_file = sorted(self.pairs.label_of.items(), key=lambda pair: pair[1])
        return {image: split_of(folder_of(file)) for image, file in by_label_file}

    def unmatched(self) -> list[tuple[str, str | None, BadSample]]:
        return [(f, split_of(folder_of(f)), error) for f, error in self.pairs.unmatched.items()]


class Entry(NamedTuple):
    """One image's part of a file that labels many. An image may have several."""

    location: str
    image: str  # As the file names it.
    # Adds its objects, given the records and the image's (width, height).
    add_objects: Callable[[Records, tuple[int, int]], None]
    size: tuple[Any, Any] = (None, None)  # As the file states it.
    split: str | None = None
    priority: int = 0  # Of several entries that each label all of an image, the highest is read.


class FilePerSplit(Export):
    """A format in which one file labels many images."""

    suffixes: ClassVar[tuple[str, ...]]
    has_entry_per_object: ClassVar[bool] = False  # Otherwise each entry labels all of its image.

    @classmethod
    @abstractmethod
    def is_format_of(cls, root: Path, file: str) -> bool:
        """Return whether a file has labels of this format. Raise BadSample if it is malformed."""

    @abstractmethod
    def parse(self, file: str) -> list[Entry]:
        """Return the file's entries. A file of another format has none."""

    @property
    def files(self) -> list[str]:
        return [self.path.name] if self.path.is_file() else self.candidates(self.tree)

    @classmethod
    def candidates(cls, tree: Tree) -> list[str]:
        files = tree.ending_in(*cls.suffixes)
        return [file for file in files if fold_name(stem_of(file)) not in tree.images_by_name]

    @classmethod
    def is_in(cls, tree: Tree) -> bool:
        for file in cls.candidates(tree)[:_MAX_SAMPLED_FILES]:
            try:
                if cls.is_format_of(tree.root, file):
                    return True
            except BadSample:
                continue
        return False

    @cached_property
    def _matched(self) -> tuple[dict[str, list[Entry]], list[tuple[str, str | None, BadSample]]]:
        entries: dict[str, list[Entry]] = {}
        unmatched = []
        file_of: dict[str, str] = {}
        splits_by_image: dict[str, set[str]] = defaultdict(set)
        for file in self.files:
            found: dict[tuple[str, str | None], str] = {}  # By the stated name and split.
            stated_as: dict[str, str] = {}
            for entry in self.parse(file):
                entry = entry._replace(split=entry.split or split_of(file))
                key = entry.image, entry.split
                try:
                    if key not in found:
                        image = self.finder.find(entry.image, folder_of(file), entry.split)
                        if stated_as.setdefault(image, entry.image) != entry.image:
                            raise BadSample(SEVERAL_LABELS, f"{image} is also {stated_as[image]}")
                        found[key] = image
                except BadSample as error:
                    unmatched.append(
                        (f"{entry.image:.100} in {entry.location}", entry.split, error)
                    )
                    continue
                image = found[key]
                if file_of.setdefault(image, file) == file:
                    entries.setdefault(image, []).append(entry)
                elif entries[image][0].split == entry.split:
                    detail = f"{image} is in {file_of[image]} and {file}; give one as --data"
                    raise BadSample(export_issues.LABELLED_TWICE, detail)
                elif entry.split == "train" or entries[image][0].split is None:
                    # Training wins over validation, and a split's own file over a complete one.
                    file_of[image], entries[image] = file, [entry]
                if entry.split:
                    splits_by_image[image].add(entry.split)
        for image, splits in splits_by_image.items():
            if len(splits) > 1:
                self.issues.add(export_issues.IN_SEVERAL_SPLITS, image)
        return entries, unmatched

    def labelled_images(self) -> dict[str, str | None]:
        split_by_image = {}
        for image, entries in self._matched[0].items():
            is_training = any(entry.split == "train" for entry in entries)
            split_by_image[image] = "train" if is_training else entries[0].split
        return split_by_image

    def unmatched(self) -> list[tuple[str, str | None, BadSample]]:
        return self._matched[1]

    def add_labels(self, records: Records, image: str) -> None:
        entries = self._matched[0][image]
        if len(entries) > 1 and not self.has_entry_per_object:
            entries = [max(reversed(entries), key=lambda entry: entry.priority)]
            self.issues.add(export_issues.SEVERAL_ANNOTATIONS, entries[0].location)
        size = records.add_image_file(
            self.tree.root, image, self.source.ignore_exif, entries[0].size
        )
        if size is None:
            return
        for entry in entries:
            try:
                entry.add_objects(records, size)
            except BadSample as error:
                records.reject_image(error, entry.location)
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                detail = f"no {error}" if isinstance(error, KeyError) else f"{error!s:.80}"
                records.reject_image(BadSample(export_issues.BAD_SHAPE, detail), entry.location)
