"""Pretrains a backbone by distilling a teacher on unlabelled images. It needs only timm."""

from .classifier_distiller import ClassifierDistiller
from .crops import GrowingCrops, UnlabelledCrops
from .distiller import FeatureDistiller
from .train import warm_start

__all__ = [
    "ClassifierDistiller",
    "FeatureDistiller",
    "GrowingCrops",
    "UnlabelledCrops",
    "warm_start",
]
