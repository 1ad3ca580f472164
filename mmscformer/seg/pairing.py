"""Pairs the pictures in one folder with the masks in another, and checks their headers."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

from ..data import pictures
from ..data.bit_depth import Levels
from ..data.findings import Fault, Faulty, Findings, Severity
from ..data.progress import with_progress
from .label_maps import check_format

NO_FOLDER = Fault(Severity.FATAL, "a folder does not exist", "Check the path.")
ONE_FOLDER = Fault(Severity.FATAL, "pictures and masks share a folder", "Give the masks their own.")
NO_PICTURES = Fault(Severity.FATAL, "no pictures, at any depth", "Check the folder.")
NO_MASK = Fault(Severity.RECORD, "pictures that have no mask", "Name each mask as its picture.")
NO_PICTURE = Fault(Severity.NOTE, "masks that have no picture", "They are not used.")
NAME_CLASH = Fault(Severity.RECORD, "files that differ only by extension", "Remove or rename one.")
MASK_RENAMED = Fault(
    Severity.NOTE, "masks named as their picture plus an ending", "They are paired."
)
SIZE_MISMATCH = Fault(
    Severity.RECORD,
    "masks of another size than their picture",
    "Export them at the picture's size.",
)

_MASK_ENDINGS = ("_mask", "-mask", "_masks", "_label", "_labels", "_gt", "_seg")


class Pair(NamedTuple):
    name: str  # The picture's path below its folder.
    picture: Path
    mask: Path
    size: tuple[int, int]
    levels: Levels | None = None


def _key(path: Path) -> str:
    return unicodedata.normalize("NFC", path.as_posix())


def _by_stem(folder: Path, other: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    is_other_inside = other.is_relative_to(folder)
    for path in pictures.find_pictures(folder):
        if not (is_other_inside and path.is_relative_to(other)):
            found.setdefault(_key(path.relative_to(folder).with_suffix("")), []).append(path)
    return found


def find_pairs(
    images: Path,
    masks: Path,
    ignore_exif: bool,
    decode: bool,
    findings: Findings,
    white: int | None = None,
) -> list[Pair]:
    """Return the usable pairs, in the order of the pictures' paths."""
    if absent := [folder for folder in (images, masks) if not folder.is_dir()]:
        findings.add(NO_FOLDER, str(absent[0]))
        return []
    if images.samefile(masks):
        findings.add(ONE_FOLDER)
        return []
    picture_files, mask_files = _by_stem(images, masks), _by_stem(masks, images)
    if not picture_files:
        suffixes = " ".join(sorted(pictures.PICTURE_SUFFIXES))
        findings.add(NO_PICTURES, f"{images} has no {suffixes}")
        return []
    pairs, of_pictures = [], findings.about(images)
    for stem, (picture, *twins) in with_progress(picture_files.items(), "Checking pictures"):
        name = picture.relative_to(images).as_posix()
        longer = [stem + ending for ending in (picture.suffix, *_MASK_ENDINGS)]
        candidates = [stem, *(each for each in longer if each not in picture_files)]
        match = next((each for each in candidates if each in mask_files), None)
        if match is None:
            findings.add(NO_MASK, name)
            continue
        mask, *mask_twins = mask_files.pop(match)
        if twins or mask_twins:
            clashing = [picture, *twins] if twins else [mask, *mask_twins]
            findings.add(NAME_CLASH, " and ".join(path.name for path in clashing))
            continue
        if match != stem:
            findings.add(MASK_RENAMED, mask.name)
        try:
            header = pictures.checked_header(picture, name, decode, white, of_pictures)
        except Faulty as error:
            of_pictures.file(error, name)
            continue
        try:
            culprit = mask.relative_to(masks).as_posix()
            mask_header = pictures.read_header(mask)
            check_format(mask_header.format, mask)
            culprit = f"{name} with {culprit}"
            pictures.check_size(header, mask_header.stored_size, ignore_exif, SIZE_MISMATCH)
        except Faulty as error:
            findings.file(error, culprit)
            continue
        if pictures.turn_is_uncheckable(header, ignore_exif):
            of_pictures.add(pictures.EXIF_UNCHECKABLE, name)
        pairs.append(Pair(name, picture, mask, mask_header.stored_size, header.levels))
    for mask, *_ in mask_files.values():
        findings.add(NO_PICTURE, mask.relative_to(masks).as_posix())
    return sorted(pairs, key=lambda pair: str(pair.picture))
