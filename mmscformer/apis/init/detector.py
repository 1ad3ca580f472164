"""Plans a detector for a user's labels: ``init instance`` and ``init boxes``."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...data.classes import parse_class_names
from ...data.formats.images import LabelledImage
from ...data.formats.reader import LabelSet, read_coco, require_objects
from ...data.formats.records import CocoSource
from ...data.formats.registry import FORMAT_NAMES, find_splits
from ...data.validation import raise_errors
from ...data.validation_cache import validation_cache
from ...engine.config import Variable
from ...errors import ConfigError, DataError
from ...fileio import PathLike
from .data_rules import (
    Location,
    choose_flip,
    note_on_test_split,
    plan_white,
    relative_to_common_root,
    tile_size,
    training_splits,
)
from .detector_model import MAX_BATCH_SIZE, model_settings, plan_detector
from .plan import Plan, Setup, absolute
from .validation_split import Sample, SplitPlan, plan_split

_MIN_TILE_OBJECTS = 100  # Fewer do not show how they are spread.
_MAX_DROPPED_FRACTION = 0.25
_READING_OPTIONS = (
    "boxes_from_masks",
    "crowd_as_objects",
    "ignore_exif",
    "skip_other_classes",
    "skip_bad",
)


@dataclass(frozen=True, kw_only=True)
class DetectionData:
    """Labelled objects, for ``init_config``. docs/data.md explains the reading options.

    Attributes:
        data: An export as it was downloaded: its folder, or a YOLO data.yaml.
        label_format: Such as 'coco' or 'yolo', where the export holds several formats.
        train_ann: The training set's COCO file, instead of ``data``.
        train_images: Its images' folder.
        val_ann: The validation set's file. By default, a fraction of the training set is held out.
        val_images: Its images' folder, by default ``train_images``.
        masks: Whether to plan Mask R-CNN or, if False, Faster R-CNN.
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

    def plan(self, setup: Setup) -> Plan:
        locations, notes = self._locate()
        options: dict[str, Any] = {name: True for name in _READING_OPTIONS if getattr(self, name)}
        train, val, split = self._read(locations, options, setup)
        model = plan_detector(train.images, val.images, train.classes, setup)
        white, white_notes = plan_white(split.train, split.val)
        flip, flip_choice = choose_flip(train.classes, setup.flip)
        label_format = FORMAT_NAMES[locations[0].get("label_format", "coco")]
        used = locations[:1] if split.is_from_training_set else locations
        root, locations = relative_to_common_root(used)
        locations = split.added_to(locations)
        training, validation = (
            dict(
                type="CheckedCocoDataset",
                data_root=Variable("data_root"),
                **locations[i],
                metainfo=dict(classes=Variable("classes")),
                **options,
                **white,
                **(dict(filter_cfg=dict(filter_empty_gt=False)) if i == 0 else {}),
                pipeline=pipeline,
            )
            for i, pipeline in enumerate(_pipelines(self.masks, model.crop is not None, flip))
        )
        layers = {"roi_head.bbox_head.fc_cls": 1}
        if not model.class_agnostic_boxes:
            layers["roi_head.bbox_head.fc_reg"] = 4
        if self.masks:
            layers["roi_head.mask_head.conv_logits"] = 1
        metrics = ["bbox", "segm"] if self.masks else ["bbox"]
        cropped = (
            f", and cropped to {model.crop[0]}x{model.crop[1]} in training" if model.crop else ""
        )
        return Plan(
            title="Mask R-CNN" if self.masks else "Faster R-CNN",
            base=("mmdet", f"{'mask' if self.masks else 'faster'}-rcnn_r50_fpn", "det"),
            data_root=root,
            classes=train.classes,
            sizes={"scale": model.scale} | ({"crop": model.crop} if model.crop else {}),
            model=model_settings(model, setup, Variable("len(classes)"), self.masks),
            class_layers=layers,
            datasets=(training, validation),
            num_images=(sum(image.can_train for image in train.images), len(val.images)),
            data_comment="Images without objects train too, unless filter_empty_gt is set.",
            evaluator=dict(type="CheckedCocoMetric", metric=metrics, classwise=True),
            metric=f"coco/{metrics[-1]}_mAP",
            batch_size=model.batch_size,
            max_batch_size=MAX_BATCH_SIZE,
            lr=model.lr,
            backbone_lr_mult=0.2,
            backbone_period=4 if setup.on_cpu else 1,
            cpu_epochs=24,  # A crop is a small part of its image.
            has_starter_heads=setup.can_use_starter_heads,
            tile=_tile_size(train.images, model.keeps_detail),
            choices=[
                f"{label_format} labels, which are read in place",
                _describe_objects(train),
                flip_choice,
                f"images fitted into {model.scale[0]}x{model.scale[1]}{cropped}",
                f"anchors from {model.smallest_anchor:.0f} pixels, which match "
                f"{1 - model.unmatched_fraction:.0%} of the objects; up to {model.max_detections} "
                "detections per image",
            ],
            notes=[
                *dict.fromkeys(train.issues.notes + val.issues.notes),
                *notes,
                *split.notes,
                *white_notes,
                *model.notes,
            ],
        )

    def _locate(self) -> tuple[list[Location], list[str]]:
        """Return the training split and any validation split, and notes on the others."""
        named = self.train_ann, self.train_images, self.val_ann, self.val_images
        if self.data is not None and not any(named):
            found = find_splits(Path(absolute(self.data)), self.label_format)
            return training_splits(found, self.data), note_on_test_split(found)
        if self.data is None and self.train_ann and self.train_images and not self.label_format:
            return _named_files(self.train_ann, self.train_images, *named[2:]), []
        raise ConfigError(
            "Give either an export with --data, or COCO files with --train-ann and --train-images."
        )

    def _read_split(
        self, location: Location, classes: list[str] | None, options: dict[str, Any]
    ) -> LabelSet:
        source = CocoSource.at(location, classes=classes, masks=self.masks, **options)
        with validation_cache(*source.cache_key):
            coco = read_coco(source, decode=True)
        require_objects(coco)
        return coco

    def _read(
        self, locations: list[Location], options: dict[str, Any], setup: Setup
    ) -> tuple[LabelSet, LabelSet, SplitPlan]:
        classes = parse_class_names(self.classes) if self.classes else None
        train = self._read_split(locations[0], classes, options)
        if not classes and setup.class_order(train.classes) != train.classes:
            train = self._read_split(locations[0], setup.class_order(train.classes), options)
        given = [self._read_split(at, train.classes or None, options) for at in locations[1:]]
        raise_errors(train.issues, *(val.issues for val in given))
        _refuse_many_dropped(train)
        if self.val_ann and not self.val_images and locations[0] != locations[1]:
            _refuse_shared_images(train, given[0])
        val_samples = _samples(given[0]) if given else None
        split = plan_split(_samples(train), val_samples, train.classes, setup)
        val = train if split.is_from_training_set else given[0]
        return _only(train, split.train), _only(val, split.val), split


def _tile_size(images: list[LabelledImage], keeps_detail: bool) -> int | None:
    centres = [
        ((y + height / 2) / image.height, (x + width / 2) / image.width)
        for image in images
        for x, y, width, height in (obj.box for obj in image.trained_objects)
    ]
    density = np.zeros((4, 4))
    if len(centres) >= max(_MIN_TILE_OBJECTS, 3 * len(images)):
        density = np.histogramdd(np.array(centres), 4, [(0, 1), (0, 1)])[0]
    sizes = [(image.width, image.height) for image in images]
    return tile_size([image.name for image in images], sizes, density[None], keeps_detail)


def _only(coco: LabelSet, samples: list[Sample]) -> LabelSet:
    names = {sample.name for sample in samples}
    return coco._replace(images=[image for image in coco.images if image.name in names])


def _samples(coco: LabelSet) -> list[Sample]:
    samples = []
    for image in coco.images:
        labels = {obj.label for obj in image.trained_objects}
        samples.append(Sample(image.name, image.path, labels, image.levels, bool(image.objects)))
    return samples


def _refuse_many_dropped(train: LabelSet) -> None:
    dropped = sum(image.dropped for image in train.images)
    total = dropped + sum(len(image.objects) for image in train.images)
    if dropped > _MAX_DROPPED_FRACTION * total:
        problem = (
            f"{dropped:,} of the {total:,} objects have no usable mask, and would be learnt as "
            "background. Draw them again, or use `init boxes`."
        )
        raise DataError("\n".join([*train.issues.notes, problem]))


def _describe_objects(train: LabelSet) -> str:
    images = train.images
    trained = sum(len(image.trained_objects) for image in images)
    left_out = sum(len(image.objects) + image.dropped for image in images) - trained
    empty = sum(image.can_train and not image.trained_objects for image in images)
    text = f"{trained:,} training objects"
    if empty:
        text += f", and {empty:,} background images without any"
    if left_out:
        text += f"; {left_out:,} objects are ignored or left out"
    return text


def _pipelines(masks: bool, crop: bool, flip: bool) -> list[list[object]]:
    load_image = dict(type="LoadImageFromFile")
    load_labels = dict(type="LoadAnnotations", with_bbox=True, with_mask=masks)
    resize = dict(type="Resize", scale=Variable("scale"), keep_ratio=True)
    pack = dict(type="PackDetInputs")
    resize_type = "CentredResize" if masks else "Resize"
    augmentation: list[object]
    if crop:
        augmentation = [
            dict(resize, type="RandomResize", ratio_range=(0.7, 1.3), resize_type=resize_type),
            dict(
                type="CropWithObject",
                crop_size=Variable("crop"),
                move_prob=0.7,
                recompute_bbox=masks,
            ),
            dict(type="FilterAnnotations", min_gt_bbox_wh=(1, 1)),
            dict(type="YOLOXHSVRandomAug", hue_delta=3),
        ]
    else:
        augmentation = [dict(resize, type=resize_type)]
    if flip:
        augmentation.append(dict(type="RandomFlip", prob=0.5))
    return [[load_image, load_labels, *augmentation, pack], [load_image, resize, load_labels, pack]]


def _refuse_shared_images(train: LabelSet, val: LabelSet) -> None:
    """Catch a wrong image folder, which goes unnoticed if both splits use the same file names."""
    shared = {image.path for image in train.images} & {image.path for image in val.images}
    if shared:
        raise DataError(
            f"{val.issues.source} refers to training images, such as {min(shared)}. Give its "
            "own folder with --val-images; name the same folder if the overlap is intended."
        )


def _named_files(
    train_ann: PathLike,
    train_images: PathLike,
    val_ann: PathLike | None,
    val_images: PathLike | None,
) -> list[Location]:
    if val_images is not None and val_ann is None:
        raise ConfigError("--val-images needs --val-ann.")
    for flag, given in (("--train-ann", train_ann), ("--val-ann", val_ann)):
        path = Path(absolute(given or "-"))
        if path.is_dir() or path.suffix.lower() in (".yaml", ".yml", ".xml"):
            raise ConfigError(
                f"{flag} takes a COCO file, and {given} is not one. Give an export in any other "
                "format as --data instead."
            )
    files = (train_ann, train_images), (val_ann, val_images or train_images)
    return [
        dict(ann_file=absolute(file), data_prefix=dict(img=absolute(folder)))
        for file, folder in files
        if file
    ]
