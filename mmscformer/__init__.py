"""The SCFormer backbone for OpenMMLab. Importing this package registers it."""

from typing import TYPE_CHECKING, Any

from . import compat
from .extras import require
from .version import __version__

if TYPE_CHECKING:
    from .backbones import IFormer, SCFormer

compat.apply()

# Imported on first use: the backbone needs no OpenCV, and an ONNX file no torch.
_MODULE_BY_NAME = {
    "ClassificationData": "scaffold.classifier",
    "DetectionData": "scaffold.detector",
    "IFormer": "backbones",
    "Predictor": "inference.predictor",
    "SCFormer": "backbones",
    "SegmentationData": "scaffold.segmentor",
    "analyze": "analysis",
    "benchmark": "benchmarking",
    "check_data": "apis.check_data",
    "check_environment": "checkup",
    "describe_environment": "apis.env",
    "download": "apis.download",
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
    if name in _MODULE_BY_NAME:
        return getattr(require(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_BY_NAME]
