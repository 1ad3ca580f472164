"""What a task's package tells the commands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypedDict

import numpy as np
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from PIL import Image
from torch import nn

from ..config.datasets import leaf_datasets
from ..data.rle import Rle
from ..errors import ConfigError
from ..weights import CheckpointSource
from .verdict import Verdict

Batch = dict[str, object]
DrawSample = Callable[[BaseDataElement, np.ndarray, Sequence[str]], dict[str, Image.Image]]


class Found(TypedDict, total=False):
    """One object, region or class of a Prediction."""

    category_id: int
    category_name: str
    score: float
    bbox: list[float]
    area: float
    segmentation: Rle


@dataclass(frozen=True)
class Prediction:
    """A prediction at the upright picture's own size.

    Attributes:
        width: The picture's.
        height: The picture's.
        objects: COCO-style records, the most confident first: ``category_id`` (the label, from 0),
            ``category_name``, ``bbox`` as [x, y, width, height], ``area``, for detectors ``score``,
            and with masks ``segmentation`` as run lengths. A segmentor gives one for each class
            that it finds. A classifier gives its best classes, with ``score`` and no ``bbox``.
        labels: (H, W). For a segmentor, each pixel's class. For a detector, its object's place in
            ``objects``, from 1, and 0 elsewhere; None if it predicts no masks.
        draw: Returns the picture with all this drawn on it.
    """

    width: int
    height: int
    objects: list[Found]
    labels: np.ndarray | None
    draw: Callable[[], Image.Image]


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
        predict_picture: From (model, batch, picture, classes) and the keywords ``score_threshold``
            and ``top_k`` to a Prediction.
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
    """

    published_layouts: Mapping[str, str] = field(default_factory=dict)
    enable_tta: Callable[[Config], None] = configured_tta
    settle_classes: Callable[[Config, CheckpointSource | None], None] = lambda cfg, checkpoint: None
    predict_picture: Callable[..., Prediction] | None = None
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
