"""Writes a detector's config for a user's COCO files: ``init instance`` and ``init boxes``."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..backbones import SCFORMER_VARIANTS
from ..backbones.archs import resolve_arch
from ..data import planning
from ..data.classes import checked_classes
from ..data.config_text import Variable, check_target, write_config
from ..data.findings import raise_errors
from ..data.planning import NewConfig
from ..errors import ConfigError, DataError
from ..paths import PathLike
from .coco_reader import Coco, CocoSource, held_out_part, read_coco, require_objects
from .plan import model_settings, plan_detector


def init_detector(
    output: PathLike,
    *,
    train_ann: PathLike,
    train_images: PathLike,
    val_ann: PathLike | None = None,
    val_images: PathLike | None = None,
    masks: bool = True,
    arch: str = "s",
    classes: Sequence[str] | None = None,
    device: str | None = None,
    seed: int = 0,
    force: bool = False,
    boxes_from_masks: bool = False,
    crowd_as_objects: bool = False,
    ignore_exif: bool = False,
    skip_other_classes: bool = False,
    skip_bad: bool = False,
) -> NewConfig:
    """Read COCO files, and write a config that suits them and one device.

    Args:
        output: The config to write.
        train_ann: The training set's COCO file.
        train_images: Its pictures' folder.
        val_ann: The validation set's file. Without it, a share of the training set is held out.
        val_images: Its pictures' folder, by default ``train_images``.
        masks: Mask R-CNN, or with False Faster R-CNN.
        arch: The SCFormer variant.
        classes: The classes in label order, by default the training file's categories.
        device: Plan for 'cpu' or 'cuda', by default whichever this machine has.
        seed: For the held-out share and for training.
        force: Replace ``output`` if it exists.

    The remaining options settle ambiguous files: see docs/data.md.

    Raises:
        DataError: With every problem in the files.
    """
    path, budget = check_target(output, force), planning.budget_for(device)
    widths = list(resolve_arch(arch, SCFORMER_VARIANTS, "SCFormer").channels)
    if val_images is not None and val_ann is None:
        raise ConfigError("--val-images needs --val-ann.")
    options: dict[str, Any] = dict(
        boxes_from_masks=boxes_from_masks,
        crowd_as_objects=crowd_as_objects,
        ignore_exif=ignore_exif,
        skip_other_classes=skip_other_classes,
        skip_bad=skip_bad,
    )
    files = [train_ann, train_images, val_ann or train_ann, val_images or train_images]
    paths = [planning.absolute(each) for each in files]
    source = CocoSource(paths[0], paths[1], classes and checked_classes(classes), masks, **options)
    train = read_coco(source)
    require_objects(train)
    holdouts: list[dict[str, Any]] = [{}, {}]
    if val_ann is None:
        raise_errors(train.findings)
        parts = planning.holdouts(sum(bool(each.objects) for each in train.pictures), seed)
        holdouts = [dict(holdout=part) for part in parts]
        train, val = (
            train._replace(pictures=held_out_part(train.pictures, part)) for part in parts
        )
    else:
        val = read_coco(
            replace(source, ann_file=paths[2], images=paths[3], classes=train.classes or None)
        )
        require_objects(val)
        raise_errors(train.findings, val.findings)
        if val_images is None and paths[0] != paths[2]:
            _refuse_shared_pictures(train, val)

    plan = plan_detector(train.pictures, val.pictures, budget)
    shared = {name: True for name, is_set in options.items() if is_set} | planning.white_setting(
        [picture.path for picture in train.pictures]
    )
    root, (train_file, train_folder, val_file, val_folder) = planning.under_one_root(*paths)
    loading = dict(type="LoadImageFromFile")
    labels = dict(type="LoadAnnotations", with_bbox=True, with_mask=masks)
    resize = dict(type="Resize", scale=Variable("scale"), keep_ratio=True)
    pack = dict(type="PackDetInputs")

    def dataset(file: str, folder: str, **more: Any) -> dict[str, Any]:
        return dict(
            type="CheckedCocoDataset",
            data_root=Variable("data_root"),
            ann_file=file,
            data_prefix=dict(img=folder),
            metainfo=dict(classes=Variable("classes")),
            **shared,
            **more,
        )

    training = dataset(
        train_file,
        train_folder,
        **holdouts[0],
        filter_cfg=dict(filter_empty_gt=True),
        pipeline=[loading, labels, resize, dict(type="RandomFlip", prob=0.5), pack],
    )
    validation = dataset(
        val_file, val_folder, **holdouts[1], pipeline=[loading, resize, labels, pack]
    )
    base, kinds = ("mask-rcnn", ["bbox", "segm"]) if masks else ("faster-rcnn", ["bbox"])
    write_config(
        path,
        {
            planning.OPENING_COMMENT: planning.opening_settings(
                "mmdet", f"{base}_r50_fpn", "det", seed
            ),
            "Pictures are fitted into `scale`: (long side, short side).": dict(
                data_root=root, classes=train.classes, scale=plan.scale
            ),
            f"Sized for one {planning.DEVICE_NAMES[budget.device]}.": dict(
                model=model_settings(plan, arch.lower(), widths, Variable("len(classes)"), masks)
            ),
            "filter_empty_gt leaves pictures without objects out of training.": dict(
                **planning.loaders(training, validation, plan.batch, budget),
                test_dataloader=Variable("val_dataloader"),
                val_evaluator=dict(type="CheckedCocoMetric", metric=kinds, classwise=True),
                test_evaluator=Variable("val_evaluator"),
            ),
            planning.SCHEDULE_COMMENT: planning.schedule_settings(
                plan.steps, plan.capacity.lr, f"coco/{kinds[-1]}_mAP", budget
            ),
        },
    )
    detector = "Mask R-CNN" if masks else "Faster R-CNN"
    choices = [
        f"{detector} on SCFormer-{arch.upper()}, for one {planning.DEVICE_NAMES[budget.device]}",
        *planning.describe_data(
            train.classes, len(train.pictures), len(val.pictures), val_ann is None
        ),
        f"pictures fitted into {plan.scale[0]}x{plan.scale[1]}; anchors from "
        f"{4 * plan.anchor_scales[0]:.0f} pixels; up to {plan.detections} detections a picture",
        f"{plan.steps:,} steps of {plan.batch} pictures",
    ]
    return NewConfig(path, choices, _notes(train, val, plan.too_small_share))


def _refuse_shared_pictures(train: Coco, val: Coco) -> None:
    """Exports often name their pictures alike, so the wrong folder would seem to fit."""
    if shared := {each.path for each in train.pictures} & {each.path for each in val.pictures}:
        raise DataError(
            f"{val.findings.source} leads to training pictures, such as {min(shared)}. Give its "
            "own folder with --val-images; name the same folder if the overlap is meant."
        )


def _notes(train: Coco, val: Coco, too_small_share: float) -> list[str]:
    notes = list(dict.fromkeys(train.findings.notes + val.findings.notes))
    if too_small_share > 0.2:
        notes.append(
            f"{too_small_share:.0%} of the objects are under 4 pixels at this scale, and will be "
            "missed. Raise `scale` in the config, or cut the pictures into tiles."
        )
    return notes
