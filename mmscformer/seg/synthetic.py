"""Made-up labels, for timing or trying a segmentor without data."""

import torch
from mmengine.model import BaseModel
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from ..tasks.interface import Batch


def synthetic_sample(height: int, width: int) -> SegDataSample:
    labels = torch.zeros(1, height, width, dtype=torch.long)
    return SegDataSample(gt_sem_seg=PixelData(data=labels))


def made_up_batches(model: BaseModel, shape: tuple[int, int, int]) -> tuple[Batch, Batch]:
    def batch(count: int) -> Batch:
        samples = [synthetic_sample(*shape[1:]) for _ in range(count)]
        for sample in samples:
            sample.gt_sem_seg.data[:, : shape[1] // 2] = 1
            sample.set_metainfo(dict(img_shape=shape[1:], ori_shape=shape[1:]))
        pictures = torch.randint(256, (count, *shape), dtype=torch.uint8)
        return dict(inputs=list(pictures), data_samples=samples)

    return batch(2), batch(1)
