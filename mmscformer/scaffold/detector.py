"""Drafts a detector for a user's labels: ``init instance`` and ``init boxes``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..config.writing import Variable
from ..data.classes import typed_classes
from ..data.findings import raise_errors
from ..data.remembered import checked_once
from ..det.formats.coco_reader import Coco, CocoSource, held_out_part, read_coco, require_objects
from ..errors import ConfigError, DataError
from ..files import PathLike
from . import splitting
from .detector_files import Files, Splits, files_of_export, named_files
from .detector_plan import like_earlier, model_settings, plan_detector
from .draft import Draft, Request
from .flipping import choose_flip
from .splitting import Sample

_MOST_DROPPED = 0.25
_READING_OPTIONS = (
    "boxes_from_masks",
    "crowd_as_objects",
    "ignore_exif",
    "skip_other_classes",
    "skip_bad",
)


@dataclass(frozen=True, kw_only=True)
class DetectionData:
    """Labelled objects, for ``init_config``. The switches settle ambiguous files: see docs/data.md.

    Attributes:
        data: An export as it was downloaded: its folder, or a YOLO data.yaml.
        label_format: 'coco', 'yolo', 'voc' or 'labelme', where the export holds several.
        train_ann: In place of ``data``, the training set's COCO file.
        train_images: Its pictures' folder.
        val_ann: The validation set's file. Without it, a share of the training set is held out.
        val_images: Its pictures' folder, by default ``train_images``.
        masks: Mask R-CNN, or with False Faster R-CNN.
        classes: The classes in label order, by default the training file's categories.
    """

    data: PathLike | None = None
    label_format: str | None = None
    train_ann: PathLike | None = None
    train_images: PathLike | None = None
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
        files = self._files()
        options: dict[str, Any] = {name: True for name in _READING_OPTIONS if getattr(self, name)}
        train, val, holdouts = self._read(files, options, request.seed)
        plan = plan_detector(
            train.pictures,
            val.pictures,
            request.budget,
            request.size,
            request.is_fine_tuning,
            train.classes,
        )
        if request.earlier:
            plan = like_earlier(plan, request.earlier)
        trained = train._replace(pictures=[each for each in train.pictures if each.can_train])
        samples = _samples(trained), _samples(val)
        white, of_white = splitting.plan_white(*samples)
        flips, flipping = choose_flip(train.classes, request.flip)
        root, places = files.settings()
        training, validation = (
            dict(
                type="CheckedCocoDataset",
                data_root=Variable("data_root"),
                **places[i],
                metainfo=dict(classes=Variable("classes")),
                **options,
                **white,
                **holdouts[i],
                **({} if i else dict(filter_cfg=dict(filter_empty_gt=False))),
                pipeline=pipeline,
            )
            for i, pipeline in enumerate(_pipelines(self.masks, plan.crop is not None, flips))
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
            pictures=(len(trained.pictures), len(val.pictures)),
            trained_pictures=len(trained.pictures),
            is_held_out=bool(training.get("holdout")),
            data_comment="Pictures without objects train too, unless filter_empty_gt is set.",
            evaluator=dict(type="CheckedCocoMetric", metric=kinds, classwise=True),
            metric=f"coco/{kinds[-1]}_mAP",
            batch=plan.batch,
            lr=plan.capacity.lr,
            choices=[
                files.description,
                _what_trains(train),
                flipping,
                f"pictures fitted into {plan.scale[0]}x{plan.scale[1]}{cropped}",
                f"anchors from {plan.smallest_anchor:.0f} pixels; up to {plan.detections} "
                "detections a picture",
            ],
            notes=[
                *dict.fromkeys(train.findings.notes + val.findings.notes),
                *files.notes,
                *splitting.split_notes(train.classes, *samples, files.val is None),
                *of_white,
                *plan.detail_notes,
                *plan.guesses,
            ],
        )

    def _files(self) -> Splits:
        named = self.train_ann, self.train_images, self.val_ann, self.val_images
        if self.data is not None and not any(named):
            return files_of_export(self.data, self.label_format)
        if self.data is None and self.train_ann and self.train_images and not self.label_format:
            return named_files(self.train_ann, self.train_images, self.val_ann, self.val_images)
        raise ConfigError(
            "Give either an export with --data, or COCO files with --train-ann and --train-images."
        )

    def _read_split(self, files: Files, classes: list[str] | None, options: dict[str, Any]) -> Coco:
        source = CocoSource(**files._asdict(), classes=classes, masks=self.masks, **options)
        with checked_once(*source.place):
            coco = read_coco(source, decode=True)
        require_objects(coco)
        return coco

    def _read(
        self, files: Splits, options: dict[str, Any], seed: int
    ) -> tuple[Coco, Coco, list[dict[str, object]]]:
        """Both splits, and what each one's config needs to say of a hold-out."""
        classes = typed_classes(self.classes) if self.classes else None
        train = self._read_split(files.train, classes, options)
        if files.val is None:
            raise_errors(train.findings)
            _refuse_many_dropped(train)
            parts = splitting.plan_holdouts(_samples(train), seed)
            train, val = (
                train._replace(pictures=held_out_part(train.pictures, part)) for part in parts
            )
            return train, val, [dict(holdout=part) for part in parts]
        val = self._read_split(files.val, train.classes or None, options)
        raise_errors(train.findings, val.findings)
        _refuse_many_dropped(train)
        if self.val_ann and not self.val_images and files.train.ann_file != files.val.ann_file:
            _refuse_shared_pictures(train, val)
        return train, val, [{}, {}]


def _samples(coco: Coco) -> list[Sample]:
    return [
        Sample(
            p.name, p.path, {each.label for each in p.trained_objects}, p.levels, bool(p.objects)
        )
        for p in coco.pictures
    ]


def _refuse_many_dropped(train: Coco) -> None:
    dropped = sum(picture.dropped for picture in train.pictures)
    total = dropped + sum(len(picture.objects) for picture in train.pictures)
    if dropped > _MOST_DROPPED * total:
        raise DataError(
            "\n".join(
                [
                    *train.findings.notes,
                    f"{dropped:,} of the {total:,} objects have no usable mask, and would be "
                    "learnt as background. Draw them again, or use `init boxes`.",
                ]
            )
        )


def _what_trains(train: Coco) -> str:
    pictures = train.pictures
    trained = sum(len(each.trained_objects) for each in pictures)
    left_out = sum(len(each.objects) + each.dropped for each in pictures) - trained
    empty = sum(each.can_train and not each.trained_objects for each in pictures)
    words = f"{trained:,} objects train"
    words += f", and {empty:,} pictures without any, as background" if empty else ""
    return words + (f"; {left_out:,} objects are ignored or left out" if left_out else "")


def _pipelines(masks: bool, is_varied: bool, flips: bool) -> list[list[object]]:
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
    flip = [dict(type="RandomFlip", prob=0.5)] * flips
    training = [
        picture,
        labels,
        *(variation if is_varied else [dict(resize, type=kind)]),
        *flip,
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
