"""The networks. They need PyTorch and mmengine, but neither mmcv nor a toolbox."""

from .scformer import SCFormer
from .scformer_arch import SCFORMER_VARIANTS, SCFormerArch

__all__ = ["SCFORMER_VARIANTS", "SCFormer", "SCFormerArch"]
