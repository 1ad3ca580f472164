"""A dataset whose classes are its folders, or are listed in a CSV file."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.datasets import BaseDataset
from mmpretrain.datasets.categories import IMAGENET_CATEGORIES
from mmpretrain.registry import DATASETS
from PIL import Image

from ..console import with_progress
from ..data.bit_depth import WHITE_16_BIT
from ..data.class_labels import class_names_in, read_classes
from ..data.classes import are_wordnet_ids, check_class_names, is_imagenet
from ..data.images import checked_header, read_image
from ..data.predictions import draw_class_scores
from ..data.splits import Holdout, in_split
from ..data.transforms import replace_image_loader
from ..data.validation import BadSample, DatasetStats, IssueLog, raise_errors
from ..data.validation_cache import validation_cache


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
        exclude: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        self.folder = Path(data_root, data_prefix)
        self.skip_bad = skip_bad
        self.ignore_exif = ignore_exif
        self.white = white
        self.holdout = holdout
        self.split = split
        self.exclude = {str(self.folder / name) for name in exclude}
        given = dict(metainfo or {})
        classes = check_class_names(given["classes"]) if "classes" in given else None
        super().__init__(
            ann_file="",
            data_root=data_root,
            data_prefix=data_prefix,
            metainfo={**given, "classes": classes or class_names_in(self.folder, split)},
            pipeline=replace_image_loader(pipeline, ignore_exif, white),
            **kwargs,
        )

    def _read(self, decode: bool) -> tuple[list[tuple[str, int]], IssueLog]:
        issues = IssueLog(self.folder, self.skip_bad)
        samples = read_classes(self.folder, self.split, self.CLASSES, issues)
        if decode:
            samples = [
                sample
                for sample in with_progress(samples, f"Checking {self.folder}")
                if self._check_image(sample[0], issues)
            ]
        if self.holdout:
            paths, labels = [path for path, _ in samples], [label for _, label in samples]
            names = [Path(path).relative_to(self.folder).as_posix() for path in paths]
            samples = list(compress(samples, in_split(names, self.holdout, paths, labels)))
        return [sample for sample in samples if sample[0] not in self.exclude], issues

    def _check_image(self, path: str, issues: IssueLog) -> bool:
        try:
            checked_header(path, path, decode=True, white=self.white, issues=issues)
        except BadSample as error:
            issues.add_error(error, path)
            return False
        return True

    def load_data_list(self) -> list[dict[str, Any]]:
        with validation_cache(self.folder, self.split and self.folder / self.split):
            samples, issues = self._read(decode=self.skip_bad)
        listing = ascii([(path.rpartition(os.sep)[2], label) for path, label in samples])
        self.files_digest = hashlib.sha256(listing.encode()).hexdigest()
        raise_errors(issues)
        issues.log_notes()
        return [{"img_path": path, "gt_label": label} for path, label in samples]

    def collect_stats(self) -> DatasetStats:
        samples, issues = self._read(decode=True)
        counts = Counter(label for _, label in samples)

        def draw(index: int) -> Image.Image:
            path, label = samples[index]
            image = read_image(path, self.ignore_exif, self.white)
            return draw_classes(image, self.CLASSES, {label: None})

        per_class = [counts[label] for label in range(len(self.CLASSES))]
        paths = [path for path, _ in samples]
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
