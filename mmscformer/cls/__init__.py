"""Classification, on mmpretrain. Importing this registers our parts."""

from .dataset import CheckedClassFolders
from .distillation import HardDistilledClassifier
from .task import ClassificationTask

__all__ = ["TASK", "CheckedClassFolders", "HardDistilledClassifier"]

TASK = ClassificationTask()
