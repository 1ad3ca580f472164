"""Finds masks among a classifier's images, where they would be learnt as photos of a class."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...data.class_labels import ClassImage
from ...data.images import read_image
from ...data.layout import folder_of, stem_and_suffix
from ...data.pairing import MASK_WORDS, stem_of, without_role, words_of
from ...data.validation import Issue, IssueLog, Severity
from ...errors import DataError

LIKE_MASKS = Issue(
    Severity.NOTE,
    "one class looks like the masks of another",
    "If it is, use `init semantic` with --train-images and --train-masks.",
)
_SAMPLED_IMAGES = 4
_MAX_COLOURS = 32
_SOFT_EDGE_FRACTION = 0.05  # Of a black and white mask that was saved as a JPEG.


def check_for_masks(images: Sequence[ClassImage], issues: IssueLog) -> None:
    """Raise DataError if some of the images are the masks of others, or note that they may be."""
    pair = _named_as_mask(images)
    drawn = None if pair else _drawn_as_mask(images)
    if drawn:
        mask, image = drawn
        if (
            not _is_called_mask(mask) and mask.label != image.label
        ):  # It may be a class of drawings.
            issues.add(LIKE_MASKS, f"{mask.name} and {image.name}")
            return
        pair = mask.name, image.name
    if pair:
        raise DataError(
            f"{pair[0]} is the mask of {pair[1]}, and would be learnt as an image of its class. "
            "Move the masks out of the class folders, or use `init semantic`."
        )


def _named_as_mask(images: Sequence[ClassImage]) -> tuple[str, str] | None:
    """Return a mask and its image that are named like a_mask and a, or x/masks/a and x/images/a."""
    stems = {stem_and_suffix(image.name)[0] for image in images}
    for stem in sorted(stems):
        original = re.sub(r"(?<=./)masks(?=/)", "images", stem)
        original = re.sub(r"[_-]mask$", "", original)
        if original != stem and original in stems:
            return stem, original
    return None


def _drawn_as_mask(images: Sequence[ClassImage]) -> tuple[ClassImage, ClassImage] | None:
    """Return a label map, and a photo of the same name and size, if a whole folder is like that.

    The pixels have to decide, as a class of face masks may well share file names with another.
    """
    twins: dict[object, list[ClassImage]] = defaultdict(list)
    for image in images:
        twins[_identity(image)].append(image)
    # Masks may share their photos' folder, and then differ by a word or by their suffix.
    kinds: dict[object, list[ClassImage]] = defaultdict(list)
    for image in images:
        if len(twins[_identity(image)]) > 1:
            words = frozenset(MASK_WORDS.intersection(words_of(image.name)))
            kinds[folder_of(image.name), words, stem_and_suffix(image.name)[1]].append(image)
    for kind in kinds.values():
        sample = kind[:: len(kind) // _SAMPLED_IMAGES + 1]
        if not all(map(_is_label_map, sample)):
            continue
        for mask in sample:
            pixels = read_image(mask.path)
            if (pixels != pixels[0, 0]).any():  # A class of blank images has no masks.
                for other in twins[_identity(mask)][:_SAMPLED_IMAGES]:
                    # A drawing may have as few colours as its mask, so the names decide then.
                    is_named_so = _is_called_mask(mask) and not _is_called_mask(other)
                    if is_named_so or not _is_label_map(other):
                        return mask, other
    return None


def _identity(image: ClassImage) -> object:
    """Return what an image shares with its mask: its size, and its name but for words like mask."""
    return without_role(stem_of(image.name)), image.header and image.header.stored_size


def _is_called_mask(image: ClassImage) -> bool:
    return not MASK_WORDS.isdisjoint(words_of(image.name))


def _is_label_map(image: ClassImage) -> bool:
    pixels = read_image(image.path)
    step = max(pixels.shape[:2]) // 256 + 1
    pixels = pixels[::step, ::step].reshape(-1, 3)
    colours = pixels.astype(np.int32) @ (1 << 16, 1 << 8, 1)
    if len(np.unique(colours)) <= _MAX_COLOURS:
        return True
    is_grey = (pixels > 32) & (pixels < 224)
    return _is_called_mask(image) and float(is_grey.mean()) < _SOFT_EDGE_FRACTION
