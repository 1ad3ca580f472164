"""Semantic segmentation, on mmseg."""

import torch
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from ..tasks.interface import Task
from .dataset import CheckedADE20KDataset, CheckedSegDataset
from .exporting import exportable
from .inference import draw_sample, predict_picture

__all__ = ["TASK", "CheckedADE20KDataset", "CheckedSegDataset"]

_ADE20K_LAYOUT = """\
ADE20K's scene parsing set (ADEChallengeData2016.zip) is published at
http://sceneparsing.csail.mit.edu. Unpack it as:
  {root}/
    annotations/training/*.png
    annotations/validation/*.png
    images/training/*.jpg
    images/validation/*.jpg"""

TASK = Task(
    published_layouts=dict.fromkeys(["ADE20KDataset", "CheckedADE20KDataset"], _ADE20K_LAYOUT),
    predict_picture=predict_picture,
    draw_sample=draw_sample,
    exportable=exportable,
    synthetic_sample=lambda height, width: SegDataSample(
        gt_sem_seg=PixelData(data=torch.zeros(1, height, width, dtype=torch.long))
    ),
)
