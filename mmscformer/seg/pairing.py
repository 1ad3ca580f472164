"""Pairs the images in one folder with the masks in another, and checks their headers."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

from ..console import with_progress
from ..data.bit_depth import Levels
from ..data.images import (
    EXIF_UNCHECKABLE,
    IMAGE_SUFFIXES,
    check_size,
    checked_header,
    find_images,
    is_rotation_ambiguous,
    read_header,
)
from ..data.layout import Tree, folder_of, split_of
from ..data.validation import BadSample, Issue, IssueLog, Severity
from ..errors import DataError
from ..text import format_list
from .label_maps import check_format

NO_FOLDER = Issue(Severity.FATAL, "a folder does not exist", "Check the path.")
ONE_FOLDER = Issue(Severity.FATAL, "images and masks share a folder", "Give the masks their own.")
NO_IMAGES = Issue(Severity.FATAL, "no images, at any depth", "Check the folder.")
NO_MASK = Issue(Severity.RECORD, "images that have no mask", "Name each mask after its image.")
NO_IMAGE = Issue(Severity.NOTE, "masks that have no image", "They are not used.")
NAME_CLASH = Issue(Severity.RECORD, "files that differ only by extension", "Remove or rename one.")
MASK_RENAMED = Issue(
    Severity.NOTE, "masks named after their image with a suffix", "They are paired."
)
SIZE_MISMATCH = Issue(
    Severity.RECORD,
    "masks whose size differs from their image's",
    "Export them at the image's size.",
)
_MASK_ENDINGS = ("_mask", "-mask", "_masks", "_label", "_labels", "_gt", "_seg")
_IMAGE_FOLDER_NAMES = ("images", "image", "imgs", "img", "img_dir", "jpegimages")
_MASK_FOLDER_NAMES = ("masks", "mask", "labels", "label", "annotations", "ann", "ann_dir", "gt")


class Pair(NamedTuple):
    name: str  # The image's path below its folder.
    image: Path
    mask: Path
    size: tuple[int, int]
    levels: Levels | None = None


def _by_stem(folder: Path, other: Path) -> dict[str, list[Path]]:
    """Group a folder's images by relative path without the extension, skipping ``other``."""
    found: dict[str, list[Path]] = {}
    is_other_inside = other.is_relative_to(folder)
    for path in find_images(folder):
        if not (is_other_inside and path.is_relative_to(other)):
            stem = path.relative_to(folder).with_suffix("").as_posix()
            found.setdefault(unicodedata.normalize("NFC", stem), []).append(path)
    return found


def find_pairs(
    images: Path,
    masks: Path,
    ignore_exif: bool,
    decode: bool,
    issues: IssueLog,
    white: int | None = None,
) -> list[Pair]:
    """Return the usable pairs, in the order of the images' paths."""
    for folder in (images, masks):
        if not folder.is_dir():
            issues.add(NO_FOLDER, str(folder))
            return []
    if images.samefile(masks):
        issues.add(ONE_FOLDER)
        return []
    image_files, mask_files = _by_stem(images, masks), _by_stem(masks, images)
    if not image_files:
        suffixes = " ".join(sorted(IMAGE_SUFFIXES))
        issues.add(NO_IMAGES, f"{images} has no {suffixes}")
        return []
    pairs = []
    image_issues = issues.for_source(images)
    for stem, (image, *other_images) in with_progress(image_files.items(), "Checking images"):
        name = image.relative_to(images).as_posix()
        suffixed = [stem + ending for ending in (image.suffix, *_MASK_ENDINGS)]
        candidates = [stem, *(mask_stem for mask_stem in suffixed if mask_stem not in image_files)]
        match = next((mask_stem for mask_stem in candidates if mask_stem in mask_files), None)
        if match is None:
            issues.add(NO_MASK, name)
            continue
        mask, *other_masks = mask_files.pop(match)
        if other_images or other_masks:
            clashing = [image, *other_images] if other_images else [mask, *other_masks]
            issues.add(NAME_CLASH, " and ".join(path.name for path in clashing))
            continue
        if match != stem:
            issues.add(MASK_RENAMED, mask.name)
        try:
            header = checked_header(image, name, decode, white, image_issues)
        except BadSample as error:
            image_issues.add_error(error, name)
            continue
        try:
            record = mask.relative_to(masks).as_posix()
            mask_header = read_header(mask)
            check_format(mask_header.format, mask)
            record = f"{name} with {record}"
            check_size(header, mask_header.stored_size, ignore_exif, SIZE_MISMATCH)
        except BadSample as error:
            issues.add_error(error, record)
            continue
        if is_rotation_ambiguous(header, ignore_exif):
            image_issues.add(EXIF_UNCHECKABLE, name)
        pairs.append(Pair(name, image, mask, mask_header.stored_size, header.levels))
    for mask, *_ in mask_files.values():
        issues.add(NO_IMAGE, mask.relative_to(masks).as_posix())
    return sorted(pairs, key=lambda pair: str(pair.image))


def split_folders(root: Path) -> dict[str, tuple[Path, Path]]:
    """Return each split's image and mask folders, laid out as train/images or as images/train."""
    found: dict[str, tuple[set[str], set[str]]] = {}  # Each split's image folders and mask folders.
    for folder in set(map(folder_of, Tree(root).images)):
        parts = folder.split("/")
        split = split_of(folder) or "train"
        for kind, names in enumerate((_IMAGE_FOLDER_NAMES, _MASK_FOLDER_NAMES)):
            if any(part.lower() in names for part in parts):
                last = max(
                    i for i, part in enumerate(parts) if part.lower() in names or split_of(part)
                )
                found.setdefault(split, (set(), set()))[kind].add("/".join(parts[: last + 1]))
    # A test split often comes without masks.
    labelled = {split: kinds for split, kinds in found.items() if kinds[1] or split != "test"}
    is_unique = all(len(images) == len(masks) == 1 for images, masks in labelled.values())
    if "train" not in labelled or not is_unique:
        seen = sorted(name for images, masks in found.values() for name in (*images, *masks))
        raise DataError(
            f"{root} does not have one folder of images and one of masks for each split (found: "
            f"{format_list(seen, 6)}). Name them with --train-images and --train-masks."
        )
    return {
        split: (root / min(images), root / min(masks))
        for split, (images, masks) in labelled.items()
    }
