"""Drafts a classifier for a user's class folders: ``init classes``."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from ..class_names import normal_name
from ..config.writing import Variable
from ..data.class_folders import folder_names, labelled_pictures, split_folders
from ..data.classes import typed_classes
from ..data.findings import Faulty, Findings, raise_errors
from ..data.holdout import in_part
from ..data.layout import validation_split
from ..data.pictures import checked_header, find_pictures
from ..data.progress import with_progress
from ..errors import DataError
from ..files import PathLike
from . import planning, splitting
from .draft import Draft, Request
from .flipping import choose_flip
from .splitting import Sample

# The least and most pixels of a square picture's side, the batch, and the learning rate.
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

    def draft(self, request: Request) -> Draft:
        found = split_folders(Path(planning.absolute(self.data)))
        other, notes = validation_split(found)
        folders = [found["train"], found[other or "train"]]
        classes = self._classes(folders[0])
        findings = [Findings(folder, self.skip_bad) for folder in folders]
        train, sizes = self._read(folders[0], classes, findings[0])
        val = self._read(folders[1], classes, findings[1])[0] if other else []
        raise_errors(*findings)
        holdouts: list[dict[str, Any]] = [{}, {}]
        if not other:
            parts = splitting.plan_holdouts(train, request.seed)
            names, paths, _, _, kinds = zip(*train, strict=True)
            train, val = (list(compress(train, in_part(names, p, paths, kinds))) for p in parts)
            holdouts = [dict(holdout=part) for part in parts]
        white, of_white = splitting.plan_white(train, val)
        options = {name: True for name in ("ignore_exif", "skip_bad") if getattr(self, name)}

        least, most, batch, lr = _CAPACITIES[request.budget.device]
        width, height = _scale(sizes, least, most, request.size)
        flips, flipping = choose_flip(classes, request.flip)
        root, below = planning.under_one_root(*map(str, folders))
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
        return Draft(
            title="A classifier",
            base=("mmpretrain", "resnet18", "cls"),
            data_root=root,
            classes=classes,
            sizes=dict(scale=(width, height)),
            size_comment="Pictures are resized to `scale`: (width, height).",
            model=dict(
                data_preprocessor=_NORMALISATION,
                backbone=dict(_delete_=True, type="SCFormer", arch=request.arch, out_indices=(3,)),
                head=dict(
                    num_classes=Variable("len(classes)"),
                    in_channels=request.widths[-1],
                    loss=loss,
                    topk=(1,),
                ),
            ),
            class_layers={"head.fc": 1},
            datasets=(training, validation),
            pictures=(len(train), len(val)),
            trained_pictures=len(train),
            is_held_out=bool(training.get("holdout")),
            data_comment="A picture's label is the name of its folder.",
            evaluator=dict(type="Accuracy", topk=(1,)),
            metric="accuracy/top1",
            batch=int(np.clip(len(train) // 4, 2, batch)),
            lr=lr,
            choices=[f"pictures resized to {width}x{height}", flipping],
            notes=[
                *dict.fromkeys(note for each in findings for note in each.notes),
                *notes,
                *splitting.split_notes(classes, train, val, not other),
                *of_white,
            ],
        )

    def _classes(self, folder: Path) -> list[str]:
        if self.classes:
            return typed_classes(self.classes)
        names = folder_names(folder)
        if {"images", "labels"} <= set(names) or "JPEGImages" in names:
            raise DataError(f"{folder} is an export, not class folders. Use `init boxes --data`.")
        classes = list(dict.fromkeys(normal_name(n) for n in names if find_pictures(folder / n)))
        if len(classes) == 1:
            raise DataError(
                f"{folder} holds the one class {classes[0]!r}. Give the folder that holds one "
                "folder for each class."
            )
        return classes

    def _read(
        self, folder: Path, classes: list[str], findings: Findings
    ) -> tuple[list[Sample], list[tuple[int, int]]]:
        samples, sizes = [], []
        labelled = labelled_pictures(folder, classes, findings)
        for path, label in with_progress(labelled, f"Checking {folder}"):
            name = Path(path).relative_to(folder).as_posix()
            try:
                header = checked_header(path, name, True, None, findings)
            except Faulty as error:
                findings.file(error, name)
                continue
            samples.append(Sample(name, path, [label], header.levels, label))
            sizes.append(header.size(self.ignore_exif))
        return samples, sizes


def _scale(
    sizes: Sequence[tuple[int, int]], least: int, most: int, long_side: int | None
) -> tuple[int, int]:
    """In the pictures' own proportions, so that nothing is cropped off in validation."""
    width, height = np.median(sizes, axis=0).tolist()
    side = math.sqrt(width * height)
    zoom = long_side / max(width, height) if long_side else min(max(side, least), most) / side
    step = 1 if long_side else 16
    return max(32, step * round(width * zoom / step)), max(32, step * round(height * zoom / step))


def _pipelines(aspect: float, flips: bool) -> list[list[dict[str, Any]]]:
    picture, pack = dict(type="LoadImageFromFile"), dict(type="PackInputs")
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
    return [[picture, crop, *flip, pack], [picture, resize, pack]]
