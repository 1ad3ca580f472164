"""The top-level config keys that we read and mmengine does not."""

from collections.abc import Mapping
from enum import Enum
from typing import Any


class ConfigKey(Enum):
    """A top-level key. ``--cfg-options`` accepts every member, so read a key through its member."""

    ACCUMULATE = "accumulate"  # Micro-batches per update, or 'auto'.
    CLASS_LAYERS = "class_layers"  # The layers with per-class outputs, and their rows per class.
    COMPILE_BACKBONE = "compile_backbone"  # True, or the options of torch.compile.
    DEFAULT_BATCH_SIZE = "default_batch_size"  # The recipe's images per device.
    HEADS_FROM = "heads_from"  # The weights that the neck and heads start from.
    PRETRAINING = "pretraining"  # The run makes general weights, as one on ImageNet does.
    RECIPE_SCHEDULE = "recipe_schedule"  # The length that the milestones were chosen for.
    REPORT = "report"  # Training ends with a report.
    RESTART = "restart"  # The work directory's checkpoints are moved aside.
    RUN_DEVICE = "run_device"
    TILE = "tile"  # The side of the training images, if they were cut from larger ones.

    def get(self, cfg: Mapping[str, Any]) -> Any:
        """Return this key's value in a config, or None if it is not set."""
        return cfg.get(self.value)
