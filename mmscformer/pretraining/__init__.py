"""Starting weights from unlabelled pictures and a public teacher. It needs timm, and no toolbox."""

from .crops import UnlabelledCrops
from .distiller import FeatureDistiller
from .job import warm_start

__all__ = ["FeatureDistiller", "UnlabelledCrops", "warm_start"]
