"""Drafts a detector for a user's COCO files: ``init instance`` and ``init boxes``."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..config.writing import Variable
from ..data.classes import checked_classes
from ..data.findings import raise_errors
from ..det.formats.coco_reader import Coco, CocoSource, held_out_part, read_coco, require_objects
from ..errors import ConfigError, DataError
from ..files import PathLike
from . import planning
from .detector_plan import like_earlier, model_settings, plan_detector
from .draft import Draft, Request

_READING_OPTIONS = (
    "boxes_from_masks",
    "crowd_as_objects",
    "ignore_exif",
    "skip_other_classes",
    "skip_bad",
)


@dataclass(frozen=True, kw_only=True)
class DetectionData:
    """COCO files, for ``init_config``. The switches settle ambiguous ones: see docs/data.md.

    Attributes:
        train_ann: The training set's COCO file.
        train_images: Its pictures' folder.
        val_ann: The validation set's file. Without it, a share of the training set is held out.
        val_images: Its pictures' folder, by default ``train_images``.
        masks: Mask R-CNN, or with False Faster R-CNN.
        classes: The classes in label order, by default the training file's categories.
    """

    train_ann: PathLike
    train_images: PathLike
    val_ann: PathLike | None = None
    val_images: PathLike | None = None
    masks: bool = True
    classes: Sequence[str] | None = None
    boxes_from_masks: bool = False
    crowd_as_objects: bool = False
    ignore_exif: bool = False
    skip_other_classes: bool = False
    skip_bad: bool = False

    def draft(self, request: Request) -> Draft:
        if self.val_images is not None and self.val_ann is None:
            raise ConfigError("--val-images needs --val-ann.")
        files = [self.train_ann, self.train_images]
        files += [self.val_ann or self.train_ann, self.val_images or self.train_images]
        paths = [planning.absolute(each) for each in files]
        options: dict[str, Any] = {name: True for name in _READING_OPTIONS if getattr(self, name)}
        train, val, holdouts = self._read(paths, options, request.seed)
        plan = plan_detector(
            train.pictures, val.pictures, request.budget, request.size, request.is_fine_tuning
        )
        if request.earlier:
            plan = like_earlier(plan, request.earlier)
        options |= planning.white_setting([picture.path for picture in train.pictures])
        root, below = planning.under_one_root(*paths)
        pipelines = _pipelines(self.masks, is_varied=plan.crop is not None)
        training, validation = (
            dict(
                type="CheckedCocoDataset",
                data_root=Variable("data_root"),
                ann_file=below[2 * i],
                data_prefix=dict(img=below[2 * i + 1]),
                metainfo=dict(classes=Variable("classes")),
                **options,
                **holdouts[i],
                **({} if i else dict(filter_cfg=dict(filter_empty_gt=True))),
                pipeline=pipeline,
            )
            for i, pipeline in enumerate(pipelines)
        )
        layers = {"roi_head.bbox_head.fc_cls": 1}
        if not plan.shares_boxes:
            layers["roi_head.bbox_head.fc_reg"] = 4
        kinds = ["bbox", "segm"] if self.masks else ["bbox"]
        cropped = f", and cropped to {plan.crop[0]}x{plan.crop[1]} in training" if plan.crop else ""
        return Draft(
            title="Mask R-CNN" if self.masks else "Faster R-CNN",
            base=("mmdet", f"{'mask' if self.masks else 'faster'}-rcnn_r50_fpn", "det"),
            data_root=root,
            classes=train.classes,
            sizes={"scale": plan.scale} | ({"crop": plan.crop} if plan.crop else {}),
            model=model_settings(
                plan, request.arch, request.widths, Variable("len(classes)"), self.masks
            ),
            class_layers=layers | ({"roi_head.mask_head.conv_logits": 1} if self.masks else {}),
            datasets=(training, validation),
            pictures=(len(train.pictures), len(val.pictures)),
            trained_pictures=sum(bool(picture.objects) for picture in train.pictures),
            is_held_out=self.val_ann is None,
            data_comment="filter_empty_gt leaves pictures without objects out of training.",
            evaluator=dict(type="CheckedCocoMetric", metric=kinds, classwise=True),
            metric=f"coco/{kinds[-1]}_mAP",
            batch=plan.batch,
            lr=plan.capacity.lr,
            choices=[
                f"pictures fitted into {plan.scale[0]}x{plan.scale[1]}{cropped}",
                f"anchors from {plan.smallest_anchor:.0f} pixels; up to {plan.detections} "
                "detections a picture",
            ],
            notes=[*_notes(train, val, plan.too_small_share), *plan.guesses],
        )

    def _read(
        self, paths: list[str], options: dict[str, Any], seed: int
    ) -> tuple[Coco, Coco, list[dict[str, object]]]:
        """Both splits, and what each one's config needs to say of a hold-out."""
        classes = self.classes and checked_classes(self.classes)
        source = CocoSource(paths[0], paths[1], classes, self.masks, **options)
        train = read_coco(source)
        require_objects(train)
        if self.val_ann is None:
            raise_errors(train.findings)
            parts = planning.holdouts(sum(bool(each.objects) for each in train.pictures), seed)
            train, val = (
                train._replace(pictures=held_out_part(train.pictures, part)) for part in parts
            )
            return train, val, [dict(holdout=part) for part in parts]
        val = read_coco(
            replace(source, ann_file=paths[2], images=paths[3], classes=train.classes or None)
        )
        require_objects(val)
        raise_errors(train.findings, val.findings)
        if self.val_images is None and paths[0] != paths[2]:
            _refuse_shared_pictures(train, val)
        return train, val, [{}, {}]


def _pipelines(masks: bool, is_varied: bool) -> list[list[object]]:
    picture, pack = dict(type="LoadImageFromFile"), dict(type="PackDetInputs")
    labels = dict(type="LoadAnnotations", with_bbox=True, with_mask=masks)
    resize = dict(type="Resize", scale=Variable("scale"), keep_ratio=True)
    kind = "CentredResize" if masks else "Resize"
    variation = [
        dict(resize, type="RandomResize", ratio_range=(0.7, 1.3), resize_type=kind),
        dict(type="CropWithObject", crop_size=Variable("crop"), recompute_bbox=masks),
        dict(type="FilterAnnotations", min_gt_bbox_wh=(1, 1)),
        dict(type="YOLOXHSVRandomAug", hue_delta=3),
    ]
    flip = dict(type="RandomFlip", prob=0.5)
    training = [
        picture,
        labels,
        *(variation if is_varied else [dict(resize, type=kind)]),
        flip,
        pack,
    ]
    return [training, [picture, resize, labels, pack]]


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
            "missed. Raise --size, or cut the pictures into tiles."
        )
    return notes
