"""Classification with mmpretrain. Importing this registers the dataset and the classifier."""

from .dataset import CheckedClassFolders
from .distillation import HardDistilledClassifier
from .task import ClassificationTask

__all__ = ["TASK", "CheckedClassFolders", "HardDistilledClassifier"]

TASK = ClassificationTask()
