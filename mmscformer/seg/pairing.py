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
NO_MASK = Issue(Severity.RECORD, "images that have no mask", "Name each mask as its image.")
NO_IMAGE = Issue(Severity.NOTE, "masks that have no image", "They are not used.")
NAME_CLASH = Issue(Severity.RECORD, "files that differ only by extension", "Remove or rename one.")
MASK_RENAMED = Issue(Severity.NOTE, "masks named as their image plus an ending", "They are paired.")
SIZE_MISMATCH = Issue(
    Severity.RECORD,
    "masks of another size than their image",
    "Export them at the image's size.",
)
_MASK_ENDINGS = ("_mask", "-mask", "_masks", "_label", "_labels", "_gt", "_seg")
_IMAGES = ("images", "image", "imgs", "img", "img_dir", "jpegimages")
_MASKS = ("masks", "mask", "labels", "label", "annotations", "ann", "ann_dir", "gt")


class Pair(NamedTuple):
    name: str  # The image's path below its folder.
    image: Path
    mask: Path
    size: tuple[int, int]
    levels: Levels | None = None


def _key(path: Path) -> str:
    return unicodedata.normalize("NFC", path.as_posix())


def _by_stem(folder: Path, other: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    is_other_inside = other.is_relative_to(folder)
    for path in find_images(folder):
        if not (is_other_inside and path.is_relative_to(other)):
            found.setdefault(_key(path.relative_to(folder).with_suffix("")), []).append(path)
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
    if absent := [folder for folder in (images, masks) if not folder.is_dir()]:
        issues.add(NO_FOLDER, str(absent[0]))
        return []
    if images.samefile(masks):
        issues.add(ONE_FOLDER)
        return []
    image_files, mask_files = _by_stem(images, masks), _by_stem(masks, images)
    if not image_files:
        suffixes = " ".join(sorted(IMAGE_SUFFIXES))
        issues.add(NO_IMAGES, f"{images} has no {suffixes}")
        return []
    pairs, of_images = [], issues.about(images)
    for stem, (image, *twins) in with_progress(image_files.items(), "Checking images"):
        name = image.relative_to(images).as_posix()
        longer = [stem + ending for ending in (image.suffix, *_MASK_ENDINGS)]
        candidates = [stem, *(each for each in longer if each not in image_files)]
        match = next((each for each in candidates if each in mask_files), None)
        if match is None:
            issues.add(NO_MASK, name)
            continue
        mask, *mask_twins = mask_files.pop(match)
        if twins or mask_twins:
            clashing = [image, *twins] if twins else [mask, *mask_twins]
            issues.add(NAME_CLASH, " and ".join(path.name for path in clashing))
            continue
        if match != stem:
            issues.add(MASK_RENAMED, mask.name)
        try:
            header = checked_header(image, name, decode, white, of_images)
        except BadSample as error:
            of_images.file(error, name)
            continue
        try:
            culprit = mask.relative_to(masks).as_posix()
            mask_header = read_header(mask)
            check_format(mask_header.format, mask)
            culprit = f"{name} with {culprit}"
            check_size(header, mask_header.stored_size, ignore_exif, SIZE_MISMATCH)
        except BadSample as error:
            issues.file(error, culprit)
            continue
        if is_rotation_ambiguous(header, ignore_exif):
            of_images.add(EXIF_UNCHECKABLE, name)
        pairs.append(Pair(name, image, mask, mask_header.stored_size, header.levels))
    for mask, *_ in mask_files.values():
        issues.add(NO_IMAGE, mask.relative_to(masks).as_posix())
    return sorted(pairs, key=lambda pair: str(pair.image))


def split_folders(root: Path) -> dict[str, tuple[Path, Path]]:
    """By split, as in train/images and train/masks, or images/train and masks/train."""
    found: dict[str, tuple[set[str], set[str]]] = {}
    for folder in set(map(folder_of, Tree(root).images)):
        parts, split = folder.split("/"), split_of(folder)
        for kind, words in enumerate((_IMAGES, _MASKS)):
            marks = [i for i, part in enumerate(parts) if part.lower() in words or split_of(part)]
            if any(part.lower() in words for part in parts):
                top = "/".join(parts[: marks[-1] + 1])
                found.setdefault(split or "train", (set(), set()))[kind].add(top)
    labelled = {split: kinds for split, kinds in found.items() if kinds[1] or split != "test"}
    if "train" not in labelled or any(len(k) != 1 for kinds in labelled.values() for k in kinds):
        seen = sorted(name for kinds in found.values() for kind in kinds for name in kind)
        raise DataError(
            f"{root} does not have one folder of images and one of masks for each split (found: "
            f"{format_list(seen, 6)}). Name them with --train-images and --train-masks."
        )
    return {split: (root / min(a), root / min(b)) for split, (a, b) in labelled.items()}
