"""Object detection and instance segmentation, on mmdet. Importing this registers its classes."""

from .dataset import CheckedCocoDataset
from .metric import CheckedCocoMetric
from .models import ChunkedBboxOverlaps, Float32RoIExtractor
from .task import DetectionTask
from .transforms import CentredResize, CropWithObject

__all__ = [
    "TASK",
    "CentredResize",
    "CheckedCocoDataset",
    "CheckedCocoMetric",
    "ChunkedBboxOverlaps",
    "CropWithObject",
    "Float32RoIExtractor",
]

TASK = DetectionTask()
