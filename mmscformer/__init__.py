"""The SCFormer backbone for OpenMMLab. Importing this package registers it."""

from typing import Any

from . import aliases  # First, so that it sees every other module being imported.

# isort: split
from . import compat
from . import optim as optim
from .backbones import IFormer, SCFormer
from .extras import require
from .version import __version__

compat.apply()

# The commands as functions. Imported on first use: the backbone needs neither them nor OpenCV.
_MODULE_BY_NAME = {
    "ClassificationData": "scaffold.classifier",
    "DetectionData": "scaffold.detector",
    "Predictor": "inference.predictor",
    "SegmentationData": "scaffold.segmentor",
    "analyze": "analysis",
    "benchmark": "benchmarking",
    "check_data": "apis.check_data",
    "check_environment": "checkup",
    "describe_environment": "apis.env",
    "enable_ops": "compat.start_up",
    "export": "apis.export",
    "fuse": "deploy.fusion",
    "gather_table": "reproduction",
    "init_config": "scaffold.skeleton",
    "load_config": "engine",  # Which also registers the Runner that a config may name.
    "plan_table": "reproduction",
    "predict": "apis.predict",
    "report": "reporting",
    "run_demo": "demo",
    "score_robustness": "robustness",
    "swap": "swapping",
    "test": "apis.test",
    "train": "apis.train",
    "warm_start": "pretraining",
}

__all__ = ["IFormer", "SCFormer", "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        return aliases.former_name(__name__, name)
    return getattr(require(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_BY_NAME]
