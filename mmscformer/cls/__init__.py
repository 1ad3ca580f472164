"""Classification, on mmpretrain."""

from mmpretrain.structures import DataSample

from ..tasks.interface import Task
from .classes import settle_classes
from .dataset import CheckedClassFolders
from .distillation import HardDistilledClassifier
from .exporting import exportable, graph_notes
from .inference import draw_sample, predict_batch, readable, record_prediction
from .judge import ClassifierJudge

__all__ = ["TASK", "CheckedClassFolders", "HardDistilledClassifier"]

_LAYOUT = """\
The data is read from class folders. ImageNet is published at https://image-net.org; its
validation pictures have to be sorted into folders too:
  {root}/
    train/<class>/*.jpg
    val/<class>/*.jpg"""

TASK = Task(
    name="classifier",
    published_layouts={"CheckedClassFolders": _LAYOUT},
    settle_classes=settle_classes,
    judge=ClassifierJudge,
    predict_batch=predict_batch,
    record_prediction=record_prediction,
    graph_notes=graph_notes,
    shown_names=readable,
    draw_sample=draw_sample,
    exportable=exportable,
    synthetic_sample=lambda height, width: DataSample().set_gt_label(0),
)
