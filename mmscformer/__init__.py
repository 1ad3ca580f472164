"""The SCFormer backbone for OpenMMLab. Importing this package registers it."""

from typing import Any

from . import compat
from . import optim as optim
from .backbones import IFormer, SCFormer
from .extras import require
from .version import __version__

compat.apply()

# The commands as functions. Imported on first use: the backbone needs neither them nor OpenCV.
_MODULE_BY_FUNCTION = {
    "Predictor": "predictor",
    "analyze": "analysis",
    "benchmark": "benchmarking",
    "check_data": "checking",
    "describe_environment": "environment",
    "export": "exporting",
    "fuse": "deploy.fusion",
    "gather_table": "reproduction",
    "init_detector": "det.init",
    "init_segmentor": "seg.init",
    "load_config": "engine.config",
    "plan_table": "reproduction",
    "predict": "predicting",
    "run_demo": "demo",
    "score_robustness": "robustness",
    "test": "jobs",
    "train": "jobs",
    "warm_start": "pretraining",
}

__all__ = ["IFormer", "SCFormer", "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_FUNCTION:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(require(f"{__name__}.{_MODULE_BY_FUNCTION[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_BY_FUNCTION]
