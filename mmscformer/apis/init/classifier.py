"""Plans a classifier for a user's class folders: ``init classes``."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...console import with_progress
from ...data.class_labels import class_names_in, find_class_splits, read_classes
from ...data.classes import parse_class_names
from ...data.images import checked_header, find_images
from ...data.validation import BadSample, IssueLog, raise_errors
from ...engine.config import Variable
from ...errors import DataError
from ...fileio import PathLike
from ...text import normalize_name
from .data_rules import (
    Location,
    choose_flip,
    note_on_test_split,
    plan_white,
    relative_to_common_root,
    training_splits,
)
from .plan import Plan, Setup, absolute
from .validation_split import Sample, plan_split

# The minimum and maximum side of a square input, the maximum batch size, and the learning rate.
_SETTINGS_BY_DEVICE = {"cpu": (96, 160, 32, 3e-3), "cuda": (128, 224, 64, 2e-3)}
_NORMALISATION = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)


@dataclass(frozen=True, kw_only=True)
class ClassificationData:
    """Class folders, for ``init_config``. docs/data.md explains the reading options.

    Attributes:
        data: Holds a folder for each class, or train/ and val/ that do. A CSV file may give the
            classes instead. Without a validation split, a fraction of the images is held out.
        classes: The names in label order, by default sorted.
    """

    data: PathLike
    classes: Sequence[str] | None = None
    ignore_exif: bool = False
    skip_bad: bool = False

    def plan(self, setup: Setup) -> Plan:
        found = find_class_splits(Path(absolute(self.data)))
        locations = training_splits(found, self.data)
        classes = self._classes(locations[0], setup)
        issues = [IssueLog(location["data_prefix"], self.skip_bad) for location in locations]
        samples, sizes = self._read(locations[0], classes, issues[0])
        given = self._read(locations[1], classes, issues[1])[0] if locations[1:] else None
        raise_errors(*issues)
        _refuse_masks(samples)
        split = plan_split(samples, given, classes, setup)
        train, val = split.train, split.val
        white, white_notes = plan_white(train, val)
        options = {name: True for name in ("ignore_exif", "skip_bad") if getattr(self, name)}

        min_side, max_side, max_batch_size, lr = _SETTINGS_BY_DEVICE[setup.device]
        width, height = _scale(sizes, min_side, max_side, setup.size)
        flip, flip_choice = choose_flip(classes, setup.flip)
        used = locations[:1] if split.is_from_training_set else locations
        root, locations = relative_to_common_root(used)
        locations = split.added_to(locations)
        training, validation = (
            dict(
                type="CheckedClassFolders",
                data_root=Variable("data_root"),
                **locations[i],
                metainfo=dict(classes=Variable("classes")),
                **options,
                **white,
                pipeline=pipeline,
            )
            for i, pipeline in enumerate(_pipelines(width / height, flip))
        )
        loss = dict(_delete_=True, type="LabelSmoothLoss", label_smooth_val=0.1, mode="original")
        return Plan(
            title="A classifier",
            base=("mmpretrain", "resnet18", "cls"),
            data_root=root,
            classes=classes,
            sizes=dict(scale=(width, height)),
            size_comment="Images are resized to `scale`: (width, height).",
            model=dict(
                data_preprocessor=_NORMALISATION,
                backbone=dict(_delete_=True, type="SCFormer", arch=setup.arch, out_indices=(3,)),
                head=dict(
                    num_classes=Variable("len(classes)"),
                    in_channels=setup.widths[-1],
                    loss=loss,
                    topk=(1,),
                ),
            ),
            class_layers={"head.fc": 1},
            datasets=(training, validation),
            num_images=(len(train), len(val)),
            data_comment="An image's label is the name of its folder, unless a CSV file gives it.",
            evaluator=dict(type="Accuracy", topk=(1,)),
            metric="accuracy/top1",
            batch_size=int(np.clip(len(train) // 4, 2, max_batch_size)),
            lr=lr,
            choices=[f"images resized to {width}x{height}", flip_choice],
            notes=[
                *dict.fromkeys(note for log in issues for note in log.notes),
                *note_on_test_split(found),
                *split.notes,
                *white_notes,
            ],
        )

    def _classes(self, location: Location, setup: Setup) -> list[str]:
        if self.classes:
            return parse_class_names(self.classes)
        folder, split = Path(location["data_prefix"]), location.get("split")
        names = class_names_in(folder, split)
        with_images = (name for name in names if split or find_images(folder / name))
        classes = setup.class_order(list(dict.fromkeys(map(normalize_name, with_images))))
        if len(classes) == 1:
            raise DataError(
                f"{folder} holds only one class, {classes[0]!r}. Give the folder that holds one "
                "folder per class."
            )
        return classes

    def _read(
        self, location: Location, classes: list[str], issues: IssueLog
    ) -> tuple[list[Sample], list[tuple[int, int]]]:
        samples, sizes = [], []
        folder = Path(location["data_prefix"])
        labelled = read_classes(folder, location.get("split"), classes, issues)
        for path, label in with_progress(labelled, f"Checking {folder}"):
            name = Path(path).relative_to(folder).as_posix()
            try:
                header = checked_header(path, name, decode=True, white=None, issues=issues)
            except BadSample as error:
                issues.add_error(error, name)
                continue
            samples.append(Sample(name, path, [label], header.levels, label))
            sizes.append(header.size(self.ignore_exif))
        return samples, sizes


def _refuse_masks(samples: list[Sample]) -> None:
    stems = {str(Path(sample.name).with_suffix("")) for sample in samples}
    for stem in stems:
        image = re.sub(r"[_-]mask$", "", re.sub(r"(?<=.[/\\])masks(?=[/\\])", "images", stem))
        if image != stem and image in stems:
            raise DataError(
                f"{stem} is the mask of {image}, and would be learnt as an image of its class. "
                "Move the masks out of the class folders, or use `init semantic`."
            )


def _scale(
    sizes: Sequence[tuple[int, int]], min_side: int, max_side: int, long_side: int | None
) -> tuple[int, int]:
    """Return the input's (width, height), in the images' aspect ratio so that none is cropped."""
    width, height = np.median(sizes, axis=0).tolist()
    side = math.sqrt(width * height)
    if long_side:
        factor, step = long_side / max(width, height), 1
    else:
        factor, step = min(max(side, min_side), max_side) / side, 16
    return max(32, step * round(width * factor / step)), max(
        32, step * round(height * factor / step)
    )


def _pipelines(aspect: float, flip: bool) -> list[list[dict[str, Any]]]:
    load = dict(type="LoadImageFromFile")
    pack = dict(type="PackInputs")
    bicubic = dict(backend="pillow", interpolation="bicubic")
    crop = dict(
        type="RandomResizedCrop",
        scale=Variable("scale[::-1]"),
        crop_ratio_range=(0.6, 1.0),
        aspect_ratio_range=(round(aspect * 0.8, 2), round(aspect * 1.25, 2)),
        **bicubic,
    )
    flips = [dict(type="RandomFlip", prob=0.5)] if flip else []
    resize = dict(type="Resize", scale=Variable("scale"), **bicubic)
    return [[load, crop, *flips, pack], [load, resize, pack]]
