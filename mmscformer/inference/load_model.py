"""Builds a config's model and loads a checkpoint into it, with no Runner and none of the data."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from torch import Tensor

from ..checkpoint.loading import check_same_classes, state_for_model
from ..checkpoint.reading import Checkpoint, CheckpointSource
from ..checkpoint.records import Meta
from ..data.classes import check_head_sizes
from ..engine.config import ConfigSource, explain_build_errors, load_config
from ..engine.datasets import configured_classes, leaf_datasets
from ..errors import ConfigError
from ..tasks import task_of


@dataclass(frozen=True)
class TrainedModel:
    """A model on the CPU in eval mode, with its config, classes and checkpoint's ``meta``."""

    cfg: Config
    model: BaseModel
    classes: list[str] | None
    meta: Meta

    @property
    def outputs(self) -> int:
        """A classifier's number of logits; 0 for other models."""
        return getattr(getattr(self.model, "head", None), "num_classes", 0)


def load_trained(
    config: ConfigSource,
    checkpoint: CheckpointSource | None,
    cfg_options: Mapping[str, Any] | None = None,
) -> TrainedModel:
    """Without a checkpoint, the weights are random."""
    cfg = load_config(config, cfg_options)
    if not cfg.get("model"):
        raise ConfigError(f"{cfg.filename or 'The config'} has no model.")
    if checkpoint is not None:
        checkpoint = Checkpoint.read(checkpoint)
        task_of(cfg).resolve_classes(cfg, checkpoint)
    model, scope = build_model(cfg).eval(), cfg.get("default_scope")
    dataset = next(leaf_datasets(cfg.get("test_dataloader")), None)
    classes = configured_classes(dataset, scope) if dataset else None
    if checkpoint is None:
        return TrainedModel(cfg, model, classes, {})
    model.load_state_dict(state_for_model(model, checkpoint), strict=False)
    if classes := classes or checkpoint.classes:
        check_same_classes(checkpoint, classes)
        check_head_sizes(cfg.model, classes)
    return TrainedModel(cfg, model, classes, checkpoint.meta)


def build_model(cfg: Config) -> BaseModel:
    """For one process, and before ``init_weights``."""
    settings = cfg.model
    if cfg.get("data_preprocessor"):  # The Runner hands it over in the same way.
        settings = {"data_preprocessor": cfg.data_preprocessor, **settings}
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")), explain_build_errors():
        return revert_sync_batchnorm(MODELS.build(settings))


@contextmanager
def quiet_log() -> Iterator[None]:
    """For a trial whose command gives its own account."""
    logger = MMLogger.get_current_instance()
    logger.addFilter(quiet := lambda record: record.levelno >= logging.ERROR)
    try:
        yield
    finally:
        logger.removeFilter(quiet)


def normalisation_of(model: BaseModel) -> tuple[Tensor, Tensor, bool]:
    """The mean and deviation that a model expects of values from 0 to 1, and whether in BGR."""
    preprocessor = model.data_preprocessor
    # One name for each toolbox.
    to_rgb = ("to_rgb", "_channel_conversion", "channel_conversion")
    is_bgr = not any(getattr(preprocessor, name, False) for name in to_rgb)
    mean = getattr(preprocessor, "mean", torch.zeros(()))
    return mean / 255, getattr(preprocessor, "std", torch.ones(())) / 255, is_bgr
