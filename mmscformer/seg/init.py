"""Writes a segmentor's config for a user's pictures and masks: ``init semantic``."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backbones import SCFORMER_VARIANTS
from ..backbones.archs import resolve_arch
from ..data import planning
from ..data.classes import checked_classes
from ..data.config_text import Variable, check_target, write_config
from ..data.findings import raise_errors
from ..data.planning import NewConfig
from ..errors import ConfigError, DataError
from ..paths import PathLike
from . import reader
from .label_maps import IGNORE, Encoding

# By device: the largest crop, the neck's and the head's width, the batch, the learning rate.
_CAPACITIES = {"cpu": (256, 64, 64, 4, 2e-3), "cuda": (512, 256, 128, 8, 5e-4)}
# More values than this, unnamed, are more likely smoothed edges or object numbers than classes.
_MOST_UNNAMED_CLASSES = 20


def init_segmentor(
    output: PathLike,
    *,
    train_images: PathLike,
    train_masks: PathLike,
    val_images: PathLike | None = None,
    val_masks: PathLike | None = None,
    arch: str = "s",
    classes: Sequence[str] | None = None,
    device: str | None = None,
    seed: int = 0,
    force: bool = False,
    values: Sequence[int] | None = None,
    colours: Sequence[Sequence[int]] | None = None,
    reduce_zero_label: bool = False,
    ignore_exif: bool = False,
    skip_bad: bool = False,
) -> NewConfig:
    """Read folders of pictures and masks, and write a config that suits them and one device.

    Args:
        output: The config to write.
        train_images: The training pictures' folder.
        train_masks: Their masks' folder.
        val_images: The validation pictures. Without them, a share of the training set is held out.
        val_masks: Their masks.
        arch: The SCFormer variant.
        classes: The names in label order, the background included. By default they are numbered.
        device: Plan for 'cpu' or 'cuda', by default whichever this machine has.
        seed: For the held-out share and for training.
        force: Replace ``output`` if it exists.

    The remaining options settle ambiguous files: see docs/data.md.

    Raises:
        DataError: With every problem in the files.
    """
    path, budget = check_target(output, force), planning.budget_for(device)
    widths = list(resolve_arch(arch, SCFORMER_VARIANTS, "SCFormer").channels)
    if (val_images is None) != (val_masks is None):
        raise ConfigError("Give both --val-images and --val-masks, or neither.")
    folders = [train_images, train_masks, val_images or train_images, val_masks or train_masks]
    paths = [planning.absolute(each) for each in folders]
    sources = [reader.MaskSource(paths[i], paths[i + 1], ignore_exif, skip_bad) for i in (0, 2)]
    names = checked_classes(classes) if classes is not None else None
    given = (
        Encoding(len(known), values, colours, reduce_zero_label)
        if (known := names or values or colours)
        else None
    )
    scans = [
        reader.scan_folders(source, given if colours else None)
        for source in sources[: 1 if val_images is None else 2]
    ]
    encoding = reader.settle_encoding(given or _guess_encoding(scans, reduce_zero_label), *scans)
    names = names or _numbered_classes(encoding)
    holdouts: list[dict[str, Any]] = [{}, {}]
    if val_images is None:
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

    largest_crop, neck_width, head_width, batch, lr = _CAPACITIES[budget.device]
    long, short = planning.typical_size([pair.size for pair in train.pairs])
    zoom = min(max(1, 128 / long), budget.long_side / long)
    scale = (round(long * zoom), max(1, round(short * zoom)))
    crop = int(np.clip(scale[1] // 32 * 32, 64, largest_crop))
    steps = planning.training_length(len(train.pairs), batch, budget)

    # Written out even where it is the default, so that the splits cannot read 255 differently.
    has_255 = any(IGNORE in scan.stored_values for scan in scans)
    is_spelt_out = has_255 and not (encoding.colours or encoding.reduce_zero_label)
    options = dict(
        values=list(encoding.values or range(encoding.num_classes if is_spelt_out else 0)),
        colours=[list(colour) for colour in encoding.colours or []],
        reduce_zero_label=reduce_zero_label,
        ignore_exif=ignore_exif,
        skip_bad=skip_bad,
        **planning.white_setting([str(pair.picture) for pair in train.pairs]),
    )
    root, below = planning.under_one_root(*paths)
    training, validation = (
        dict(
            type="CheckedSegDataset",
            data_root=Variable("data_root"),
            data_prefix=dict(img_path=below[2 * i], seg_map_path=below[2 * i + 1]),
            metainfo=dict(classes=Variable("classes")),
            **{name: value for name, value in options.items() if value},
            **holdouts[i],
            pipeline=pipeline,
        )
        for i, pipeline in enumerate(_pipelines())
    )
    device_name = planning.DEVICE_NAMES[budget.device]
    write_config(
        path,
        {
            planning.OPENING_COMMENT: planning.opening_settings("mmseg", "fpn_r50", "seg", seed),
            "Pictures are fitted into `scale`: (long side, short side), then cropped.": dict(
                data_root=root, classes=names, scale=scale, crop=(crop, crop)
            ),
            f"Sized for one {device_name}.": dict(
                model=dict(
                    pretrained=None,
                    data_preprocessor=dict(size=Variable("crop")),
                    backbone=dict(_delete_=True, type="SCFormer", arch=arch.lower()),
                    neck=dict(in_channels=widths, out_channels=neck_width),
                    decode_head=dict(
                        num_classes=Variable("len(classes)"),
                        in_channels=[neck_width] * 4,
                        channels=head_width,
                    ),
                )
            ),
            "In the masks, 255 means 'ignore' unless `values` lists it.": dict(
                **planning.loaders(training, validation, batch, budget),
                test_dataloader=Variable("val_dataloader"),
                val_evaluator=dict(type="IoUMetric", iou_metrics=["mIoU"]),
                test_evaluator=Variable("val_evaluator"),
            ),
            planning.SCHEDULE_COMMENT: planning.schedule_settings(steps, lr, "mIoU", budget),
        },
    )
    choices = [
        f"Semantic FPN on SCFormer-{arch.upper()}, for one {device_name}",
        *planning.describe_data(names, len(train.pairs), len(val.pairs), val_images is None),
        f"pictures fitted into {scale[0]}x{scale[1]}, and cropped to {crop}x{crop} in training",
        f"{steps:,} steps of {batch} pictures",
    ]
    return NewConfig(path, choices, list(dict.fromkeys(train.findings.notes + val.findings.notes)))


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


def _pipelines() -> list[list[dict[str, Any]]]:
    picture, labels, pack = (
        dict(type=name) for name in ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs")
    )
    scale = Variable("scale")
    augmentation: list[dict[str, Any]] = [
        dict(type="RandomResize", scale=scale, ratio_range=(0.75, 1.5), keep_ratio=True),
        dict(type="RandomCrop", crop_size=Variable("crop"), cat_max_ratio=0.99),
        dict(type="RandomFlip", prob=0.5),
    ]
    resize = dict(type="Resize", scale=scale, keep_ratio=True)
    return [[picture, labels, *augmentation, pack], [picture, resize, labels, pack]]
