"""Starting weights from unlabelled images and a public teacher. It needs timm, and no toolbox."""

from .crops import GrowingCrops, UnlabelledCrops
from .distiller import FeatureDistiller
from .train import warm_start

__all__ = ["FeatureDistiller", "GrowingCrops", "UnlabelledCrops", "warm_start"]
