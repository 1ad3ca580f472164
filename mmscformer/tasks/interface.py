"""What a task's package tells the commands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from PIL import Image
from torch import nn

from ..config.datasets import leaf_datasets
from ..errors import ConfigError
from ..results.prediction import Found as Found
from ..results.prediction import Prediction as Prediction
from ..weights import CheckpointSource
from .verdict import Verdict

Batch = dict[str, object]
DrawSample = Callable[[BaseDataElement, np.ndarray, Sequence[str]], dict[str, Image.Image]]


class Judge(Protocol):
    """Compares predictions with the labels of ``paths``, picture by picture and in order."""

    paths: list[str]

    def add(self, prediction: Prediction) -> None: ...

    def verdict(self) -> Verdict: ...

    def draw_truth(self, index: int, picture: np.ndarray) -> Image.Image: ...


def configured_tta(cfg: Config) -> None:
    """Test with the config's own ``tta_model`` and ``tta_pipeline``."""
    if "tta_model" not in cfg or "tta_pipeline" not in cfg:
        raise ConfigError("--tta needs tta_model and tta_pipeline in the config. Add them.")
    for dataset in leaf_datasets(cfg.test_dataloader):
        dataset["pipeline"] = cfg.tta_pipeline
    cfg.model = {**cfg.tta_model, "module": cfg.model}


@dataclass(frozen=True)
class Task:
    """The ``TASK`` of a task's package.

    Attributes:
        published_layouts: By a public data set's type or annotation file name, how it is laid out
            and where it is published.
        enable_tta: Turns a config into one that tests with augmentation.
        settle_classes: Fills in a config's classes, from a checkpoint or else from its data.
        draw_sample: From (tested sample, picture, classes) to drawings by their titles.
        draw_from_metric: In its place, makes a config's metric draw into a folder.
        exportable: From a model to a module that returns a tuple of tensors, and their names.
        synthetic_sample: From (height, width) to a data sample with made-up labels.
        made_up_batches: From a model and (channels, height, width) to a training batch and a test
            batch, with every kind of label that it may want.
        backbone_lacks: What of the model's trunk lies outside ``model.backbone``, if anything.
        backbone_remark: What a title should then say of that backbone.
        hooks: For every training and test job.
        check_training: Refuses a config that the toolbox would fail on later, and obscurely.
        judge: From (validation sets, classes) to a Judge of the predictions on them.
        predict_batch: From (model, batch, images, classes) and the keywords ``score_threshold``
            and ``top_k`` to a Prediction for each image. Their inputs must have one shape.
        graph_notes: What a user of a model's graph must know, for its metadata.
        check_graph: Where outputs cannot be compared one by one: from (graph, model, pixels) to
            the largest error. It raises ExportError if they differ.
        record_prediction: Puts a Prediction into a test sample, as the model would have.
        shown_names: From the classes to the names that predictions give them.
        name: What its models are called.
        quicken_training: Gives a model, on its device, quicker parts with the same results.
        quicken_inference: The same, for a fused model on a CPU.
    """

    published_layouts: Mapping[str, str] = field(default_factory=dict)
    enable_tta: Callable[[Config], None] = configured_tta
    settle_classes: Callable[[Config, CheckpointSource | None], None] = lambda cfg, checkpoint: None
    draw_sample: DrawSample | None = None
    draw_from_metric: Callable[[Config, Path], None] | None = None
    exportable: Callable[[BaseModel], tuple[nn.Module, list[str]]] | None = None
    synthetic_sample: Callable[[int, int], BaseDataElement] | None = None
    made_up_batches: Callable[[BaseModel, tuple[int, int, int]], tuple[Batch, Batch]] | None = None
    backbone_lacks: str = ""
    backbone_remark: str = ""
    hooks: Sequence[type[Hook]] = ()
    check_training: Callable[[Config], None] = lambda cfg: None
    judge: Callable[[Sequence[BaseDataset], Sequence[str]], Judge] | None = None
    predict_batch: Callable[..., list[Prediction]] | None = None
    graph_notes: Callable[[BaseModel], dict[str, Any]] = lambda model: {}
    check_graph: Callable[[bytes, BaseModel, np.ndarray], float] | None = None
    record_prediction: Callable[[BaseDataElement, Prediction], None] | None = None
    shown_names: Callable[[Sequence[str]], Sequence[str]] = lambda classes: classes
    name: str = ""
    quicken_training: Callable[[BaseModel], None] = lambda model: None
    quicken_inference: Callable[[BaseModel], None] = lambda model: None
