"""Dummy labels, for timing or trying a detector without data."""

import numpy as np
import torch
from mmdet.models import BaseMOTModel, SemiBaseDetector
from mmdet.structures import DetDataSample, ReIDDataSample, TrackDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.model import BaseModel
from mmengine.structures import InstanceData, PixelData

from ..tasks import Batch

_NUM_OBJECTS = 7  # About COCO's mean per image.


def dummy_sample(height: int, width: int) -> DetDataSample:
    starts = torch.linspace(0, 0.45, _NUM_OBJECTS)[:, None]
    boxes = torch.cat([starts, starts, 2 * starts + 0.1, 2 * starts + 0.1], 1)
    boxes *= torch.tensor([width, height] * 2)
    masks = np.zeros((_NUM_OBJECTS, height, width), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    sample = DetDataSample()
    sample.gt_instances = InstanceData(
        bboxes=boxes,
        labels=torch.zeros(_NUM_OBJECTS, dtype=torch.long),
        masks=BitmapMasks(masks, height, width),
    )
    return sample


def dummy_batches(model: BaseModel, shape: tuple[int, int, int]) -> tuple[Batch, Batch]:
    """Return a training batch and a test batch in the form that this kind of model takes."""

    def images(count: int, *frames: int) -> list[torch.Tensor]:
        return list(torch.randint(256, (count, *frames, *shape), dtype=torch.uint8))

    def image_batch(count: int) -> Batch:
        samples = [_fully_labelled_sample(model, *shape[1:]) for _ in range(count)]
        return dict(inputs=images(count), data_samples=samples)

    def video_batch() -> Batch:
        return dict(inputs=images(1, 2), data_samples=[_video_sample(model, *shape[1:])])

    if type(model).__name__ == "BaseReID":  # Importing the class would need mmpretrain.
        people = [ReIDDataSample().set_gt_label(label) for label in (0, 0, 1, 1)]
        batch: Batch = dict(inputs=images(4), data_samples=people)
        return batch, batch
    if isinstance(model, BaseMOTModel):
        return video_batch(), video_batch()
    if isinstance(model, SemiBaseDetector):
        branches = {name: image_batch(2) for name in ("sup", "unsup_teacher", "unsup_student")}
        train_batch: Batch = {
            key: {name: branch[key] for name, branch in branches.items()} for key in image_batch(0)
        }
        return train_batch, image_batch(1)
    return image_batch(2), image_batch(1)


def _fully_labelled_sample(model: BaseModel, height: int, width: int) -> DetDataSample:
    """Return a sample with every kind of label and metainfo that mmdet's models may read."""
    sample = dummy_sample(height, width)
    size = (height, width)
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
    sample.gt_instances.instances_ids = torch.arange(_NUM_OBJECTS)
    predicts_masks = any(
        "mask" in f"{name} {type(module).__name__}".lower()
        for name, module in model.named_modules()
    )
    if not predicts_masks:
        del sample.gt_instances.masks  # RTMDet's assigner would use them.
    sample.ignored_instances = sample.gt_instances[:0]
    sample.gt_sem_seg = PixelData(sem_seg=torch.zeros(1, *size, dtype=torch.long))
    if hasattr(model, "roi_head") and not getattr(model, "with_rpn", True):  # Fast R-CNN.
        sample.proposals = InstanceData(bboxes=boxes + 2, scores=torch.ones(_NUM_OBJECTS))
    return sample


def _video_sample(model: BaseModel, height: int, width: int) -> TrackDataSample:
    frames = [_fully_labelled_sample(model, height, width) for _ in range(2)]
    for number, frame in enumerate(frames):
        frame.set_metainfo(dict(frame_id=number, ori_video_length=2))
    clip = TrackDataSample(metainfo=dict(key_frames_inds=[0], ref_frames_inds=[1]))
    clip.video_data_samples = frames
    return clip
