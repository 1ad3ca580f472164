"""Chooses a detector's scale, anchors and capacity from the objects that it has to find."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...data.formats.images import LabelledImage
from ...errors import DataError
from .anchors import MATCHING_IOU, Anchors, class_fractions, covering_every_class
from .data_rules import factor_that_keeps_detail, lost_classes, typical_size
from .plan import Setup

MAX_BATCH_SIZE = 8
_STRIDES = (4, 8, 16, 32, 64)  # Of the neck's feature maps. Only the RPN uses the last one.
_MMDET_ANCHORS = dict(scales=[8.0], ratios=[0.5, 1.0, 2.0])
_WIDE_NECK, _WIDE_NECK_LR = 256, 3e-4
# Object sizes are in pixels of the model's input.
_MIN_SIZE, _MIN_THICKNESS = 4, 2  # Smaller or thinner objects are missed.
_MIN_SIZE_FOR_STRIDE_8 = 16  # If 80% of the objects reach this, stride 4 can be left out.


@dataclass(frozen=True)
class DetectorSettings:
    """The numbers that decide an R-CNN's config. The defaults are for a GPU."""

    scale: tuple[int, int]
    crop: tuple[int, int] | None  # Of the training images. None trains on whole images.
    batch_size: int
    anchor_scales: list[float]
    anchor_ratios: list[float]
    typical_objects: int  # The mean number per image.
    max_detections: int  # Per image.
    has_ignored: bool  # Whether there are crowds or other regions to ignore.
    first_level: int  # 1 leaves out the feature map of stride 4, which costs the most.
    class_agnostic_boxes: bool  # A shared box regressor learns from every class's objects.
    finest_roi: int | None  # RoIs under twice this size are pooled from the finest level.
    notes: tuple[str, ...]
    neck_width: int = _WIDE_NECK
    box_head_width: int = 1024
    mask_convs: int = 4
    proposals: int = 1000
    sampled_rois: int = 512
    lr: float = _WIDE_NECK_LR
    unmatched_fraction: float = 0  # Of the objects, which the RPN will not train on.
    norm_groups: int | None = 8  # From scratch, the neck and masks learn faster with GroupNorm.

    @property
    def smallest_anchor(self) -> float:
        return _STRIDES[self.first_level] * min(self.anchor_scales)


def plan_detector(
    training: list[LabelledImage], others: list[LabelledImage], classes: Sequence[str], setup: Setup
) -> DetectorSettings:
    # Images are scaled, within limits, until 90% of each class reach the target size. Fine-tuning
    # on a CPU is limited by time, so it also shrinks images whose objects are larger than that.
    is_cpu_fine_tuning = setup.is_fine_tuning and setup.on_cpu
    if is_cpu_fine_tuning:
        target_size, min_factor, crop_side = 20, 0.5, 256
        batch_pixels = 4 * 256 * 256  # Many small crops teach more than a few large ones.
    else:
        target_size = 6 if setup.on_cpu else 16
        min_factor, crop_side = 1.0, 1024
        batch_pixels = 2 * 256 * 256 if setup.on_cpu else 2 * 1333 * 800
    training = [image for image in training if image.objects]
    long, short = typical_size([(image.width, image.height) for image in training])
    objects = _ObjectSizes.from_images(training, long, short)
    sides, sizes = objects.sides, objects.sizes
    smallest_size = min(np.percentile(sizes[objects.labels == k], 10) for k in set(objects.labels))
    target_factor = np.clip(
        target_size / smallest_size, max(min_factor, 128 / long), max(2, 128 / long)
    )
    factor = setup.size / long if setup.size else min(float(target_factor), setup.max_side / long)
    initial_factor = factor
    factor, detail_notes = objects.keep_detail(factor, long, classes, setup)
    scale = (round(long * factor), max(1, round(short * factor)))

    small = np.percentile(sizes * factor, 20)
    tiny = class_fractions(objects.labels, sizes * factor < _MIN_SIZE_FOR_STRIDE_8 / 2)
    first_level = int(is_cpu_fine_tuning and small >= _MIN_SIZE_FOR_STRIDE_8 and tiny.max() <= 0.5)
    smallest = float(np.clip(small / _STRIDES[first_level], 2, 8))
    flattest, tallest = np.percentile(sides[:, 1] / sides[:, 0], [5, 95]).clip(0.1, 10).tolist()
    ratios = [0.5, 1.0, 2.0]
    if flattest < 0.25:
        ratios.append(flattest)
    if tallest > 4:
        ratios.append(tallest)
    # A crop has to hold most objects whole.
    side = max(min(crop_side, setup.max_side), objects.crop_side_needed * factor)
    side = 32 * math.ceil(min(side, scale[0]) / 32)
    crop = (side, side) if setup.is_fine_tuning or factor > initial_factor else None
    batch_size = int(np.clip(batch_pixels // math.prod(crop or scale), 2, MAX_BATCH_SIZE))
    max_objects = max(len(image.objects) for image in training + others)
    settings = DetectorSettings(
        scale,
        anchor_scales=[round(smallest, 1), round(smallest * math.sqrt(2), 1)],
        anchor_ratios=sorted(round(ratio, 2) for ratio in ratios),
        typical_objects=int(np.mean([len(image.objects) for image in training])),
        max_detections=max(100, 50 * math.ceil(1.5 * max_objects / 50)),
        batch_size=batch_size,
        crop=crop,
        first_level=first_level,
        class_agnostic_boxes=setup.is_fine_tuning,
        finest_roi=28 if is_cpu_fine_tuning else None,
        notes=detail_notes,
        has_ignored=any(
            image.ignored or any(obj.is_crowd for obj in image.objects) for image in training
        ),
    )
    if setup.on_cpu:
        settings = replace(
            settings,
            neck_width=64 if setup.is_fine_tuning else 48,  # The starter heads have 64.
            box_head_width=256,
            mask_convs=2,
            proposals=300,
            sampled_rois=128,
            lr=3e-3 if setup.is_fine_tuning else 1.5e-3,
        )
    settings = _match_source(settings, setup)
    return _serve_every_class(settings, sides * factor, objects.labels, classes)


def _serve_every_class(
    settings: DetectorSettings, sides: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> DetectorSettings:
    """Add the anchors that a class lacks, and say which classes still cannot train."""
    strides = _STRIDES[settings.first_level :]
    anchors = Anchors(strides, list(settings.anchor_scales), list(settings.anchor_ratios))
    anchors = covering_every_class(anchors, sides, labels)
    # The pipeline drops an object that is less than a pixel wide.
    is_lost = (anchors.best_ious(sides) < MATCHING_IOU) | (sides.min(axis=1) < 1)
    fractions = class_fractions(labels, is_lost, len(classes))
    names = lost_classes(fractions, classes)
    problem = (
        f"With images fitted into {settings.scale[0]}x{settings.scale[1]}, "
        f"{'the' if is_lost.all() else 'many'} objects of {names} are too small or thin to match "
        "an anchor, and cannot be learnt. Raise --size if they are small. Long, thin shapes fit "
        "boxes badly at any size: use `init semantic` with masks."
    )
    if is_lost.all():
        raise DataError(problem)
    return replace(
        settings,
        anchor_scales=anchors.scales,
        anchor_ratios=anchors.ratios,
        unmatched_fraction=float(is_lost.mean()),
        notes=(*settings.notes, problem) if names else settings.notes,
    )


def _match_source(settings: DetectorSettings, setup: Setup) -> DetectorSettings:
    """Take the source R-CNN's widths and anchors, without which its weights would not fit."""
    neck_width = setup.source_width("neck.fpn_convs.0.conv")
    box_width = setup.source_width("roi_head.bbox_head.shared_fcs.0")
    if not (setup.source and neck_width and box_width):
        return settings
    state = setup.source.state
    mask_convs = sum(f"roi_head.mask_head.convs.{i}.conv.weight" in state for i in range(16))
    groups = setup.source_setting("neck.norm_cfg.num_groups")
    anchors = setup.source_setting("rpn_head.anchor_generator") or {}
    guessed = []
    if "neck.fpn_convs.0.gn.weight" not in state:
        groups = None
    elif groups is None:
        groups = math.gcd(8, neck_width)
        guessed.append(f"GroupNorm is assumed to have {groups} groups")
    if not (anchors.get("scales") and anchors.get("ratios")):
        has_mmdet_anchors = setup.source_width("rpn_head.rpn_cls") == len(_MMDET_ANCHORS["ratios"])
        if has_mmdet_anchors:
            anchors = _MMDET_ANCHORS
            guessed.append("the anchors are assumed to be mmdet's defaults")
        else:
            anchors = dict(scales=settings.anchor_scales, ratios=settings.anchor_ratios)
            guessed.append("the anchors are chosen from the data")
    note = (
        f"{setup.source.name} does not record its config, so {' and '.join(guessed)}. If it was "
        "trained with other settings, write those into the new config."
    )
    return replace(
        settings,
        neck_width=neck_width,
        box_head_width=box_width,
        mask_convs=mask_convs or settings.mask_convs,
        lr=_WIDE_NECK_LR if neck_width >= _WIDE_NECK else settings.lr,
        norm_groups=groups,
        anchor_scales=anchors["scales"],
        anchor_ratios=anchors["ratios"],
        notes=(*settings.notes, note) if guessed else settings.notes,
        first_level=int("neck.fpn_convs.3.conv.weight" not in state),
        # A one-class regressor also has 4 outputs. Treating it as shared lets new classes use it.
        class_agnostic_boxes=setup.source_width("roi_head.bbox_head.fc_reg") == 4,
        finest_roi=setup.source_setting("roi_head.bbox_roi_extractor.finest_scale"),
    )


def model_settings(
    settings: DetectorSettings, setup: Setup, num_classes: int | str, masks: bool
) -> dict[str, Any]:
    """Return the changes to mmdet's Mask R-CNN or Faster R-CNN."""
    width = settings.neck_width
    extractor: dict[str, object] = dict(type="Float32RoIExtractor", out_channels=width)
    anchors: dict[str, object] = dict(scales=settings.anchor_scales, ratios=settings.anchor_ratios)
    levels = {}
    if settings.finest_roi:
        extractor["finest_scale"] = settings.finest_roi
    if settings.first_level:
        strides = list(_STRIDES[settings.first_level :])
        extractor["featmap_strides"], anchors["strides"] = strides[:-1], strides
        levels = dict(start_level=settings.first_level, num_outs=len(strides))
    norm = settings.norm_groups and dict(type="GN", num_groups=settings.norm_groups)
    # NMS is quadratic, so a CPU runs it per level. A GPU would have to wait for each level.
    nms = dict(split_thr=500) if setup.on_cpu else dict(type="nms")
    roi_head: dict[str, Any] = dict(
        bbox_roi_extractor=extractor,
        bbox_head=dict(
            num_classes=num_classes, in_channels=width, fc_out_channels=settings.box_head_width
        ),
    )
    if settings.class_agnostic_boxes:
        roi_head["bbox_head"]["reg_class_agnostic"] = True
    if masks:
        roi_head["mask_roi_extractor"] = extractor
        roi_head["mask_head"] = dict(
            num_classes=num_classes,
            in_channels=width,
            conv_out_channels=width,
            num_convs=settings.mask_convs,
            norm_cfg=norm,
        )
    proposals = max(settings.proposals, 3 * settings.max_detections // 2)
    sampler: dict[str, float] = dict(num=settings.sampled_rois)
    if settings.typical_objects > settings.sampled_rois / 8:
        sampler["pos_fraction"] = 0.5  # Otherwise most objects would not be sampled.
    training: dict[str, Any] = dict(
        rpn=dict(assigner=dict(iou_calculator=dict(type="ChunkedBboxOverlaps"))),
        rpn_proposal=dict(nms_pre=2 * proposals, max_per_img=proposals, nms=nms),
        rcnn=dict(sampler=sampler),
    )
    if settings.has_ignored:  # Otherwise the ignored regions would be learnt as background.
        for stage in ("rpn", "rcnn"):
            training[stage].setdefault("assigner", {})["ignore_iof_thr"] = 0.5
    return dict(
        backbone=dict(_delete_=True, type="SCFormer", arch=setup.arch),
        neck=dict(in_channels=setup.widths, out_channels=width, norm_cfg=norm, **levels),
        rpn_head=dict(in_channels=width, feat_channels=width, anchor_generator=anchors),
        roi_head=roi_head,
        train_cfg=training,
        test_cfg=dict(
            rpn=dict(
                nms_pre=max(1000, 5 * settings.max_detections),
                max_per_img=max(proposals, 3 * settings.max_detections),
                nms=nms,
            ),
            rcnn=dict(max_per_img=settings.max_detections),
        ),
    )


@dataclass(frozen=True)
class _ObjectSizes:
    """The size of each object, after its image is resized to the typical size."""

    sides: np.ndarray  # Width and height.
    thickness: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_images(
        cls, images: Sequence[LabelledImage], long: float, short: float
    ) -> "_ObjectSizes":
        rows = []
        for image in images[:: math.ceil(len(images) / 5000)]:
            size = image.width, image.height
            fit = min(long / max(size), short / min(size))
            for obj in image.trained_objects:
                width, height = obj.box[2:]
                # A diagonal line has a large box but a small area.
                thickness = min(width, height, 1.5 * obj.area / math.hypot(width, height))
                rows.append((width * fit, height * fit, thickness * fit, obj.label))
        table = np.array(rows or [(long / 8, long / 8, long / 8, 0)])
        return cls(table[:, :2], table[:, 2], table[:, 3].astype(int))

    @property
    def sizes(self) -> np.ndarray:
        return np.sqrt(self.sides.prod(axis=1))

    @property
    def crop_side_needed(self) -> float:
        """The side of a crop that holds most objects whole."""
        return 1.25 * float(np.percentile(self.sides.max(axis=1), 90))

    def _lost_fractions(self, num_classes: int, factor: float) -> np.ndarray:
        is_lost = (self.sizes * factor < _MIN_SIZE) | (self.thickness * factor < _MIN_THICKNESS)
        return class_fractions(self.labels, is_lost, num_classes)

    def keep_detail(
        self, factor: float, long: float, classes: Sequence[str], setup: Setup
    ) -> tuple[float, tuple[str, ...]]:
        """Return the scale factor, raised for small objects if crops still hold them, and notes."""
        lost = partial(self._lost_fractions, len(classes))
        notes = []
        larger = factor if setup.size else factor_that_keeps_detail(lost, factor, long)
        if larger > factor and self.crop_side_needed * larger <= setup.max_side:
            notes.append(
                f"Scaled to {long * factor:.0f} pixels, {lost_classes(lost(factor), classes)} "
                f"would be too small or thin to find. So images keep {long * larger:.0f} pixels, "
                "and training takes crops. That is slower; --size overrides it."
            )
            factor = larger
        names = lost_classes(lost(factor), classes)
        if names:
            notes.append(
                f"At this scale many objects of {names} are under {_MIN_SIZE} pixels across or "
                f"{_MIN_THICKNESS} thick, and will be missed. Raise --size, or cut the images "
                "into tiles."
            )
        return factor, tuple(notes)
