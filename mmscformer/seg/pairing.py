"""Pairs images with their masks, and checks their headers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..console import with_progress
from ..data.bit_depth import Levels
from ..data.images import (
    EXIF_UNCHECKABLE,
    IMAGE_SUFFIXES,
    check_size,
    checked_header,
    is_rotation_ambiguous,
    read_header,
)
from ..data.layout import common_folder, folder_of, split_of, stem_and_suffix
from ..data.pairing import (
    IMAGE_WORDS,
    MASK_WORDS,
    NO_IMAGE,
    SEVERAL_LABELS,
    ImageFinder,
    Pairs,
    Splits,
    assign_splits,
    pair_files,
    split_lists,
    stem_of,
    without_role,
    words_of,
)
from ..data.source import MASKS, DatasetSource
from ..data.tree import Tree, list_folder
from ..data.validation import BadSample, Issue, IssueLog, Severity, raising_data_errors
from ..errors import DataError
from ..text import format_list
from .label_maps import Polygons

NO_FOLDER = Issue(Severity.FATAL, "a folder does not exist", "Check the path.")
NO_IMAGES = Issue(Severity.FATAL, "no images, at any depth", "Check the folder.")
NO_MASK = Issue(Severity.RECORD, "images that have no mask", "Name each mask after its image.")
STRAY_MASK = Issue(Severity.NOTE, "masks that have no image", "They are not used.")
MASK_RENAMED = Issue(
    Severity.NOTE, "masks named after their image with a suffix", "They are paired."
)
SIZE_MISMATCH = Issue(
    Severity.RECORD,
    "masks whose size differs from their image's",
    "Export them at the image's size.",
)
# Masks of objects, and masks drawn over their images, are neither images nor label maps.
_OTHER_RENDERINGS = re.compile(r"segmentationobject|visualization|label_viz|(^|/)instances?(/|$)")
_LAST_WORD = re.compile(r"[-_. ]\d?[^\W\d_][^\W_]*$")


class Pair(NamedTuple):
    name: str  # The image's path below its folder.
    image: Path
    mask: Path | Polygons
    size: tuple[int, int]
    levels: Levels | None = None


class MaskFolders:
    """The images in one folder and the masks in another. One folder may hold both."""

    def __init__(self, images: Path, masks: Path) -> None:
        self.tree = list_folder(images)
        if images.samefile(masks):
            self.image_names, self.mask_names = _images_and_masks(self.tree)
        else:
            self.image_names = _outside(self.tree, masks)
            self.mask_names = _outside(list_folder(masks), images)
        self.finder = ImageFinder(self.image_names, _alias)
        self.pairs: Pairs = pair_files(self.mask_names, self.finder, _image_names_for)
        image_of = {stem_and_suffix(mask)[0]: image for image, mask in self.pairs.label_of.items()}
        for name in (*self.image_names, *self.pairs.unmatched):  # a_mask_1 is a part of a_mask.
            part = re.fullmatch(r"(.*mask)_\d+", stem_and_suffix(name)[0])
            if part and part[1] in image_of:
                self.pairs.label_of.pop(image_of[part[1]], "")
                detail = f"{image_of[part[1]]} also has {part[1]}"
                self.pairs.unmatched[name] = BadSample(SEVERAL_LABELS, detail)

    def refuse_ambiguous_folders(self) -> None:
        """Refuse a layout in which it is unclear which files are the labels."""
        mask_of, unmatched = self.pairs
        remedy = "Keep one mask per image, or give --train-images and --train-masks."
        errors = [(file, error) for file, error in unmatched.items() if error.issue is not NO_IMAGE]
        if errors and not mask_of:
            raise DataError(f"{self.tree.root / errors[0][0]}: {errors[0][1].detail}. {remedy}")
        used: dict[tuple[str, str | None], set[str]] = defaultdict(set)
        for image, mask in mask_of.items():
            used[folder_of(image), split_of(folder_of(mask))].add(folder_of(mask))
        counts = Counter(map(folder_of, self.mask_names))
        unused = sorted(f for f in set(counts).difference(*used.values()) if counts[f] > 1)
        for folders in used.values():
            if len(folders) > 1 or unused:
                names = format_list([*unused, *sorted(folders)])
                raise DataError(
                    f"{self.tree.root} has masks in {names}, which are not one for each image. "
                    f"{remedy}"
                )

    def splits(self) -> Splits:
        """Return the splits. Images count if their folder has masks, or if a list names them."""
        mask_of, lists = self.pairs.label_of, split_lists(self.tree, "segmentation")
        folders = set(map(folder_of, mask_of))
        split_by_image = {
            image: split_of(folder_of(image)) or split_of(folder_of(mask_of.get(image, "")))
            for image in self.image_names
            if folder_of(image) in folders
        }
        return assign_splits(self.tree, split_by_image, self.finder, lists)


def _outside(tree: Tree, other: Path) -> list[str]:
    if not other.is_relative_to(tree.root):
        return tree.images
    prefix = f"{other.relative_to(tree.root).as_posix()}/"
    return [name for name in tree.images if not name.startswith(prefix)]


def _alias(stem: str) -> str:
    """Under this name, image_1 and 01_training are found by mask_1 and 1_mask."""
    words = (word.lstrip("0") or "0" for word in without_role(stem) if not split_of(word))
    return f"/{' '.join(words)}"


def _image_names_for(mask: str) -> Iterator[str]:
    stem = shorter = stem_of(mask)
    for _ in range(3):  # As for a_gtFine_labelIds.
        shorter = _LAST_WORD.sub("", shorter)
        yield shorter
    yield _alias(stem)
    yield _alias(_LAST_WORD.sub("", stem))


def _images_and_masks(tree: Tree) -> tuple[list[str], list[str]]:
    """Tell masks from images by their folders, or else by their names, or else by their format."""
    files = [name for name in tree.images if not _OTHER_RENDERINGS.search(folder_of(name).lower())]
    in_mask_folder = {folder: _holds_masks(folder) for folder in set(map(folder_of, files))}
    masks = {name for name in files if in_mask_folder[folder_of(name)]}
    if not 0 < len(masks) < len(files):
        masks = _masks_by_name(files)
    if not 0 < len(masks) < len(files):  # a.png is the mask of a.jpg.
        suffixes = defaultdict(set)
        for stem, suffix in map(stem_and_suffix, files):
            suffixes[stem].add(suffix)
        named = ((name, *stem_and_suffix(name)) for name in files)
        masks = {n for n, stem, suffix in named if suffix == ".png" and len(suffixes[stem]) > 1}
    return [name for name in files if name not in masks], sorted(masks)


def _holds_masks(folder: str) -> bool:
    for part in reversed(folder.split("/")):
        for word in reversed(words_of(part)):
            if word in IMAGE_WORDS or word in MASK_WORDS:
                return word in MASK_WORDS
    return False


def _masks_by_name(files: list[str]) -> set[str]:
    """Return the files whose name is another's with a word added, or has a word such as mask."""
    stems = {stem_and_suffix(name)[0] for name in files}
    shortened = {name: _LAST_WORD.sub("", stem_and_suffix(name)[0]) for name in files}
    longer = {n for n, stem in shortened.items() if stem in stems and stem != stem_and_suffix(n)[0]}
    if len(longer) >= len(files) / 4:
        return longer
    words = {name: words_of(stem_of(name)) for name in files}
    return {name for name in files if MASK_WORDS & {*words[name][:1], *words[name][-1:]}}


def find_pairs(source: DatasetSource, decode: bool, issues: IssueLog) -> list[Pair]:
    """Return the usable pairs of a split, or of the whole folders, sorted by the images' paths."""
    images, masks = Path(source.images or ""), Path(source.labels)
    split, ignore_exif = source.split, source.ignore_exif
    for folder in (images, masks):
        if not folder.is_dir():
            issues.add(NO_FOLDER, str(folder))
            return []
    folders = MaskFolders(images, masks)
    names = folders.image_names
    if split:
        with raising_data_errors(images):
            splits = folders.splits()
        splits.log(split, issues)
        names = sorted(splits.images.get(split, []))
    if not names:
        suffixes = " ".join(sorted(IMAGE_SUFFIXES))
        issues.add(NO_IMAGES, f"{images} has no {f'{split} split' if split else suffixes}")
        return []
    ambiguous = set()
    for file, error in folders.pairs.unmatched.items():
        if error.issue is NO_IMAGE:
            issues.add(STRAY_MASK, file)
        else:
            issues.add_error(error, file)
            ambiguous.add(stem_of(file))
    pairs = []
    image_issues = issues.for_source(images)
    for name in with_progress(names, "Checking images"):
        mask_name = folders.pairs.label_of.get(name)
        if mask_name is None:
            if stem_of(name) not in ambiguous:
                issues.add(NO_MASK, name)
            continue
        if stem_of(mask_name) != stem_of(name):
            issues.add(MASK_RENAMED, mask_name)
        image, mask = images / name, masks / mask_name
        try:
            header = checked_header(image, name, decode, source.white, image_issues)
        except BadSample as error:
            image_issues.add_error(error, name)
            continue
        try:
            record = mask_name
            mask_header = read_header(mask)
            record = f"{name} with {mask_name}"
            check_size(header, mask_header.stored_size, ignore_exif, SIZE_MISMATCH)
        except BadSample as error:
            issues.add_error(error, record)
            continue
        if is_rotation_ambiguous(header, ignore_exif):
            image_issues.add(EXIF_UNCHECKABLE, name)
        pairs.append(Pair(name, image, mask, mask_header.stored_size, header.levels))
    return pairs


def find_mask_splits(root: Path, only_named: bool, **options: Any) -> dict[str, DatasetSource]:
    """Return each split of a folder with masks, as a source with these reading ``options``.

    With ``only_named``, files count as masks only if a word in their paths says so.
    """
    folders = MaskFolders(root, root)
    if only_named and not any(MASK_WORDS & set(words_of(name)) for name in folders.mask_names):
        return {}
    folders.refuse_ambiguous_folders()
    with raising_data_errors(root):
        splits = folders.splits()
    sources = {}
    for split, images in splits.images.items():
        masks = [folders.pairs.label_of[i] for i in images if i in folders.pairs.label_of]
        image_folder, mask_folder = common_folder(images), common_folder(masks)
        others = (
            image for name, found in splits.images.items() if name != split for image in found
        )
        # Where two folders hold just this split, the config names them.
        if (
            image_folder.parts
            and mask_folder.parts
            and not splits.from_lists
            and not any(image.startswith(f"{image_folder.as_posix()}/") for image in others)
        ):
            paths, named_split = (root / mask_folder, root / image_folder), None
        else:
            paths, named_split = (root, root), split
        sources[split] = DatasetSource(
            str(paths[0]), str(paths[1]), label_format=MASKS, split=named_split, **options
        )
    return sources if folders.pairs.label_of else {}
