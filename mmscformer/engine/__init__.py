"""Our Runner, its loops and hooks, and config handling. Importing this registers them."""

from .runner import MMSCFormerRunner
from .signals import TrainingStopped

__all__ = ["MMSCFormerRunner", "TrainingStopped"]
