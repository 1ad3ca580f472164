"""Chooses a detector's scale, anchors and capacity from the objects that it has to find."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..det.formats.coco_pictures import Picture
from ..weights import Checkpoint
from .earlier import rate_for, recorded_model, width_of
from .object_sizes import Measures
from .planning import Budget, typical_size

_STRIDES = (4, 8, 16, 32, 64)  # Of the neck's maps. The last is for anchors alone.
_LARGE_ENOUGH = 16  # Where four objects in five are this many pixels across, stride 4 is left out.
_STOCK_ANCHORS = dict(scales=[8.0], ratios=[0.5, 1.0, 2.0])


@dataclass(frozen=True)
class Capacity:
    """What a device affords a detector."""

    wanted_object_size: int  # Pictures are enlarged until nine objects in ten have it.
    neck_width: int
    box_head_width: int
    mask_convs: int
    proposals: int
    sampled_rois: int
    batch_pixels: int
    lr: float
    crop_side: int = 1024
    least_zoom: float = 1.0  # Below 1, pictures also shrink until objects have the wanted size.


_CAPACITIES = {
    "cpu": Capacity(6, 48, 256, 2, 300, 128, batch_pixels=2 * 256 * 256, lr=1.5e-3),
    "cuda": Capacity(16, 256, 1024, 4, 1000, 512, batch_pixels=2 * 1333 * 800, lr=3e-4),
}
# A CPU runs out of time before it runs out of things to learn, so pixels go only where needed.
_FINE_TUNING_CAPACITIES = _CAPACITIES | {
    "cpu": replace(
        _CAPACITIES["cpu"], wanted_object_size=14, lr=3e-3, crop_side=288, least_zoom=0.5
    )
}


@dataclass(frozen=True)
class Plan:
    capacity: Capacity
    scale: tuple[int, int]
    anchor_scales: list[float]
    anchor_ratios: list[float]
    typical_objects: int
    detections: int
    batch: int
    crop: tuple[int, int] | None = None  # In training, where it varies the pictures.
    norm_groups: int | None = 8  # From scratch, the neck and masks learn faster with GroupNorm.
    guesses: tuple[str, ...] = ()  # For the user to check.
    first_level: int = 0  # 1 leaves out the map of stride 4, the dearest.
    shares_boxes: bool = False  # One box regressor for all classes learns from all their objects.
    finest_roi: int | None = None  # RoIs under twice this size are pooled from the finest map.
    detail_notes: tuple[str, ...] = ()
    has_ignored: bool = False

    @property
    def smallest_anchor(self) -> float:
        return _STRIDES[self.first_level] * self.anchor_scales[0]


def plan_detector(
    training: list[Picture],
    others: list[Picture],
    budget: Budget,
    size: int | None = None,
    is_fine_tuning: bool = False,
    classes: Sequence[str] | None = None,
) -> Plan:
    capacity = (_FINE_TUNING_CAPACITIES if is_fine_tuning else _CAPACITIES)[budget.device]
    is_thrifty = is_fine_tuning and budget.device == "cpu"
    training = [picture for picture in training if picture.objects]
    long, short = typical_size([(picture.width, picture.height) for picture in training])
    objects = Measures.of(training, long, short)
    sides, sizes = objects.sides, objects.sizes
    wanted = np.clip(
        capacity.wanted_object_size / np.percentile(sizes, 10),
        max(capacity.least_zoom, 128 / long),
        max(2, 128 / long),
    )
    zoom = size / long if size else min(float(wanted), budget.long_side / long)
    names = classes or [str(label) for label in range(objects.labels.max() + 1)]
    fitted, (zoom, detail_notes) = zoom, objects.keeping_detail(zoom, long, names, size, budget)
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
    side = max(min(capacity.crop_side, budget.long_side), objects.room * zoom)
    side = 32 * math.ceil(min(side, scale[0]) / 32)
    crop = (side, side) if is_fine_tuning or zoom > fitted else None
    batch = int(np.clip(capacity.batch_pixels // math.prod(crop or scale), 2, 8))
    most_objects = max(len(picture.objects) for picture in training + others)
    return Plan(
        capacity,
        scale,
        anchor_scales=[round(smallest, 1), round(smallest * math.sqrt(2), 1)],
        anchor_ratios=sorted(round(ratio, 2) for ratio in ratios),
        typical_objects=int(np.mean([len(picture.objects) for picture in training])),
        detections=max(100, 50 * math.ceil(1.5 * most_objects / 50)),
        batch=batch,
        crop=crop,
        first_level=first_level,
        shares_boxes=is_fine_tuning,
        finest_roi=28 if is_thrifty else None,
        detail_notes=detail_notes,
        has_ignored=any(p.ignored or any(each.is_crowd for each in p.objects) for p in training),
    )


def like_earlier(plan: Plan, earlier: Checkpoint) -> Plan:
    """Take an earlier R-CNN's widths and anchors, without which its weights would not fit."""
    state, capacity = earlier.state, plan.capacity
    neck_width = width_of(earlier, "neck.fpn_convs.0.conv")
    if not (neck_width and (box_width := width_of(earlier, "roi_head.bbox_head.shared_fcs.0"))):
        return plan
    mask_convs = sum(f"roi_head.mask_head.convs.{i}.conv.weight" in state for i in range(16))
    capacity = replace(
        capacity,
        neck_width=neck_width,
        box_head_width=box_width,
        mask_convs=mask_convs or capacity.mask_convs,
        lr=rate_for(neck_width, capacity, _CAPACITIES["cuda"]),
    )
    groups = recorded_model(earlier, "neck.norm_cfg.num_groups")
    anchors = recorded_model(earlier, "rpn_head.anchor_generator") or {}
    guessed = []
    if "neck.fpn_convs.0.gn.weight" not in state:
        groups = None
    elif groups is None:
        groups = math.gcd(8, neck_width)
        guessed.append(f"GroupNorm has init's {groups} groups")
    if not (anchors.get("scales") and anchors.get("ratios")):
        is_stock = width_of(earlier, "rpn_head.rpn_cls") == len(_STOCK_ANCHORS["ratios"])
        anchors = dict(scales=plan.anchor_scales, ratios=plan.anchor_ratios)
        anchors = _STOCK_ANCHORS if is_stock else anchors
        guessed.append("the anchors are " + ("mmdet's usual ones" if is_stock else "planned anew"))
    note = (
        f"{earlier.name} does not record its config, so {' and '.join(guessed)}. If it was "
        "trained with others, write those into the new config."
    )
    return replace(
        plan,
        capacity=capacity,
        norm_groups=groups,
        anchor_scales=anchors["scales"],
        anchor_ratios=anchors["ratios"],
        guesses=(note,) if guessed else (),
        first_level=int("neck.fpn_convs.3.conv.weight" not in state),
        shares_boxes=_shares_boxes(earlier),
        finest_roi=recorded_model(earlier, "roi_head.bbox_roi_extractor.finest_scale"),
    )


def _shares_boxes(earlier: Checkpoint) -> bool:
    """With one class the two kinds of regressor are the same, and a shared one serves more."""
    return width_of(earlier, "roi_head.bbox_head.fc_reg") == 4


def model_settings(
    plan: Plan,
    arch: str | Mapping[str, object],
    widths: list[int],
    num_classes: int | str,
    masks: bool,
) -> dict[str, Any]:
    """The changes to mmdet's Mask R-CNN or Faster R-CNN."""
    capacity, width = plan.capacity, plan.capacity.neck_width
    extractor: dict[str, object] = dict(type="Float32RoIExtractor", out_channels=width)
    anchors: dict[str, object] = dict(scales=plan.anchor_scales, ratios=plan.anchor_ratios)
    levels = {}
    if plan.finest_roi:
        extractor["finest_scale"] = plan.finest_roi
    if plan.first_level:
        strides = list(_STRIDES[plan.first_level :])
        extractor["featmap_strides"], anchors["strides"] = strides[:-1], strides
        levels = dict(start_level=plan.first_level, num_outs=len(strides))
    norm = plan.norm_groups and dict(type="GN", num_groups=plan.norm_groups)
    by_level = dict(split_thr=500)  # The same boxes; NMS is quadratic, so smaller sets are quicker.
    roi_head: dict[str, Any] = dict(
        bbox_roi_extractor=extractor,
        bbox_head=dict(
            num_classes=num_classes, in_channels=width, fc_out_channels=capacity.box_head_width
        ),
    )
    if plan.shares_boxes:
        roi_head["bbox_head"]["reg_class_agnostic"] = True
    if masks:
        roi_head["mask_roi_extractor"] = extractor
        roi_head["mask_head"] = dict(
            num_classes=num_classes,
            in_channels=width,
            conv_out_channels=width,
            num_convs=capacity.mask_convs,
            norm_cfg=norm,
        )
    proposals = max(capacity.proposals, 3 * plan.detections // 2)
    sampler: dict[str, float] = dict(num=capacity.sampled_rois)
    if plan.typical_objects > capacity.sampled_rois / 8:  # Or most objects would go unsampled.
        sampler["pos_fraction"] = 0.5
    training: dict[str, Any] = dict(
        rpn_proposal=dict(nms_pre=2 * proposals, max_per_img=proposals, nms=by_level),
        rcnn=dict(sampler=sampler),
    )
    for stage in ("rpn", "rcnn") if plan.has_ignored else ():  # Or they would be background.
        training.setdefault(stage, {})["assigner"] = dict(ignore_iof_thr=0.5)
    return dict(
        backbone=dict(_delete_=True, type="SCFormer", arch=arch),
        neck=dict(in_channels=widths, out_channels=width, norm_cfg=norm, **levels),
        rpn_head=dict(
            in_channels=width,
            feat_channels=width,
            anchor_generator=anchors,
        ),
        roi_head=roi_head,
        train_cfg=training,
        test_cfg=dict(
            rpn=dict(
                nms_pre=max(1000, 5 * plan.detections),
                max_per_img=max(proposals, 3 * plan.detections),
                nms=by_level,
            ),
            rcnn=dict(max_per_img=plan.detections),
        ),
    )
