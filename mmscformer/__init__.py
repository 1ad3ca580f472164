"""The SCFormer backbone for OpenMMLab. Importing this package registers it."""

from . import compat
from .backbones import SCFormer
from .version import __version__

compat.apply()

__all__ = ["SCFormer", "__version__"]
