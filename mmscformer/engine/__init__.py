"""Our Runner, its loops and hooks. Importing this registers them."""

from ..signals import TrainingStopped
from .config import load_config
from .runner import MMSCFormerRunner

__all__ = ["MMSCFormerRunner", "TrainingStopped", "load_config"]
