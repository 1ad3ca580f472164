"""Reading any checkpoint without running it, and fitting its tensors to a model."""

from .backbone import load_backbone
from .checkpoint import Checkpoint, CheckpointSource
from .reading import read_checkpoint
from .state import check_fit, model_state

__all__ = [
    "Checkpoint",
    "CheckpointSource",
    "check_fit",
    "load_backbone",
    "model_state",
    "read_checkpoint",
]
