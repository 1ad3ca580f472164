"""The Runner, its loops and its hooks. Importing this package registers them."""

from ..signals import TrainingStopped
from .config import load_config
from .runner import MMSCFormerRunner

__all__ = ["MMSCFormerRunner", "TrainingStopped", "load_config"]
