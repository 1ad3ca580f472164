"""Semantic segmentation, on mmseg."""

from ..engine.task import Task
from .dataset import CheckedADE20KDataset, CheckedSegDataset
from .predicting import draw_sample, predict_picture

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
)
