"""Object detection and instance segmentation, on mmdet."""

from ..tasks.interface import Task
from .cropping import CropWithObject
from .dataset import CheckedCocoDataset
from .exporting import exportable, graph_notes
from .graph_check import check_graph
from .inference import (
    draw_sample,
    predict_batch,
    quicken_inference,
    record_prediction,
)
from .judge import DetectorJudge
from .large_pictures import LargePicturesHook
from .metric import CheckedCocoMetric
from .mixing import check_mixing
from .quick_training import quicken_training
from .resizing import CentredResize
from .roi_extractor import Float32RoIExtractor
from .synthetic import made_up_batches, synthetic_sample
from .tta import enable_flip_tta

__all__ = [
    "TASK",
    "CentredResize",
    "CheckedCocoDataset",
    "CheckedCocoMetric",
    "CropWithObject",
    "Float32RoIExtractor",
]

_COCO_LAYOUT = """\
To download COCO 2017 (20 GB, from https://cocodataset.org), run:
  mmscformer download coco --data-root {root}
It is laid out as:
  {root}/
    annotations/instances_train2017.json
    annotations/instances_val2017.json
    train2017/*.jpg
    val2017/*.jpg"""

TASK = Task(
    name="detector",
    published_layouts={
        "instances_train2017.json": _COCO_LAYOUT,
        "instances_val2017.json": _COCO_LAYOUT,
    },
    check_training=check_mixing,
    judge=DetectorJudge,
    enable_tta=enable_flip_tta,
    predict_batch=predict_batch,
    record_prediction=record_prediction,
    exportable=exportable,
    check_graph=check_graph,
    graph_notes=graph_notes,
    draw_sample=draw_sample,
    synthetic_sample=synthetic_sample,
    made_up_batches=made_up_batches,
    quicken_training=quicken_training,
    quicken_inference=quicken_inference,
    hooks=[LargePicturesHook],
)
