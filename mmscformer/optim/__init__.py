"""The optimiser and schedules of the configs that we write. Importing this registers them."""

from .layer_decay import StagedLayerDecay
from .muon import MuonWithAdamW
from .precision import BFloat16OptimWrapper
from .schedule import HoldThenDecayLR

__all__ = ["BFloat16OptimWrapper", "HoldThenDecayLR", "MuonWithAdamW", "StagedLayerDecay"]
