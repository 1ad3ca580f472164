"""What a task's package tells the commands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..errors import ConfigError
from ..paths import PathLike
from .datasets import leaf_datasets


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
    """

    published_layouts: Mapping[str, str] = field(default_factory=dict)
    enable_tta: Callable[[Config], None] = configured_tta
    settle_classes: Callable[[Config, PathLike | None], None] = lambda cfg, checkpoint: None
    predict_picture: Callable[..., Any] | None = None
    draw_sample: Callable[..., Any] | None = None
    draw_from_metric: Callable[[Config, Path], None] | None = None
    exportable: Callable[[Any], tuple[Any, list[str]]] | None = None
    synthetic_sample: Callable[[int, int], Any] | None = None
