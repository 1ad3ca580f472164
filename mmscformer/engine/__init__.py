"""Our Runner, its loops and hooks. Importing this registers them."""

from ..config.reading import load_config
from .runner import MMSCFormerRunner
from .signals import TrainingStopped

__all__ = ["MMSCFormerRunner", "TrainingStopped", "load_config"]
