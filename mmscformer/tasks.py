"""What differs between detection, segmentation, classification and retrieval.

The commands call a ``Task``'s methods, and never ask which toolbox a config belongs to.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from PIL import Image
from torch import nn

from .checkpoint.reading import Checkpoint, CheckpointSource
from .data.evaluation import Evaluator
from .data.predictions import Prediction
from .data.source import DatasetSource
from .engine.datasets import leaf_datasets
from .errors import CheckpointError, ConfigError
from .extras import require

Batch = dict[str, Any]
_PACKAGE_BY_SCOPE = {"mmdet": "det", "mmseg": "seg", "mmpretrain": "cls"}
_PACKAGE_BY_MODEL: dict[object, str] = {"AGW": "reid"}


class Task:
    """What any config needs for training and testing. Each task's package has one as ``TASK``."""

    # Where a public dataset is published and how it is laid out, for the error when it is missing.
    # The keys are dataset types or the names of annotation files.
    published_layouts: ClassVar[Mapping[str, str]] = {}
    backbone_suffix = ""  # Added to a plot's title where model.backbone is not the whole backbone.

    def check_training(self, cfg: Config) -> None:
        """Refuse a config that the toolbox would fail on later, with an obscure error."""

    def check_export(self) -> None:
        """Refuse to export where the graph would lack a part of the model."""

    def resolve_classes(self, cfg: Config, checkpoint: CheckpointSource | None) -> None:
        """Fill in the config's classes, from the checkpoint or else from the data."""

    def model_from_warm_start(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the whole model that a ``warm-start`` file holds for this task, or refuse."""
        raise CheckpointError(
            f"{checkpoint.name} holds a pre-trained backbone, but not this config's heads. Train "
            "from it first, with `mmscformer train CONFIG --pretrained FILE`, and give a "
            "checkpoint of that run."
        )

    def hooks(self) -> list[Hook]:
        """Return the hooks that every training and test run gets."""
        return []

    def saving_memory(self, model: BaseModel) -> AbstractContextManager[None]:
        """Return a context in which the model predicts as it does under those hooks."""
        return nullcontext()

    def enable_tta(self, cfg: Config) -> None:
        """Change the config so that it tests with augmentation."""
        if "tta_model" not in cfg or "tta_pipeline" not in cfg:
            raise ConfigError("--tta needs tta_model and tta_pipeline in the config. Add them.")
        for dataset in leaf_datasets(cfg.test_dataloader):
            dataset["pipeline"] = cfg.tta_pipeline
        cfg.model = {**cfg.tta_model, "module": cfg.model}

    def draw_in_metric(self, cfg: Config, folder: Path) -> None:
        """Make the config's metric draw into ``folder``. This is for tasks without ``predict``."""
        raise ConfigError("--show-dir draws for mmdet, mmseg and mmpretrain configs only.")


class PredictionTask(Task, ABC):
    """A task whose models predict on single images, and so serve predict, report and export."""

    name: ClassVar[str]  # What its models are called. ONNX metadata stores it.

    @abstractmethod
    def find_splits(
        self, data: Path, label_format: str | None, **options: Any
    ) -> dict[str, DatasetSource]:
        """Return each split of a user's dataset, as a source with these reading ``options``."""

    def adapt_dataset(self, dataset: dict[str, Any], source: DatasetSource, data: Path) -> None:
        """Make a dataset's config, which was pointed at a split of ``data``, read it correctly."""

    @abstractmethod
    def predict(
        self,
        model: BaseModel,
        batch: Batch,
        images: Sequence[np.ndarray],
        classes: Sequence[str],
        score_threshold: float,
        top_k: int,
    ) -> list[Prediction]:
        """Predict on a batch of equally sized inputs that were made from the BGR ``images``."""

    @abstractmethod
    def record_prediction(self, sample: BaseDataElement, prediction: Prediction) -> None:
        """Put a prediction into a test sample, as the model would have, for the metrics."""

    @abstractmethod
    def draw_sample(
        self, sample: BaseDataElement, image: np.ndarray, classes: Sequence[str]
    ) -> dict[str, Image.Image]:
        """Draw a tested sample's labels and its prediction. The keys are the drawings' titles."""

    @abstractmethod
    def evaluator(self, datasets: Sequence[BaseDataset], classes: Sequence[str]) -> Evaluator:
        """Return what scores the predictions on ``datasets`` for the report."""

    def display_names(self, classes: Sequence[str]) -> Sequence[str]:
        """Return the names that predictions give to the classes."""
        return classes

    @abstractmethod
    def export_module(self, model: BaseModel) -> tuple[nn.Module, list[str]]:
        """Return a traceable module from normalised images to tensors, and the tensors' names."""

    @abstractmethod
    def export_metadata(self, model: BaseModel) -> dict[str, Any]:
        """Return what a program must know to interpret the graph's outputs."""

    def check_graph(self, graph: bytes, model: BaseModel, pixels: np.ndarray) -> float | None:
        """Return the graph's largest relative error, or raise ExportError if it is too large.

        None means that the outputs can simply be compared element by element.
        """
        return None

    @abstractmethod
    def dummy_sample(self, height: int, width: int) -> BaseDataElement:
        """Return a data sample with dummy labels."""

    def dummy_batches(self, model: BaseModel, shape: tuple[int, int, int]) -> tuple[Batch, Batch]:
        """Return a training batch and a test batch of random images of (C, H, W)."""

        def batch(size: int) -> Batch:
            images = torch.randint(256, (size, *shape), dtype=torch.uint8)
            samples = [self.dummy_sample(*shape[1:]) for _ in images]
            return dict(inputs=list(images), data_samples=samples)

        return batch(2), batch(1)


def task_of(cfg: Config) -> Task:
    """Return the config's task, by its model's type or else by its toolbox."""
    package = _PACKAGE_BY_MODEL.get((cfg.get("model") or {}).get("type"))
    package = package or _PACKAGE_BY_SCOPE.get(cfg.get("default_scope"))
    return require(f"mmscformer.{package}").TASK if package else Task()
