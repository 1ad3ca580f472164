"""A dataset whose classes are its folders, or are listed in a CSV file."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.datasets import BaseDataset
from mmpretrain.datasets.categories import IMAGENET_CATEGORIES
from mmpretrain.registry import DATASETS
from PIL import Image

from ..data.bit_depth import WHITE_16_BIT
from ..data.class_labels import class_names_in, read_classes
from ..data.classes import are_wordnet_ids, check_class_names, is_imagenet
from ..data.images import read_image
from ..data.layout import base_of
from ..data.predictions import draw_class_scores
from ..data.source import CLASSES, DatasetSource
from ..data.splits import Holdout
from ..data.transforms import replace_image_loader
from ..data.validation import DatasetStats, raise_errors


@DATASETS.register_module()
class CheckedClassFolders(BaseDataset):
    """Reads ``data_root/data_prefix/<class>/<image>``.

    Args:
        metainfo: Its ``classes`` are the folder names in label order. By default they are sorted.
        skip_bad: Decode every image first, and leave out the bad ones. Otherwise a bad image stops
            the run when it is loaded. ``check-data`` finds them all.
        ignore_exif: Leave the pixels as they are stored.
        white: The value in a 16-bit image that becomes 255.
        holdout: As for the other datasets.
        split: Read this split from the folder's CSV files or lists of images.
        columns: The titles of the CSV files' columns, by role, such as ``{"class": "breed"}``.
        exclude: Images to leave out, by their paths below the folder.
        kwargs: As for mmpretrain's ``BaseDataset``.
    """

    def __init__(
        self,
        data_root: str = "",
        data_prefix: str = "",
        metainfo: Mapping[str, Any] | None = None,
        pipeline: Sequence[Any] = (),
        skip_bad: bool = False,
        ignore_exif: bool = False,
        white: int = WHITE_16_BIT,
        holdout: Holdout | None = None,
        split: str | None = None,
        columns: Mapping[str, str] | None = None,
        exclude: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        source = DatasetSource(
            str(Path(data_root, data_prefix)),
            label_format=CLASSES,
            split=split,
            columns=columns or {},
            exclude=exclude,
            holdout=holdout,
            ignore_exif=ignore_exif,
            skip_bad=skip_bad,
            white=white,
        )
        given = dict(metainfo or {})
        classes = check_class_names(given["classes"]) if "classes" in given else None
        self.source = replace(source, classes=classes or class_names_in(source))
        self.white = white
        super().__init__(
            ann_file="",
            data_root=data_root,
            data_prefix=data_prefix,
            metainfo={**given, "classes": self.source.classes},
            pipeline=replace_image_loader(pipeline, ignore_exif, white),
            **kwargs,
        )

    def load_data_list(self) -> list[dict[str, Any]]:
        with self.source.cached_checks():
            images, issues = read_classes(self.source)
        listing = ascii([(base_of(image.name), image.label) for image in images])
        self.files_digest = hashlib.sha256(listing.encode()).hexdigest()
        raise_errors(issues)
        issues.log_notes()
        return [{"img_path": image.path, "gt_label": image.label} for image in images]

    def collect_stats(self) -> DatasetStats:
        images, issues = read_classes(self.source, decode=True)
        counts = Counter(image.label for image in images)

        def draw(index: int) -> Image.Image:
            pixels = read_image(images[index].path, self.source.ignore_exif, self.white)
            return draw_classes(pixels, self.CLASSES, {images[index].label: None})

        per_class = [counts[label] for label in range(len(self.CLASSES))]
        paths = [image.path for image in images]
        return DatasetStats(issues, paths, self.CLASSES, {"images": per_class}, draw)


def readable_names(classes: Sequence[str]) -> Sequence[str]:
    """Return the class names, adding the English name to each of ImageNet's WordNet ids."""
    if not (are_wordnet_ids(classes) and is_imagenet(classes, len(classes))):
        return classes
    pairs = zip(classes, IMAGENET_CATEGORIES, strict=True)
    return [f"{wnid} {words.partition(',')[0]}" for wnid, words in pairs]


def draw_classes(
    image: np.ndarray, classes: Sequence[str], scores: Mapping[int, float | None]
) -> Image.Image:
    """Return the image with these classes and their scores listed below it."""
    return draw_class_scores(image, readable_names(classes), scores)
