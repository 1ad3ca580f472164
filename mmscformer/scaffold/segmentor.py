"""Drafts a segmentor for a user's pictures and masks: ``init semantic``."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..config.writing import Variable
from ..data.classes import checked_classes
from ..data.findings import raise_errors
from ..errors import ConfigError, DataError
from ..files import PathLike
from ..seg import reader
from ..seg.label_maps import IGNORE, Encoding
from . import planning
from .draft import Draft, Request
from .earlier import rate_for, width_of


class _Capacity(NamedTuple):
    largest_crop: int
    neck_width: int
    head_width: int
    batch: int
    lr: float


_CAPACITIES = {"cpu": _Capacity(256, 64, 64, 4, 2e-3), "cuda": _Capacity(512, 256, 128, 8, 5e-4)}
_FINE_TUNING_ON_A_CPU = _CAPACITIES["cpu"]._replace(batch=2, lr=3e-3)  # For more steps.
# More values than this, unnamed, are more likely smoothed edges or object numbers than classes.
_MOST_UNNAMED_CLASSES = 20


class _Splits(NamedTuple):
    train: reader.Masks
    val: reader.Masks
    classes: list[str]
    options: list[dict[str, Any]]  # Of each one's data set.


@dataclass(frozen=True, kw_only=True)
class SegmentationData:
    """Folders of pictures and masks, for ``init_config``.

    Attributes:
        train_images: The training pictures' folder.
        train_masks: Their masks' folder.
        val_images: The validation pictures. Without them, a share of the training set is held out.
        val_masks: Their masks.
        classes: The names in label order, the background included. By default they are numbered.

    The others settle ambiguous files: see docs/data.md.
    """

    train_images: PathLike
    train_masks: PathLike
    val_images: PathLike | None = None
    val_masks: PathLike | None = None
    classes: Sequence[str] | None = None
    values: Sequence[int] | None = None
    colours: Sequence[Sequence[int]] | None = None
    reduce_zero_label: bool = False
    ignore_exif: bool = False
    skip_bad: bool = False

    def draft(self, request: Request) -> Draft:
        if (self.val_images is None) != (self.val_masks is None):
            raise ConfigError("Give both --val-images and --val-masks, or neither.")
        folders = [self.train_images, self.train_masks]
        folders += [self.val_images or self.train_images, self.val_masks or self.train_masks]
        paths = [planning.absolute(each) for each in folders]
        train, val, classes, options = self._read(paths, request.seed)

        capacity = _capacity(request)
        long, short = planning.typical_size([pair.size for pair in train.pairs])
        zoom = min(max(1, 128 / long), request.budget.long_side / long)
        zoom = request.size / long if request.size else zoom
        scale = (round(long * zoom), max(1, round(short * zoom)))
        crop = int(np.clip(scale[1] // 32 * 32, 64, capacity.largest_crop))
        root, below = planning.under_one_root(*paths)
        training, validation = (
            dict(
                type="CheckedSegDataset",
                data_root=Variable("data_root"),
                data_prefix=dict(img_path=below[2 * i], seg_map_path=below[2 * i + 1]),
                metainfo=dict(classes=Variable("classes")),
                **options[i],
                pipeline=pipeline,
            )
            for i, pipeline in enumerate(_pipelines(request.is_fine_tuning))
        )
        return Draft(
            title="Semantic FPN",
            base=("mmseg", "fpn_r50", "seg"),
            data_root=root,
            classes=classes,
            sizes=dict(scale=scale, crop=(crop, crop)),
            model=dict(
                pretrained=None,
                data_preprocessor=dict(size=Variable("crop")),
                backbone=dict(_delete_=True, type="SCFormer", arch=request.arch),
                neck=dict(in_channels=request.widths, out_channels=capacity.neck_width),
                decode_head=dict(
                    num_classes=Variable("len(classes)"),
                    in_channels=[capacity.neck_width] * 4,
                    channels=capacity.head_width,
                ),
            ),
            class_layers={"decode_head.conv_seg": 1},
            datasets=(training, validation),
            pictures=(len(train.pairs), len(val.pairs)),
            trained_pictures=len(train.pairs),
            is_held_out=self.val_images is None,
            data_comment="In the masks, 255 means 'ignore' unless `values` lists it.",
            evaluator=dict(type="IoUMetric", iou_metrics=["mIoU"]),
            metric="mIoU",
            batch=capacity.batch,
            lr=capacity.lr,
            choices=[
                f"pictures fitted into {scale[0]}x{scale[1]}, and cropped to {crop}x{crop} in "
                "training"
            ],
            notes=list(dict.fromkeys(train.findings.notes + val.findings.notes)),
        )

    def _read(self, paths: list[str], seed: int) -> _Splits:
        reading = self.ignore_exif, self.skip_bad
        sources = [reader.MaskSource(paths[i], paths[i + 1], *reading) for i in (0, 2)]
        names = checked_classes(self.classes) if self.classes is not None else None
        given = (
            Encoding(len(known), self.values, self.colours, self.reduce_zero_label)
            if (known := names or self.values or self.colours)
            else None
        )
        scans = [
            reader.scan_folders(source, given if self.colours else None)
            for source in sources[: 1 if self.val_images is None else 2]
        ]
        encoding = given or _guess_encoding(scans, self.reduce_zero_label)
        encoding = reader.settle_encoding(encoding, *scans)
        holdouts: list[dict[str, Any]] = [{}, {}]
        if self.val_images is None:
            whole = reader.apply_encoding(scans[0], encoding, sources[0])
            raise_errors(whole.findings)
            holdouts = [dict(holdout=part) for part in planning.holdouts(len(whole.pairs), seed)]
            scans = [replace(scans[0], pairs=whole.pairs)] * 2
        train, val = (
            reader.apply_encoding(scan, encoding, replace(source, **holdout))
            for scan, source, holdout in zip(scans, sources, holdouts, strict=True)
        )
        reader.require_two_classes(train)
        raise_errors(train.findings, val.findings)

        # Written out even where it is the default, so that the splits cannot read 255 differently.
        has_255 = any(IGNORE in scan.stored_values for scan in scans)
        is_spelt_out = has_255 and not (encoding.colours or encoding.reduce_zero_label)
        options = dict(
            values=list(encoding.values or range(encoding.num_classes if is_spelt_out else 0)),
            colours=[list(colour) for colour in encoding.colours or []],
            reduce_zero_label=self.reduce_zero_label,
            ignore_exif=self.ignore_exif,
            skip_bad=self.skip_bad,
            **planning.white_setting([str(pair.picture) for pair in train.pairs]),
        )
        shared = {name: value for name, value in options.items() if value}
        classes = names or _numbered_classes(encoding)
        return _Splits(train, val, classes, [shared | holdout for holdout in holdouts])


def _capacity(request: Request) -> _Capacity:
    """An earlier Semantic FPN's widths, without which its weights would not fit."""
    capacity, wide = _CAPACITIES[request.budget.device], _CAPACITIES["cuda"]
    if request.is_fine_tuning and request.budget.device == "cpu":
        capacity = _FINE_TUNING_ON_A_CPU
    if request.earlier is None:
        return capacity
    neck = width_of(request.earlier, "neck.fpn_convs.0.conv")
    head = width_of(request.earlier, "decode_head.scale_heads.0.0.conv")
    if not (neck and head):
        return capacity
    lr = rate_for(neck, capacity, wide)
    return capacity._replace(neck_width=neck, head_width=head, lr=lr)


def _guess_encoding(scans: list[reader.Folders], reduce_zero_label: bool) -> Encoding:
    """One class for each value that the masks hold."""
    stored = sorted({value for scan in scans for value in scan.stored_values})
    labels = [value for value in stored if value != IGNORE]
    if len(labels) > _MOST_UNNAMED_CLASSES:
        raise DataError(
            f"The masks hold {len(stored)} different values, up to {stored[-1]}. If each is a "
            "class, name them with --classes. Otherwise export masks of one value a class, without "
            "smoothed edges."
        )
    if reduce_zero_label or max(labels, default=0) < _MOST_UNNAMED_CLASSES:
        count = max(labels, default=0) + (not reduce_zero_label)
        return Encoding(max(2, count), reduce_zero_label=reduce_zero_label)
    if IGNORE in stored:  # Shades of grey, whose white is as likely a class as not.
        scans[0].findings.add(reader.UNCLEAR_255, f"values {stored}")
    labels = labels if len(labels) > 1 else [0, *labels]
    return Encoding(len(labels), values=labels)


def _numbered_classes(encoding: Encoding) -> list[str]:
    if encoding.num_classes == 2 and not encoding.reduce_zero_label:
        return ["background", "foreground"]
    first = int(encoding.reduce_zero_label)
    return [
        f"class_{value}" for value in encoding.values or range(first, first + encoding.num_classes)
    ]


def _pipelines(varies_colour: bool) -> list[list[dict[str, Any]]]:
    picture, labels, pack = (
        dict(type=name) for name in ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs")
    )
    scale = Variable("scale")
    augmentation: list[dict[str, Any]] = [
        dict(
            type="RandomResize",
            scale=scale,
            ratio_range=(0.75, 1.5),
            keep_ratio=True,
            resize_type="CentredResize",
        ),
        dict(type="RandomCrop", crop_size=Variable("crop"), cat_max_ratio=0.99),
        dict(type="RandomFlip", prob=0.5),
    ]
    if varies_colour:
        ranges = dict(contrast_range=(0.75, 1.25), saturation_range=(0.75, 1.25), hue_delta=3)
        augmentation.append(dict(type="PhotoMetricDistortion", **ranges))
    resize = dict(type="Resize", scale=scale, keep_ratio=True)
    return [[picture, labels, *augmentation, pack], [picture, resize, labels, pack]]
