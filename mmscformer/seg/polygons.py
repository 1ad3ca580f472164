"""Reads labelled objects, in any format, as the label maps of a semantic dataset."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..console import with_progress
from ..data.formats.images import LabelledImage
from ..data.formats.reader import read_coco, require_objects
from ..data.formats.shapes import to_rle
from ..data.source import MASKS, DatasetSource
from ..data.tree import list_folder
from ..errors import DataError
from ..text import format_list
from .label_maps import IGNORE, Encoding, Polygons, read_labels
from .pairing import Pair, find_mask_splits
from .reader import MaskSet

BACKGROUND = "background"
_AS_REGIONS: dict[str, Any] = dict(masks=True, boxes_from_masks=True, crowd_as_objects=True)


def find_semantic_splits(
    data: Path, label_format: str | None = None, **options: Any
) -> dict[str, DatasetSource]:
    """Return each split of the masks, or else of the polygons, with these reading ``options``."""
    from ..data.formats import registry  # Training on masks needs no reader of objects.

    if data.is_dir() and not label_format:
        tree = list_folder(data)
        has_objects = bool(registry.formats_in(tree))
        masks = find_mask_splits(data, only_named=has_objects, **options)
        if masks:
            return masks
        if not has_objects:
            files = registry.label_files(tree)
            raise DataError(
                f"{data} has no masks that match its images, and no polygons that we read"
                f"{f' (not in {format_list(files)})' if files else ''}. Name each mask after its "
                "image, in a folder such as masks/, or give --train-images and --train-masks."
            )
    return registry.find_splits(data, label_format, **options)


def dataset_type(source: DatasetSource) -> str:
    """Return the type of the dataset that reads a segmentor's ``source``."""
    return "CheckedSegDataset" if source.label_format == MASKS else "CheckedPolygonDataset"


def with_background(names: Sequence[str]) -> list[str]:
    """Return the names with the background first. It is added unless it is among them."""
    background = next((n for n in names if n.strip("_").lower() in (BACKGROUND, "bg")), BACKGROUND)
    return [background, *(name for name in names if name != background)]


def read_polygons(source: DatasetSource, decode: bool = False) -> tuple[MaskSet, list[str]]:
    """Return the images with their polygons, and the classes. The first is the background.

    With ``decode``, every image is decoded, and every label map is drawn to count its pixels.
    """
    # Objects may be labelled as background too. It goes last, since YOLO's classes count from 0.
    names = source.classes and [*source.classes[1:], source.classes[0]]
    labels = read_coco(replace(source, classes=names, **_AS_REGIONS), decode)
    require_objects(labels)
    classes = list(source.classes or with_background(labels.classes))
    label_of = [classes.index(name) for name in labels.classes]
    encoding = Encoding(max(2, len(classes)))
    pairs, pixels = [], {}
    for image in with_progress(labels.images, "Drawing the labels"):
        polygons = _polygons_of(image, label_of)
        pairs.append(Pair(image.name, Path(image.path), polygons, polygons.size, image.levels))
        if decode:
            counts = np.bincount(read_labels(polygons, encoding).ravel(), minlength=IGNORE)
            pixels[image.name] = counts[: encoding.num_classes]
    return MaskSet(pairs, encoding, pixels, labels.issues), classes


def _polygons_of(image: LabelledImage, label_of: list[int]) -> Polygons:
    """Where objects overlap, the smaller one shows."""
    size = image.width, image.height
    objects = sorted(image.objects, key=lambda obj: -obj.area)
    labelled = [(label_of[obj.label], obj.mask) for obj in objects]
    labelled += [(IGNORE, region.mask) for region in image.ignored]
    return Polygons(size, [(label, to_rle(mask, *size)) for label, mask in labelled if mask])
