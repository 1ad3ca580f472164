"""Semantic segmentation with mmseg. Importing this registers the datasets, transforms and loss."""

from .dataset import CentredResize, CheckedADE20KDataset, CheckedPolygonDataset, CheckedSegDataset
from .losses import CrossEntropyWithDice, patch_class_weights
from .task import SegmentationTask

__all__ = [
    "TASK",
    "CentredResize",
    "CheckedADE20KDataset",
    "CheckedPolygonDataset",
    "CheckedSegDataset",
    "CrossEntropyWithDice",
]

TASK = SegmentationTask()
patch_class_weights()
