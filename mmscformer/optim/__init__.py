"""The optimiser and schedule of the configs that we write. Importing this registers them."""

from .muon import MuonWithAdamW
from .schedule import HoldThenDecayLR

__all__ = ["HoldThenDecayLR", "MuonWithAdamW"]
