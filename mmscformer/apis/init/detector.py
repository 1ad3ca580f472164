"""Plans a detector for a user's labels: ``init instance`` and ``init boxes``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...data.formats.reader import LabelSet, read_coco, require_objects
from ...data.formats.registry import FORMAT_NAMES, find_splits
from ...data.source import DatasetSource
from ...data.validation import raise_errors
from ...engine.config import Variable
from ...errors import ConfigError, DataError
from ...fileio import PathLike
from .datasets import ReadSplit, plan_datasets, reading_options, training_sources
from .detector_model import MAX_BATCH_SIZE, model_settings, plan_detector
from .plan import Plan, Setup, absolute
from .validation_split import Sample

_MAX_DROPPED_FRACTION = 0.25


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
        columns: The titles of a CSV file's columns, by role, such as ``{"class": "species"}``.
    """

    data: PathLike | None = None
    label_format: str | None = None
    train_ann: PathLike | None = None
    train_images: PathLike | None = None
    val_ann: PathLike | None = None
    val_images: PathLike | None = None
    masks: bool = True
    classes: Sequence[str] | None = None
    columns: Mapping[str, str] | None = None
    boxes_from_masks: bool = False
    crowd_as_objects: bool = False
    ignore_exif: bool = False
    skip_other_classes: bool = False
    skip_bad: bool = False

    def plan(self, setup: Setup) -> Plan:
        found = self._find_splits()
        sources = training_sources(found, self.data)
        label_sets = self._read(sources, setup)
        classes = label_sets[0].classes
        splits = [
            ReadSplit(source, _samples(labels), labels.issues)
            for source, labels in zip(sources, label_sets, strict=True)
        ]
        datasets = plan_datasets(splits, found, classes, setup)
        train = _only(label_sets[0], datasets.train)
        val = _only(label_sets[0 if datasets.is_from_training_set else 1], datasets.val)
        model = plan_detector(train.images, val.images, classes, setup)
        pipelines = _pipelines(self.masks, model.crop is not None, datasets.flip)
        training, validation = datasets.configs("CheckedCocoDataset", pipelines)
        training["filter_cfg"] = dict(filter_empty_gt=False)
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
            data_root=datasets.data_root,
            classes=classes,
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
            choices=[
                f"{FORMAT_NAMES[sources[0].label_format]} labels, which are read in place",
                _describe_objects(train),
                datasets.flip_choice,
                f"images fitted into {model.scale[0]}x{model.scale[1]}{cropped}",
                f"anchors from {model.smallest_anchor:.0f} pixels, which match "
                f"{1 - model.unmatched_fraction:.0%} of the objects; up to {model.max_detections} "
                "detections per image",
            ],
            notes=[*datasets.notes, *model.notes],
        )

    def _find_splits(self) -> dict[str, DatasetSource]:
        options = dict(reading_options(self), masks=self.masks)
        named = self.train_ann, self.train_images, self.val_ann, self.val_images
        if self.data is not None and not any(named):
            return find_splits(Path(absolute(self.data)), self.label_format, **options)
        is_coco = not (self.label_format or self.columns)
        if self.data is None and self.train_ann and self.train_images and is_coco:
            return _named_files(self.train_ann, self.train_images, *named[2:], options)
        raise ConfigError(
            "Give either an export with --data, or COCO files with --train-ann and --train-images."
        )

    def _read(self, sources: list[DatasetSource], setup: Setup) -> list[LabelSet]:
        """Read the training split, and any validation split with the same classes."""
        train = _read_split(sources[0])
        order = setup.class_order(train.classes)
        if not self.classes and order != train.classes:
            train = _read_split(replace(sources[0], classes=order))
        others = [_read_split(replace(s, classes=train.classes or None)) for s in sources[1:]]
        raise_errors(train.issues, *(val.issues for val in others))
        _refuse_many_dropped(train)
        if self.val_ann and not self.val_images and sources[0] != sources[1]:
            _refuse_shared_images(train, others[0])
        return [train, *others]


def _read_split(source: DatasetSource) -> LabelSet:
    with source.cached_checks():
        labels = read_coco(source, decode=True)
    require_objects(labels)
    return labels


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
    options: dict[str, Any],
) -> dict[str, DatasetSource]:
    if val_images is not None and val_ann is None:
        raise ConfigError("--val-images needs --val-ann.")
    for flag, given in (("--train-ann", train_ann), ("--val-ann", val_ann)):
        path = Path(absolute(given or "-"))
        if path.is_dir() or path.suffix.lower() in (".yaml", ".yml", ".xml"):
            raise ConfigError(
                f"{flag} takes a COCO file, and {given} is not one. Give an export in any other "
                "format as --data instead."
            )
    sources = {"train": DatasetSource(absolute(train_ann), absolute(train_images), **options)}
    if val_ann:
        folder = absolute(val_images or train_images)
        sources["val"] = DatasetSource(absolute(val_ann), folder, **options)
    return sources
