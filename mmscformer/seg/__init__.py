"""Semantic segmentation, on mmseg."""

from ..compat import seg_class_weight
from ..tasks.interface import Task
from .dataset import CheckedADE20KDataset, CheckedSegDataset
from .exporting import exportable, graph_notes
from .inference import (
    draw_sample,
    predict_batch,
    quicken_inference,
    record_prediction,
)
from .judge import SegmentorJudge
from .losses import CrossEntropyWithDice
from .quick_training import quicken_training
from .resizing import CentredResize
from .synthetic import made_up_batches, synthetic_sample

__all__ = [
    "TASK",
    "CentredResize",
    "CheckedADE20KDataset",
    "CheckedSegDataset",
    "CrossEntropyWithDice",
]

seg_class_weight.apply()

_ADE20K_LAYOUT = """\
To download ADE20K's scene parsing set (1 GB, from http://sceneparsing.csail.mit.edu), run:
  mmscformer download ade20k --data-root {root}
It is laid out as:
  {root}/
    annotations/training/*.png
    annotations/validation/*.png
    images/training/*.jpg
    images/validation/*.jpg"""

TASK = Task(
    name="segmentor",
    published_layouts=dict.fromkeys(["ADE20KDataset", "CheckedADE20KDataset"], _ADE20K_LAYOUT),
    judge=SegmentorJudge,
    predict_batch=predict_batch,
    record_prediction=record_prediction,
    graph_notes=graph_notes,
    draw_sample=draw_sample,
    exportable=exportable,
    synthetic_sample=synthetic_sample,
    made_up_batches=made_up_batches,
    quicken_training=quicken_training,
    quicken_inference=quicken_inference,
)
