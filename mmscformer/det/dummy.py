"""Dummy labels, for timing or trying a detector without data."""

import numpy as np
import torch
from mmdet.models import BaseMOTModel, SemiBaseDetector
from mmdet.structures import DetDataSample, ReIDDataSample, TrackDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.model import BaseModel
from mmengine.structures import InstanceData, PixelData

from ..tasks import Batch

_OBJECTS = 7  # About COCO's mean.


def dummy_sample(height: int, width: int) -> DetDataSample:
    starts = torch.linspace(0, 0.45, _OBJECTS)[:, None]
    boxes = torch.cat([starts, starts, 2 * starts + 0.1, 2 * starts + 0.1], 1)
    boxes *= torch.tensor([width, height] * 2)
    masks = np.zeros((_OBJECTS, height, width), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    sample = DetDataSample()
    sample.gt_instances = InstanceData(
        bboxes=boxes,
        labels=torch.zeros(_OBJECTS, dtype=torch.long),
        masks=BitmapMasks(masks, height, width),
    )
    return sample


def dummy_batches(model: BaseModel, shape: tuple[int, int, int]) -> tuple[Batch, Batch]:
    def images(count: int, *frames: int) -> list[torch.Tensor]:
        return list(torch.randint(256, (count, *frames, *shape), dtype=torch.uint8))

    def stills(count: int) -> Batch:
        samples = [_with_every_label(model, *shape[1:]) for _ in range(count)]
        return dict(inputs=images(count), data_samples=samples)

    if type(model).__name__ == "BaseReID":  # Its class needs mmpretrain.
        people = [ReIDDataSample().set_gt_label(label) for label in (0, 0, 1, 1)]
        batch: Batch = dict(inputs=images(4), data_samples=people)
        return batch, batch
    if isinstance(model, BaseMOTModel):
        return tuple(  # type: ignore[return-value]
            dict(inputs=images(1, 2), data_samples=[_clip(model, *shape[1:])]) for _ in range(2)
        )
    if isinstance(model, SemiBaseDetector):
        branches = {name: stills(2) for name in ("sup", "unsup_teacher", "unsup_student")}
        by_key = {key: {name: each[key] for name, each in branches.items()} for key in stills(0)}
        return dict(by_key), stills(1)
    return stills(2), stills(1)


def _with_every_label(model: BaseModel, height: int, width: int) -> DetDataSample:
    sample, size = dummy_sample(height, width), (height, width)
    sample.set_metainfo(
        dict(
            img_id=0,
            img_shape=size,
            ori_shape=size,
            scale_factor=(1.0, 1.0),
            border=np.array([0, height, 0, width], np.float32),
            homography_matrix=np.eye(3, dtype=np.float32),
            text=("object",),
            custom_entities=True,
        )
    )
    boxes = sample.gt_instances.bboxes
    sample.gt_instances.instances_ids = torch.arange(_OBJECTS)
    if not any(
        "mask" in f"{key} {type(part).__name__}".lower() for key, part in model.named_modules()
    ):
        del sample.gt_instances.masks  # RTMDet's assigner would use them.
    sample.ignored_instances = sample.gt_instances[:0]
    sample.gt_sem_seg = PixelData(sem_seg=torch.zeros(1, *size, dtype=torch.long))
    if hasattr(model, "roi_head") and not getattr(model, "with_rpn", True):  # Fast R-CNN.
        sample.proposals = InstanceData(bboxes=boxes + 2, scores=torch.ones(_OBJECTS))
    return sample


def _clip(model: BaseModel, height: int, width: int) -> TrackDataSample:
    frames = [_with_every_label(model, height, width) for _ in range(2)]
    for number, frame in enumerate(frames):
        frame.set_metainfo(dict(frame_id=number, ori_video_length=2))
    clip = TrackDataSample(metainfo=dict(key_frames_inds=[0], ref_frames_inds=[1]))
    clip.video_data_samples = frames
    return clip
