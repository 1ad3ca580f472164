"""Plans a classifier for a user's class folders: ``init classes``."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from ...console import with_progress
from ...data.classes import parse_class_names
from ...data.images import checked_header, find_images
from ...data.layout import folder_names, labelled_images, split_folders, validation_split
from ...data.splits import in_split
from ...data.validation import BadSample, IssueLog, raise_errors
from ...engine.config import Variable
from ...errors import DataError
from ...fileio import PathLike
from ...text import normalize_name
from .data_rules import (
    Sample,
    choose_flip,
    plan_holdouts,
    plan_white,
    split_notes,
    under_one_root,
)
from .plan import Plan, Setup, absolute

# The least and most pixels of a square image's side, the batch, and the learning rate.
_CAPACITIES = {"cpu": (96, 160, 32, 3e-3), "cuda": (128, 224, 64, 2e-3)}
_NORMALISATION = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)


@dataclass(frozen=True, kw_only=True)
class ClassificationData:
    """Class folders, for ``init_config``. The switches settle ambiguous files: see docs/data.md.

    Attributes:
        data: Holds a folder for each class, or train/ and val/ that do. Without val/ or test/, a
            share is held out.
        classes: The folders' names in label order, by default sorted.
    """

    data: PathLike
    classes: Sequence[str] | None = None
    ignore_exif: bool = False
    skip_bad: bool = False

    def plan(self, setup: Setup) -> Plan:
        found = split_folders(Path(absolute(self.data)))
        other, notes = validation_split(found)
        folders = [found["train"], found[other or "train"]]
        classes = self._classes(folders[0])
        issues = [IssueLog(folder, self.skip_bad) for folder in folders]
        train, sizes = self._read(folders[0], classes, issues[0])
        val = self._read(folders[1], classes, issues[1])[0] if other else []
        raise_errors(*issues)
        holdouts: list[dict[str, Any]] = [{}, {}]
        if not other:
            parts = plan_holdouts(train, setup.seed)
            names, paths, _, _, kinds = zip(*train, strict=True)
            train, val = (list(compress(train, in_split(names, p, paths, kinds))) for p in parts)
            holdouts = [dict(holdout=part) for part in parts]
        white, of_white = plan_white(train, val)
        options = {name: True for name in ("ignore_exif", "skip_bad") if getattr(self, name)}

        least, most, batch, lr = _CAPACITIES[setup.device]
        width, height = _scale(sizes, least, most, setup.size)
        flips, flipping = choose_flip(classes, setup.flip)
        root, below = under_one_root(*map(str, folders))
        training, validation = (
            dict(
                type="CheckedClassFolders",
                data_root=Variable("data_root"),
                data_prefix=below[i],
                metainfo=dict(classes=Variable("classes")),
                **options,
                **white,
                **holdouts[i],
                pipeline=pipeline,
            )
            for i, pipeline in enumerate(_pipelines(width / height, flips))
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
            data_comment="An image's label is the name of its folder.",
            evaluator=dict(type="Accuracy", topk=(1,)),
            metric="accuracy/top1",
            batch_size=int(np.clip(len(train) // 4, 2, batch)),
            lr=lr,
            choices=[f"images resized to {width}x{height}", flipping],
            notes=[
                *dict.fromkeys(note for each in issues for note in each.notes),
                *notes,
                *split_notes(classes, train, val, not other),
                *of_white,
            ],
        )

    def _classes(self, folder: Path) -> list[str]:
        if self.classes:
            return parse_class_names(self.classes)
        names = folder_names(folder)
        if {"images", "labels"} <= set(names) or "JPEGImages" in names:
            raise DataError(f"{folder} is an export, not class folders. Use `init boxes --data`.")
        classes = list(dict.fromkeys(normalize_name(n) for n in names if find_images(folder / n)))
        if len(classes) == 1:
            raise DataError(
                f"{folder} holds the one class {classes[0]!r}. Give the folder that holds one "
                "folder for each class."
            )
        return classes

    def _read(
        self, folder: Path, classes: list[str], issues: IssueLog
    ) -> tuple[list[Sample], list[tuple[int, int]]]:
        samples, sizes = [], []
        labelled = labelled_images(folder, classes, issues)
        for path, label in with_progress(labelled, f"Checking {folder}"):
            name = Path(path).relative_to(folder).as_posix()
            try:
                header = checked_header(path, name, True, None, issues)
            except BadSample as error:
                issues.file(error, name)
                continue
            samples.append(Sample(name, path, [label], header.levels, label))
            sizes.append(header.size(self.ignore_exif))
        return samples, sizes


def _scale(
    sizes: Sequence[tuple[int, int]], least: int, most: int, long_side: int | None
) -> tuple[int, int]:
    """In the images' own proportions, so that nothing is cropped off in validation."""
    width, height = np.median(sizes, axis=0).tolist()
    side = math.sqrt(width * height)
    zoom = long_side / max(width, height) if long_side else min(max(side, least), most) / side
    step = 1 if long_side else 16
    return max(32, step * round(width * zoom / step)), max(32, step * round(height * zoom / step))


def _pipelines(aspect: float, flips: bool) -> list[list[dict[str, Any]]]:
    image, pack = dict(type="LoadImageFromFile"), dict(type="PackInputs")
    smoothly = dict(backend="pillow", interpolation="bicubic")
    crop = dict(
        type="RandomResizedCrop",
        scale=Variable("scale[::-1]"),
        crop_ratio_range=(0.6, 1.0),
        aspect_ratio_range=(round(aspect * 0.8, 2), round(aspect * 1.25, 2)),
        **smoothly,
    )
    flip = [dict(type="RandomFlip", prob=0.5)] * flips
    resize = dict(type="Resize", scale=Variable("scale"), **smoothly)
    return [[image, crop, *flip, pack], [image, resize, pack]]
