"""Plans a segmentor for a user's images and masks: ``init semantic``."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...data.classes import parse_class_names
from ...data.layout import validation_split
from ...data.validation import raise_errors
from ...data.validation_cache import validation_cache
from ...engine.config import Variable
from ...errors import ConfigError, DataError
from ...fileio import PathLike
from ...seg import reader
from ...seg.label_maps import IGNORE, Encoding, read_labels
from ...seg.pairing import split_folders
from .data_rules import (
    Sample,
    choose_flip,
    factor_that_keeps_detail,
    lost_classes,
    plan_holdouts,
    plan_white,
    relative_to_common_root,
    split_notes,
    thin_region_fractions,
    typical_size,
)
from .plan import Plan, Setup, absolute

# If no classes are named, more values than this probably come from smoothed edges or object ids.
_MAX_UNNAMED_CLASSES = 20
# How many masks are searched for thin regions, per class and in total.
_MASKS_PER_CLASS, _MAX_MASKS = 3, 24


class _Splits(NamedTuple):
    train: reader.MaskSet
    val: reader.MaskSet
    classes: list[str]
    options: list[dict[str, Any]]  # The training and the validation dataset's settings.


@dataclass(frozen=True, kw_only=True)
class SegmentationData:
    """Folders of images and masks, for ``init_config``.

    Attributes:
        data: A folder with images and masks folders, alone or for each split.
        train_images: The training images' folder, instead of ``data``.
        train_masks: Their masks' folder.
        val_images: The validation images. By default, a fraction of the training set is held out.
        val_masks: Their masks.
        classes: The names in label order, the background included. By default they are numbered.

    docs/data.md explains the remaining options, which say how to read the files.
    """

    data: PathLike | None = None
    train_images: PathLike | None = None
    train_masks: PathLike | None = None
    val_images: PathLike | None = None
    val_masks: PathLike | None = None
    classes: Sequence[str] | None = None
    values: Sequence[int] | None = None
    colours: Sequence[Sequence[int]] | None = None
    reduce_zero_label: bool = False
    ignored: Sequence[Any] | None = None
    ignore_exif: bool = False
    skip_bad: bool = False

    def plan(self, setup: Setup) -> Plan:
        paths, notes = self._folders()
        is_held_out = len(paths) == 2
        train, val, classes, options = self._read(paths, setup.seed)
        samples = _samples(train), _samples(val)
        white, white_notes = plan_white(*samples)

        neck_width, head_width, batch_size, lr = _capacity(setup)
        scale, is_tiled, detail_notes = _scale(train, classes, setup)
        crop = int(np.clip(scale[1] // 32 * 32, 64, 256 if setup.on_cpu else 512))
        # Sliding-window inference matches the training crops, and bounds the memory.
        tiles = dict(mode="slide", crop_size=Variable("crop"), stride=(crop * 7 // 8,) * 2)
        flip, flip_choice = choose_flip(classes, setup.flip)
        root, relative = relative_to_common_root(*(paths + paths if is_held_out else paths))
        training, validation = (
            dict(
                type="CheckedSegDataset",
                data_root=Variable("data_root"),
                data_prefix=dict(img_path=relative[2 * i], seg_map_path=relative[2 * i + 1]),
                metainfo=dict(classes=Variable("classes")),
                **options[i],
                **white,
                pipeline=pipeline,
            )
            for i, pipeline in enumerate(_pipelines(setup.is_fine_tuning, flip, is_tiled))
        )
        return Plan(
            title="Semantic FPN",
            base=("mmseg", "fpn_r50", "seg"),
            data_root=root,
            classes=classes,
            sizes=dict(scale=scale, crop=(crop, crop)),
            model=dict(
                pretrained=None,
                data_preprocessor=dict(size=Variable("crop")),
                backbone=dict(_delete_=True, type="SCFormer", arch=setup.arch),
                neck=dict(in_channels=setup.widths, out_channels=neck_width),
                decode_head=dict(
                    num_classes=Variable("len(classes)"),
                    in_channels=[neck_width] * 4,
                    channels=head_width,
                    loss_decode=dict(_delete_=True, type="CrossEntropyWithDice"),
                ),
                **(dict(test_cfg=tiles) if is_tiled else {}),
            ),
            class_layers={"decode_head.conv_seg": 1},
            datasets=(training, validation),
            num_images=(len(train.pairs), len(val.pairs)),
            data_comment="In the masks, 255 means 'ignore' unless `values` lists it.",
            evaluator=dict(type="IoUMetric", iou_metrics=["mIoU"]),
            metric="mIoU",
            batch_size=batch_size,
            lr=lr,
            # A higher value suits street scenes, but causes forgetting on 100 mixed photos.
            backbone_lr_mult=0.2,
            # On a CPU, orthogonalising every matrix would take nearly half of each step.
            muon_period=4 if setup.on_cpu else 1,
            choices=[
                f"images fitted into {scale[0]}x{scale[1]}, and cropped to {crop}x{crop} in "
                "training",
                flip_choice,
            ],
            notes=[
                *dict.fromkeys(train.issues.notes + val.issues.notes),
                *notes,
                *split_notes(classes, *samples, is_held_out),
                *white_notes,
                *detail_notes,
            ],
        )

    def _folders(self) -> tuple[list[str], list[str]]:
        """Return the image and mask folders for training, then any for validation, and notes."""
        named = [self.train_images, self.train_masks, self.val_images, self.val_masks]
        if self.data is not None and not any(named):
            found = split_folders(Path(absolute(self.data)))
            val_split, notes = validation_split(found)
            return list(map(str, found["train"] + (found[val_split] if val_split else ()))), notes
        if self.data is not None or not all(named[:2]):
            raise ConfigError("Give either --data, or --train-images and --train-masks.")
        if (self.val_images is None) != (self.val_masks is None):
            raise ConfigError("Give both --val-images and --val-masks, or neither.")
        return [absolute(path) for path in named if path is not None], []

    def _read(self, paths: list[str], seed: int) -> _Splits:
        ignored = list(self.ignored or ())
        sources = [
            reader.MaskSource(images, masks, self.ignore_exif, self.skip_bad)
            for images, masks in zip(paths[::2], paths[1::2], strict=True)
        ]
        names = parse_class_names(self.classes) if self.classes is not None else None
        num_classes = len(names or self.values or self.colours or ())
        given = None
        if num_classes:
            given = Encoding(
                num_classes, self.values, self.colours, self.reduce_zero_label, ignored
            )
        scans = []
        for source in sources:
            with validation_cache(source.images, source.masks):
                scans.append(
                    reader.scan_folders(source, given if self.colours else None, decode=True)
                )
        encoding = given or _guess_encoding(scans, self.reduce_zero_label, ignored)
        encoding = reader.resolve_encoding(encoding, *scans)
        reader.check_ignored(encoding, *scans)
        holdouts: list[dict[str, Any]] = [{}, {}]
        if len(sources) == 1:
            whole = reader.apply_encoding(scans[0], encoding, sources[0])
            reader.require_two_classes(whole)
            raise_errors(whole.issues)
            holdouts = [dict(holdout=part) for part in plan_holdouts(_samples(whole), seed)]
            scans = [replace(scans[0], pairs=whole.pairs)] * 2
            sources = sources * 2
        train, val = (
            reader.apply_encoding(scan, encoding, replace(source, **holdout))
            for scan, source, holdout in zip(scans, sources, holdouts, strict=True)
        )
        reader.require_two_classes(train)
        raise_errors(train.issues, val.issues)

        # If 255 occurs, write out even the default values, so that both splits read it alike.
        has_255 = any(IGNORE in scan.stored_values for scan in scans)
        is_explicit = has_255 and not (encoding.colours or encoding.reduce_zero_label)
        options = dict(
            values=encoding.class_values if encoding.values or is_explicit else [],
            colours=[list(colour) for colour in encoding.colours or []],
            reduce_zero_label=self.reduce_zero_label,
            ignore_exif=self.ignore_exif,
            skip_bad=self.skip_bad,
            ignored=ignored,
        )
        shared = {name: value for name, value in options.items() if value}
        classes = names or _numbered_classes(encoding)
        return _Splits(train, val, classes, [shared | holdout for holdout in holdouts])


def _samples(masks: reader.MaskSet) -> list[Sample]:
    return [
        Sample(p.name, str(p.image), np.flatnonzero(masks.pixels[p.name]).tolist(), p.levels)
        for p in masks.pairs
    ]


def _scale(
    train: reader.MaskSet, classes: list[str], setup: Setup
) -> tuple[tuple[int, int], bool, list[str]]:
    """Return the scale, whether it was raised to keep thin regions, and notes on those regions."""
    long, short = typical_size([pair.size for pair in train.pairs])
    if setup.size:
        initial_factor = setup.size / long
    else:
        initial_factor = min(max(1, 128 / long), setup.max_side / long)

    @cache
    def load_maps() -> list[tuple[np.ndarray, float]]:
        chosen: list[tuple[np.ndarray, float]] = []
        seen = np.zeros(len(classes), int)
        for pair in train.pairs:
            is_present = train.pixels[pair.name] > 0
            if len(chosen) < _MAX_MASKS and (is_present & (seen < _MASKS_PER_CLASS)).any():
                chosen.append((read_labels(pair.mask, train.encoding), long / max(pair.size)))
                seen += is_present
        return chosen

    lost = thin_region_fractions(load_maps, len(classes))
    factor = initial_factor if setup.size else factor_that_keeps_detail(lost, initial_factor, long)
    notes = []
    if factor > initial_factor:
        notes.append(
            f"Scaled to {long * initial_factor:.0f} pixels, thin regions of "
            f"{lost_classes(lost, initial_factor, classes)} would vanish. So images keep "
            f"{long * factor:.0f} pixels, and are processed in crops. That is slower; --size "
            "overrides it."
        )
    names = lost_classes(lost, factor, classes) if factor < 1 else ""
    if names:
        notes.append(
            f"At this scale much of {names} is about one pixel thick, and may vanish. Raise "
            "--size, or cut the images into tiles."
        )
    return (round(long * factor), max(1, round(short * factor))), factor > initial_factor, notes


def _capacity(setup: Setup) -> tuple[int, int, int, float]:
    """Return the neck's width, the head's width, the batch size and the learning rate."""
    wide_neck, wide_lr = 256, 5e-4
    if not setup.on_cpu:
        neck, head, batch_size, lr = wide_neck, 128, 8, wide_lr
    elif setup.is_fine_tuning:  # More steps with smaller batches learn more in the same time.
        neck, head, batch_size, lr = 64, 64, 2, 3e-3
    else:
        neck, head, batch_size, lr = 64, 64, 4, 2e-3
    source_neck = setup.source_width("neck.fpn_convs.0.conv")
    source_head = setup.source_width("decode_head.scale_heads.0.0.conv")
    if source_neck and source_head:  # The source's weights would not fit other widths.
        neck, head = source_neck, source_head
    return neck, head, batch_size, wide_lr if neck >= wide_neck else lr


def _guess_encoding(
    scans: list[reader.Scan], reduce_zero_label: bool, ignored: list[Any]
) -> Encoding:
    """Return an encoding with one class for each value in the masks."""
    stored = sorted(
        {value for scan in scans for value in scan.stored_values if value not in ignored}
    )
    labels = [value for value in stored if value != IGNORE]
    if len(labels) > _MAX_UNNAMED_CLASSES:
        raise DataError(
            f"The masks hold {len(stored)} different values, up to {stored[-1]}. If each is a "
            "class, name them with --classes. Otherwise export masks with one value per class, "
            "without smoothed edges."
        )
    if reduce_zero_label or max(labels, default=0) < _MAX_UNNAMED_CLASSES:
        values = range(int(reduce_zero_label), max(labels, default=0) + 1)
        count = sum(value not in ignored for value in values)
        return Encoding(max(2, count), reduce_zero_label=reduce_zero_label, ignored=ignored)
    if IGNORE in stored:  # The values are shades of grey, so 255 may well be a class.
        scans[0].issues.add(reader.UNCLEAR_255, f"values {stored}")
    labels = labels if len(labels) > 1 else [0, *labels]
    return Encoding(len(labels), values=labels, ignored=ignored)


def _numbered_classes(encoding: Encoding) -> list[str]:
    if encoding.num_classes == 2 and not encoding.reduce_zero_label and 0 not in encoding.ignored:
        return ["background", "foreground"]
    return [f"class_{value}" for value in encoding.class_values]


def _pipelines(jitter_colour: bool, flip: bool, is_tiled: bool) -> list[list[dict[str, Any]]]:
    load_image = dict(type="LoadImageFromFile")
    load_labels = dict(type="LoadAnnotations")
    pack = dict(type="PackSegInputs")
    scale = Variable("scale")
    augmentation: list[dict[str, Any]] = [
        dict(
            type="RandomResize",
            scale=scale,
            ratio_range=(0.75, 1.5),
            keep_ratio=True,
            resize_type="CentredResize",
        ),
        dict(
            type="RandomCrop",
            crop_size=Variable("crop"),
            cat_max_ratio=0.999 if is_tiled else 0.99,
        ),
    ]
    if flip:
        augmentation.append(dict(type="RandomFlip", prob=0.5))
    if jitter_colour:
        ranges = dict(contrast_range=(0.75, 1.25), saturation_range=(0.75, 1.25), hue_delta=3)
        augmentation.append(dict(type="PhotoMetricDistortion", **ranges))
    resize = dict(type="Resize", scale=scale, keep_ratio=True)
    return [[load_image, load_labels, *augmentation, pack], [load_image, resize, load_labels, pack]]
