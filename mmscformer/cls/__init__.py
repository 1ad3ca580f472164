"""Classification with mmpretrain. Importing this registers our dataset and layers."""

from .dataset import CheckedClassFolders
from .distillation import HardDistilledClassifier
from .neck import ConcatenatedPooling
from .task import ClassificationTask

__all__ = ["TASK", "CheckedClassFolders", "ConcatenatedPooling", "HardDistilledClassifier"]

TASK = ClassificationTask()
