"""The base classes of the label formats. They find each label's image, and the splits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ...console import with_progress
from ..layout import Tree, base_of, fold_name, folder_of, read_text, split_of
from ..pairing import (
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
from ..validation import BadSample, IssueLog
from . import export_issues
from .records import Records

_MAX_SAMPLED_FILES = 20
_CLASS_FILES = ("labelmap.txt", "labels.txt", "classes.txt")


class Export(ABC):
    """A labelling tool's export, read in place.

    Args:
        tree: Its files.
        path: What the user named: its folder, or one file in that folder.
        issues: Gets what is repaired or wrong.
        basic_splits: Go only by the label files' folders and by the lists that the format itself
            defines. A config that holds out by rank was split that way, and must stay so.
    """

    title: ClassVar[str]  # The format's name, for messages.

    def __init__(
        self, tree: Tree, path: Path, issues: IssueLog, basic_splits: bool = False
    ) -> None:
        self.tree, self.path, self.issues, self.basic_splits = tree, path, issues, basic_splits
        self.finder = ImageFinder(tree.images)

    @classmethod
    @abstractmethod
    def is_in(cls, tree: Tree) -> bool:
        """Return whether the files include labels of this format."""

    @abstractmethod
    def labelled_images(self) -> dict[str, str | None]:
        """Return each labelled image, with the split that its labels state, if they do."""

    @abstractmethod
    def add_labels(self, records: Records, image: str, ignore_exif: bool) -> None:
        """Add the image and its objects, in pixels, to ``records``.

        Call ``add_image``, then ``add_box`` or ``add_object``, or ``reject_image`` for a bad label.
        """

    def unmatched(self) -> list[tuple[str, str | None, BadSample]]:
        """Return the location, split and error of each label that has no single image."""
        return []

    def class_names(self, classes: Sequence[str] | None, images: list[str]) -> Sequence[str]:
        """Return the classes in the export's own order. If it has none, they are sorted."""
        for file in (self.tree.root / name for name in _CLASS_FILES):
            with suppress(BadSample):
                lines = [line for line in read_text(file).splitlines() if line.strip()]
                if file.stem == "labelmap":  # CVAT's lines are name:colour:parts:actions.
                    return [line.rsplit(":", 3)[0] for line in lines if not line.startswith("#")]
                return lines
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

    def read(self, split: str, classes: Sequence[str] | None, ignore_exif: bool) -> Records:
        """Return a split's labels. ``classes`` is used only where the export numbers them."""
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
        records = Records(self.issues, self.class_names(classes, images))
        for image in with_progress(images, "Reading labels"):
            self.add_labels(records, image, ignore_exif)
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


class FilePerSplit(Export):
    """A format in which one file labels many images."""

    suffixes: ClassVar[tuple[str, ...]]

    @classmethod
    @abstractmethod
    def parse(cls, root: Path, file: str) -> list[Entry] | None:
        """Return the file's entries, or None for a file of another format."""

    @classmethod
    def candidates(cls, tree: Tree) -> list[str]:
        files = tree.ending_in(*cls.suffixes)
        return [file for file in files if fold_name(stem_of(file)) not in tree.images_by_name]

    @classmethod
    def is_in(cls, tree: Tree) -> bool:
        for file in cls.candidates(tree)[:_MAX_SAMPLED_FILES]:
            try:
                if cls.parse(tree.root, file):
                    return True
            except BadSample:
                continue
        return False

    @cached_property
    def _matched(self) -> tuple[dict[str, list[Entry]], list[tuple[str, str | None, BadSample]]]:
        entries: dict[str, list[Entry]] = {}
        unmatched = []
        file_of: dict[str, str] = {}
        for file in [self.path.name] if self.path.is_file() else self.candidates(self.tree):
            found: dict[tuple[str, str | None], str] = {}  # By the stated name and split.
            stated_as: dict[str, str] = {}
            for entry in self.parse(self.tree.root, file) or ():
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
        return entries, unmatched

    def labelled_images(self) -> dict[str, str | None]:
        return {image: entries[0].split for image, entries in self._matched[0].items()}

    def unmatched(self) -> list[tuple[str, str | None, BadSample]]:
        return self._matched[1]

    def add_labels(self, records: Records, image: str, ignore_exif: bool) -> None:
        entries = self._matched[0][image]
        size = records.add_image_file(self.tree.root, image, ignore_exif, entries[0].size)
        if size is None:
            return
        for entry in entries:
            try:
                entry.add_objects(records, size)
            except BadSample as error:
                records.reject_image(error, entry.location)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                detail = f"no {error}" if isinstance(error, KeyError) else f"{error!s:.80}"
                records.reject_image(BadSample(export_issues.BAD_SHAPE, detail), entry.location)
