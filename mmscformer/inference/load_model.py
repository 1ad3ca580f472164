"""Builds a config's model and loads a checkpoint into it, without a Runner or a dataset."""

import copy
import logging
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from torch import Tensor, nn

from ..checkpoint.initial_weights import InitialWeights
from ..checkpoint.loading import arch_of, check_same_classes, state_for_model
from ..checkpoint.reading import Checkpoint, CheckpointSource
from ..checkpoint.records import Meta
from ..data.classes import check_head_sizes
from ..engine.config import ConfigSource, explain_build_errors, load_config
from ..engine.datasets import configured_classes, leaf_datasets
from ..errors import CheckpointError, ConfigError
from ..fileio import PathLike
from ..tasks import task_of

# Within this margin, a model that does not fit its checkpoint is built, to say what differs.
_SPARE_WEIGHTS, _SPARE_TENSORS = 100_000_000, 5000


@dataclass(frozen=True)
class TrainedModel:
    """A model on the CPU in eval mode, with its config, classes and checkpoint's ``meta``."""

    cfg: Config
    model: BaseModel
    classes: list[str] | None
    meta: Meta

    @property
    def outputs(self) -> int:
        """The size of a classifier's output, or 0 for other models."""
        return getattr(getattr(self.model, "head", None), "num_classes", 0)


def starter_file_of(cfg: Config, choice: PathLike) -> PathLike:
    """Return the file that ``choice``, such as 'starter', means for the config's backbone."""
    settings = (cfg.get("model") or {}).get("backbone")
    arch = None
    if settings:
        scope = DefaultScope.overwrite_default_scope(cfg.get("default_scope"))
        with scope, explain_build_errors():
            arch = arch_of(MODELS.build(copy.deepcopy(settings)))
    return InitialWeights.parse(choice).file(arch)


def read_whole_model(cfg: Config, source: CheckpointSource) -> Checkpoint:
    """Read the weights for all of the config's model. ``source`` may be 'starter'."""
    if not isinstance(source, Checkpoint) and InitialWeights.parse(source).is_starter:
        source = starter_file_of(cfg, source)
    checkpoint = Checkpoint.read(source)
    if checkpoint.is_warm_start:
        return task_of(cfg).model_from_warm_start(checkpoint)
    return checkpoint


def load_trained(
    config: ConfigSource,
    checkpoint: CheckpointSource | None,
    cfg_options: Mapping[str, Any] | None = None,
) -> TrainedModel:
    """Build the config's model and load the checkpoint. Without one, the weights are random."""
    cfg = load_config(config, cfg_options)
    if not cfg.get("model"):
        raise ConfigError(f"{cfg.filename or 'The config'} has no model.")
    if checkpoint is not None:
        checkpoint = read_whole_model(cfg, checkpoint)
        task_of(cfg).resolve_classes(cfg, checkpoint)
    with limited_to(checkpoint) if checkpoint else nullcontext():
        model = build_model(cfg)
    model.eval()  # It returns None for mmdet's distilled detectors.
    dataset = next(leaf_datasets(cfg.get("test_dataloader")), None)
    classes = configured_classes(dataset, cfg.get("default_scope")) if dataset else None
    if checkpoint is None:
        return TrainedModel(cfg, model, classes, {})
    model.load_state_dict(state_for_model(model, checkpoint), strict=False)
    classes = classes or checkpoint.classes
    if classes:
        check_same_classes(checkpoint, classes)
        check_head_sizes(cfg.model, classes)
    return TrainedModel(cfg, model, classes, checkpoint.meta)


def build_model(cfg: Config) -> BaseModel:
    """Build the model for a single process (no SyncBN), without calling ``init_weights``."""
    settings = copy.deepcopy(cfg.model)  # Some models write into their settings.
    if cfg.get("data_preprocessor"):  # The Runner passes it to the model in the same way.
        settings = {"data_preprocessor": cfg.data_preprocessor, **settings}
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")), explain_build_errors():
        return revert_sync_batchnorm(MODELS.build(settings))


@contextmanager
def limited_to(checkpoint: Checkpoint) -> Iterator[None]:
    """Stop building a model once it is far larger than the checkpoint that should fill it."""
    max_weights = 2 * sum(tensor.numel() for tensor in checkpoint.state.values()) + _SPARE_WEIGHTS
    too_large = CheckpointError(
        f"The model is far larger than the weights in {checkpoint.name}, so it is not built. Give "
        "the config that they were trained with."
    )
    thread = threading.get_ident()
    weights = tensors = 0

    def count(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        nonlocal weights, tensors
        if tensor is not None and threading.get_ident() == thread:  # The hooks are global.
            weights += tensor.numel()
            tensors += 1
            if weights > max_weights or tensors > 2 * len(checkpoint.state) + _SPARE_TENSORS:
                raise too_large

    # PyTorch registers a parameter before it writes to its memory.
    hooks = nn.modules.module
    try:
        with (
            hooks.register_module_parameter_registration_hook(count),
            hooks.register_module_buffer_registration_hook(count),
        ):
            yield
    except RuntimeError as error:
        if re.search("allocate memory|overflow", str(error)):
            raise too_large from error
        raise


@contextmanager
def quiet_log() -> Iterator[None]:
    """Hide mmengine's log messages below ERROR, for commands that print their own summary."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = MMLogger.get_current_instance()
    logger.addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)


def input_normalisation(model: BaseModel) -> tuple[Tensor, Tensor, bool]:
    """Return the model's mean and std for pixels from 0 to 1, and whether it takes BGR."""
    preprocessor = model.data_preprocessor
    # Every toolbox has its own name for this flag.
    to_rgb_flags = ("to_rgb", "_channel_conversion", "channel_conversion")
    is_bgr = not any(getattr(preprocessor, name, False) for name in to_rgb_flags)
    mean = getattr(preprocessor, "mean", torch.zeros(()))
    return mean / 255, getattr(preprocessor, "std", torch.ones(())) / 255, is_bgr
