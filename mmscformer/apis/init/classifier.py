"""Plans a classifier for a user's class folders: ``init classes``."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...data.class_labels import class_names_in, find_class_splits, read_classes
from ...data.source import DatasetSource
from ...data.tree import list_folder
from ...engine.config import Variable
from ...errors import DataError
from ...fileio import PathLike
from ...text import normalize_name
from .datasets import ReadSplit, plan_datasets, reading_options, training_sources
from .plan import Plan, Setup, absolute
from .stray_masks import check_for_masks
from .validation_split import Sample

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
        columns: The titles of a CSV file's columns, by role, such as ``{"class": "breed"}``.
    """

    data: PathLike
    classes: Sequence[str] | None = None
    columns: Mapping[str, str] | None = None
    ignore_exif: bool = False
    skip_bad: bool = False

    def plan(self, setup: Setup) -> Plan:
        found = find_class_splits(Path(absolute(self.data)), **reading_options(self))
        sources = training_sources(found, self.data)
        classes = list(sources[0].classes or _classes_with_images(sources[0], setup))
        splits = []
        sizes = []
        for source in sources:
            with source.cached_checks():
                images, issues = read_classes(replace(source, classes=classes), decode=True)
            samples = []
            for name, path, label, header in images:
                assert header is not None
                samples.append(Sample(name, path, [label], header.levels, label))
                if source is sources[0]:
                    sizes.append(header.size(self.ignore_exif))
            check_for_masks(images, issues)
            splits.append(ReadSplit(source, samples, issues))
        datasets = plan_datasets(splits, found, classes, setup)
        train, val = datasets.train, datasets.val

        min_side, max_side, max_batch_size, lr = _SETTINGS_BY_DEVICE[setup.device]
        width, height = _scale(sizes, min_side, max_side, setup.size)
        pipelines = _pipelines(width / height, datasets.flip)
        return Plan(
            title="A classifier",
            base=("mmpretrain", "resnet18", "cls"),
            data_root=datasets.data_root,
            classes=classes,
            sizes=dict(scale=(width, height)),
            size_comment="Images are resized to `scale`: (width, height).",
            model=_model(setup),
            class_layers={"head.fc": 1},
            datasets=datasets.configs("CheckedClassFolders", pipelines),
            num_images=(len(train), len(val)),
            data_comment="An image's label is the name of its folder, unless a CSV file gives it.",
            evaluator=dict(type="Accuracy", topk=(1,)),
            metric="accuracy/top1",
            batch_size=int(np.clip(len(train) // 4, 2, max_batch_size)),
            lr=lr,
            choices=[f"images resized to {width}x{height}", datasets.flip_choice],
            notes=datasets.notes,
        )


def _model(setup: Setup) -> dict[str, Any]:
    """Return the changes to mmpretrain's ResNet-18 classifier."""
    stages = _pooled_stages(setup)
    model: dict[str, Any] = dict(
        data_preprocessor=_NORMALISATION,
        backbone=dict(_delete_=True, type="SCFormer", arch=setup.arch, out_indices=stages),
        head=dict(
            num_classes=Variable("len(classes)"),
            in_channels=sum(setup.widths[stage] for stage in stages),
            loss=dict(_delete_=True, type="LabelSmoothLoss", label_smooth_val=0.1, mode="original"),
            topk=(1,),
        ),
    )
    if len(stages) > 1:
        model["neck"] = dict(type="ConcatenatedPooling")
    if setup.is_fine_tuning:  # A random head would send noise into the pre-trained backbone.
        model["head"]["init_cfg"] = dict(type="Constant", layer="Linear", val=0.0)
    return model


def _pooled_stages(setup: Setup) -> tuple[int, ...]:
    """Return the stages whose feature maps the head reads."""
    if setup.source:  # Its head has to fit.
        head = setup.source.state.get("head.fc.weight")
        reads_two = head is not None and head.shape[1:] == (sum(setup.widths[2:]),)
    else:
        # A pre-trained last stage has dropped details that ImageNet's classes do not need.
        reads_two = setup.is_fine_tuning
    return (2, 3) if reads_two else (3,)


def _classes_with_images(source: DatasetSource, setup: Setup) -> list[str]:
    folder = Path(source.labels)
    names = class_names_in(source)
    if not source.split:
        with_images = {image.partition("/")[0] for image in list_folder(folder).images}
        names = [name for name in names if name in with_images]
    classes = setup.class_order(list(dict.fromkeys(map(normalize_name, names))))
    if len(classes) == 1:
        raise DataError(
            f"{folder} holds only one class, {classes[0]!r}. Give the folder that holds one "
            "folder per class."
        )
    return classes


def _scale(
    sizes: Sequence[tuple[int, int]], min_side: int, max_side: int, long_side: int | None
) -> tuple[int, int]:
    """Return the input's (width, height), in the images' aspect ratio so that none is cropped."""
    # Of mixed sizes, the median width beside the median height may be a shape that no image has.
    aspect = math.exp(np.median([math.log(width / height) for width, height in sizes]))
    side = math.sqrt(np.median([width * height for width, height in sizes]))
    width, height = side * math.sqrt(aspect), side / math.sqrt(aspect)
    if long_side:
        factor, step = long_side / max(width, height), 1
    else:
        factor, step = min(max(side, min_side), max_side) / side, 16
    width, height = (max(32, step * round(side * factor / step)) for side in (width, height))
    return width, height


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
