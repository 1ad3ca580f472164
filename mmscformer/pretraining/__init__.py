"""Pretrains a backbone by distilling a teacher on unlabelled images. It needs only timm."""

from .crops import GrowingCrops, UnlabelledCrops
from .distiller import FeatureDistiller
from .train import warm_start

__all__ = ["FeatureDistiller", "GrowingCrops", "UnlabelledCrops", "warm_start"]
