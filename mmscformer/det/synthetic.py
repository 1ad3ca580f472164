"""Made-up labels, for timing a detector without data."""

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData

_OBJECTS = 7  # About COCO's mean.


def synthetic_sample(height: int, width: int) -> DetDataSample:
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
