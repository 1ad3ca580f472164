"""What the commands ask of a task, and which task a config belongs to."""

from .. import engine as engine  # A config that imports its task's package gets our Runner.
from .interface import Prediction, Task
from .lookup import task_of

__all__ = ["Prediction", "Task", "task_of"]
