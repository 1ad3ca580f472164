"""Chooses a detector's scale, anchors and capacity from the objects that it has to find."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...det.formats.images import LabelledImage
from .data_rules import lost_classes, typical_size, zoom_that_keeps
from .plan import Setup

_STRIDES = (4, 8, 16, 32, 64)  # Of the neck's maps. The last is for anchors alone.
_LARGE_ENOUGH = 16  # Where four objects in five are this many pixels across, stride 4 is left out.
_STOCK_ANCHORS = dict(scales=[8.0], ratios=[0.5, 1.0, 2.0])
TOO_SMALL, _TOO_THIN = 4, 2  # Pixels across, as the model sees them.
_TOO_LONG = 20  # Times their width, so that no anchor fits them.


_WIDE_NECK, _WIDE_NECK_LR = 256, 3e-4


@dataclass(frozen=True)
class DetectorSettings:
    """The numbers that decide an R-CNN's config. The defaults are for a GPU."""

    scale: tuple[int, int]
    crop: tuple[int, int] | None  # Of the training images. None trains on whole images.
    batch: int
    anchor_scales: list[float]
    anchor_ratios: list[float]
    typical_objects: int  # In an image.
    detections: int  # The most in an image.
    has_ignored: bool  # Whether there are crowds or other regions to ignore.
    first_level: int  # 1 leaves out the feature map of stride 4, which costs the most.
    shares_boxes: bool  # One box regressor for all classes learns from all their objects.
    finest_roi: int | None  # RoIs under twice this size are pooled from the finest level.
    notes: tuple[str, ...]
    neck_width: int = _WIDE_NECK
    box_head_width: int = 1024
    mask_convs: int = 4
    proposals: int = 1000
    sampled_rois: int = 512
    lr: float = _WIDE_NECK_LR
    norm_groups: int | None = 8  # From scratch, the neck and masks learn faster with GroupNorm.

    @property
    def smallest_anchor(self) -> float:
        return _STRIDES[self.first_level] * self.anchor_scales[0]


def plan_detector(
    training: list[LabelledImage], others: list[LabelledImage], classes: Sequence[str], setup: Setup
) -> DetectorSettings:
    # Images are scaled, within limits, until nine objects in ten have the wanted size. Fine-tuning
    # on a CPU is limited by time, so it also shrinks images whose objects are larger than that.
    is_thrifty = setup.is_fine_tuning and setup.on_cpu
    if is_thrifty:
        wanted_size, least_zoom, crop_side = 14, 0.5, 288
    else:
        wanted_size, least_zoom, crop_side = 6 if setup.on_cpu else 16, 1.0, 1024
    batch_pixels = 2 * 256 * 256 if setup.on_cpu else 2 * 1333 * 800
    training = [image for image in training if image.objects]
    long, short = typical_size([(image.width, image.height) for image in training])
    objects = Measures.of(training, long, short)
    sides, sizes = objects.sides, objects.sizes
    wanted = np.clip(
        wanted_size / np.percentile(sizes, 10),
        max(least_zoom, 128 / long),
        max(2, 128 / long),
    )
    zoom = setup.size / long if setup.size else min(float(wanted), setup.max_side / long)
    fitted, (zoom, detail_notes) = zoom, objects.keeping_detail(zoom, long, classes, setup)
    scale = (round(long * zoom), max(1, round(short * zoom)))

    small = np.percentile(sizes * zoom, 20)
    first_level = int(is_thrifty and small >= _LARGE_ENOUGH)
    smallest = float(np.clip(small / _STRIDES[first_level], 2, 8))
    flattest, tallest = np.percentile(sides[:, 1] / sides[:, 0], [5, 95]).clip(0.1, 10).tolist()
    ratios = [
        0.5,
        1.0,
        2.0,
        *([flattest] if flattest < 0.25 else []),
        *([tallest] if tallest > 4 else []),
    ]
    # A crop has to hold most objects whole.
    side = max(min(crop_side, setup.max_side), objects.room * zoom)
    side = 32 * math.ceil(min(side, scale[0]) / 32)
    crop = (side, side) if setup.is_fine_tuning or zoom > fitted else None
    batch = int(np.clip(batch_pixels // math.prod(crop or scale), 2, 8))
    most_objects = max(len(image.objects) for image in training + others)
    settings = DetectorSettings(
        scale,
        anchor_scales=[round(smallest, 1), round(smallest * math.sqrt(2), 1)],
        anchor_ratios=sorted(round(ratio, 2) for ratio in ratios),
        typical_objects=int(np.mean([len(image.objects) for image in training])),
        detections=max(100, 50 * math.ceil(1.5 * most_objects / 50)),
        batch=batch,
        crop=crop,
        first_level=first_level,
        shares_boxes=setup.is_fine_tuning,
        finest_roi=28 if is_thrifty else None,
        notes=detail_notes,
        has_ignored=any(p.ignored or any(each.is_crowd for each in p.objects) for p in training),
    )
    if setup.on_cpu:
        settings = replace(
            settings,
            neck_width=48,
            box_head_width=256,
            mask_convs=2,
            proposals=300,
            sampled_rois=128,
            lr=3e-3 if setup.is_fine_tuning else 1.5e-3,
        )
    return _like_source(settings, setup)


def _like_source(settings: DetectorSettings, setup: Setup) -> DetectorSettings:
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
        guessed.append(f"GroupNorm has init's {groups} groups")
    if not (anchors.get("scales") and anchors.get("ratios")):
        is_stock = setup.source_width("rpn_head.rpn_cls") == len(_STOCK_ANCHORS["ratios"])
        anchors = dict(scales=settings.anchor_scales, ratios=settings.anchor_ratios)
        anchors = _STOCK_ANCHORS if is_stock else anchors
        guessed.append("the anchors are " + ("mmdet's usual ones" if is_stock else "planned anew"))
    note = (
        f"{setup.source.name} does not record its config, so {' and '.join(guessed)}. If it was "
        "trained with others, write those into the new config."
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
        # With one class the two kinds of regressor are the same, and a shared one serves more.
        shares_boxes=setup.source_width("roi_head.bbox_head.fc_reg") == 4,
        finest_roi=setup.source_setting("roi_head.bbox_roi_extractor.finest_scale"),
    )


def model_settings(
    settings: DetectorSettings, setup: Setup, num_classes: int | str, masks: bool
) -> dict[str, Any]:
    """The changes to mmdet's Mask R-CNN or Faster R-CNN."""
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
    by_level = dict(split_thr=500)  # The same boxes; NMS is quadratic, so smaller sets are quicker.
    roi_head: dict[str, Any] = dict(
        bbox_roi_extractor=extractor,
        bbox_head=dict(
            num_classes=num_classes, in_channels=width, fc_out_channels=settings.box_head_width
        ),
    )
    if settings.shares_boxes:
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
    proposals = max(settings.proposals, 3 * settings.detections // 2)
    sampler: dict[str, float] = dict(num=settings.sampled_rois)
    if settings.typical_objects > settings.sampled_rois / 8:  # Or most objects would go unsampled.
        sampler["pos_fraction"] = 0.5
    training: dict[str, Any] = dict(
        rpn=dict(assigner=dict(iou_calculator=dict(type="ChunkedBboxOverlaps"))),
        rpn_proposal=dict(nms_pre=2 * proposals, max_per_img=proposals, nms=by_level),
        rcnn=dict(sampler=sampler),
    )
    for stage in ("rpn", "rcnn") if settings.has_ignored else ():  # Or they would be background.
        training[stage].setdefault("assigner", {})["ignore_iof_thr"] = 0.5
    return dict(
        backbone=dict(_delete_=True, type="SCFormer", arch=setup.arch),
        neck=dict(in_channels=setup.widths, out_channels=width, norm_cfg=norm, **levels),
        rpn_head=dict(
            in_channels=width,
            feat_channels=width,
            anchor_generator=anchors,
        ),
        roi_head=roi_head,
        train_cfg=training,
        test_cfg=dict(
            rpn=dict(
                nms_pre=max(1000, 5 * settings.detections),
                max_per_img=max(proposals, 3 * settings.detections),
                nms=by_level,
            ),
            rcnn=dict(max_per_img=settings.detections),
        ),
    )


@dataclass(frozen=True)
class Measures:
    """Of each object, once its image is fitted to the typical size."""

    sides: np.ndarray  # Width and height.
    thickness: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, images: Sequence[LabelledImage], long: float, short: float) -> "Measures":
        rows = []
        for p in images[:: math.ceil(len(images) / 5000)]:
            fit = min(long / max(p.width, p.height), short / min(p.width, p.height))
            for each in p.trained_objects:
                width, height = each.box[2:]
                # A slanting line has a large box, and little in it.
                thickness = min(width, height, 1.5 * each.area / math.hypot(width, height))
                rows.append((width * fit, height * fit, thickness * fit, each.label))
        table = np.array(rows or [(long / 8, long / 8, long / 8, 0)])
        return cls(table[:, :2], table[:, 2], table[:, 3].astype(int))

    @property
    def sizes(self) -> np.ndarray:
        return np.sqrt(self.sides.prod(axis=1))

    @property
    def room(self) -> float:
        """The side of a crop that holds most of them whole."""
        return 1.25 * float(np.percentile(self.sides.max(axis=1), 90))

    def _shares(self, count: int, is_chosen: np.ndarray) -> np.ndarray:
        totals = np.bincount(self.labels, minlength=count)
        return np.bincount(self.labels, is_chosen, count) / np.maximum(totals, 1)

    def _lost(self, count: int, zoom: float) -> np.ndarray:
        is_lost = (self.sizes * zoom < TOO_SMALL) | (self.thickness * zoom < _TOO_THIN)
        return self._shares(count, is_lost)

    def keeping_detail(
        self, zoom: float, long: float, classes: Sequence[str], setup: Setup
    ) -> tuple[float, tuple[str, ...]]:
        """The zoom, raised if crops can then hold the objects, and what to say of that."""
        lost, notes = partial(self._lost, len(classes)), []
        larger = zoom if setup.size else zoom_that_keeps(lost, zoom, long)
        if larger > zoom and self.room * larger <= setup.max_side:
            notes.append(
                f"Scaled to {long * zoom:.0f} pixels, {lost_classes(lost, zoom, classes)} would be "
                f"too small or thin to find. So images keep {long * larger:.0f} pixels, and "
                "training takes crops. That is slower; --size overrides it."
            )
            zoom = larger
        if names := lost_classes(lost, zoom, classes):
            notes.append(
                f"At this scale many objects of {names} are under {TOO_SMALL} pixels across or "
                f"{_TOO_THIN} thick, and will be missed. Raise --size, or cut the images "
                "into tiles."
            )
        is_long = self.sides.max(axis=1) > _TOO_LONG * self.sides.min(axis=1)
        if names := lost_classes(lambda _: self._shares(len(classes), is_long), zoom, classes):
            notes.append(
                f"Many objects of {names} are over {_TOO_LONG} times as long as they are wide. "
                "Boxes suit such thin shapes badly; `init semantic`, on masks, does better."
            )
        return zoom, tuple(notes)
