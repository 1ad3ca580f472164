"""Our Runner, its loops and hooks, and config handling. Importing this registers them."""

from .drawing_hook import DrawPredictionsHook
from .runner import MMSCFormerRunner
from .signals import TrainingStopped

__all__ = ["DrawPredictionsHook", "MMSCFormerRunner", "TrainingStopped"]
