"""Our Runner, its loops and hooks. Importing this registers them."""

from ..config.reading import load_config
from ..process.signals import TrainingStopped
from .runner import MMSCFormerRunner

__all__ = ["MMSCFormerRunner", "TrainingStopped", "load_config"]
