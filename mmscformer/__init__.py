"""The SCFormer backbone for OpenMMLab. Importing this package registers it."""

from typing import TYPE_CHECKING, Any

from . import compat
from .extras import require
from .version import __version__

if TYPE_CHECKING:
    from .backbones.registered import IFormer, SCFormer

compat.apply()

# Imported on first use, so that the backbone works without OpenCV, and ONNX models without torch.
_MODULE_BY_NAME = {
    "ClassificationData": "apis.init.classifier",
    "DetectionData": "apis.init.detector",
    "IFormer": "backbones.registered",
    "Predictor": "inference.predictor",
    "SCFormer": "backbones.registered",
    "SegmentationData": "apis.init.segmentor",
    "analyze": "experiments.features",
    "benchmark": "experiments.benchmark",
    "check_data": "apis.check_data",
    "check_environment": "apis.self_test",
    "describe_environment": "apis.env",
    "download": "apis.download",
    "enable_ops": "compat",
    "export": "apis.export",
    "fuse": "backbones.fuse",
    "gather_table": "experiments.tables",
    "init_config": "apis.init",
    "load_config": "engine",  # This import also registers our Runner.
    "plan_table": "experiments.recipes",
    "predict": "apis.predict",
    "report": "apis.report",
    "run_demo": "apis.demo",
    "score_robustness": "experiments.robustness",
    "swap": "apis.swap",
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
