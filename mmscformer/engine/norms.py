"""Keeps BatchNorm's statistics sound: with few images, after an overflow, and across processes."""

import math
from typing import Any

import torch
from mmengine.dist import broadcast, get_world_size
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..checkpoint.reading import meta_of
from .runner_utils import bare_model
from .sync_norm import AllRanksBatchNorm

# With fewer images, pre-trained statistics are better than the batch's: see docs/results.md.
MIN_IMAGES = 8


def images_normalised_together(runner: Runner, backbone: nn.Module) -> int:
    """Return the number of images from which the backbone's BatchNorms take their statistics."""
    per_process = math.ceil(runner.total_batch / runner.world_size / runner.accumulate)
    kinds = (nn.SyncBatchNorm, AllRanksBatchNorm)
    is_synchronised = any(isinstance(module, kinds) for module in backbone.modules())
    return per_process * runner.world_size if is_synchronised else per_process


class FrozenStatisticsHook(Hook):
    """Keeps a pre-trained backbone's BatchNorm statistics fixed, if the batches are too small.

    It acts on a config with a recipe's total batch, unless that sets the backbone's ``norm_eval``.
    A resumed run keeps what it began with.

    Attributes:
        names: The frozen norms, by their names in the backbone.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self._norms: list[nn.Module] = []

    def choose(self, runner: Runner) -> None:
        """Decide for a new run, once its weights are loaded."""
        self.names = []
        backbone: Any = getattr(bare_model(runner), "backbone", None)
        if not (runner.recipe_batch and getattr(backbone, "has_loaded_weights", False)):
            return
        if "norm_eval" in (runner.cfg.get("model") or {}).get("backbone", {}):
            return
        images = images_normalised_together(runner, backbone)
        if images >= min(MIN_IMAGES, runner.recipe_batch):
            return
        for name, norm in _tracking_norms(backbone).items():
            if norm.running_mean.any():  # A new output norm has yet to collect its statistics.
                self.names.append(name)
        if self.names:
            runner.logger.info(
                f"BatchNorm would see only {images} image(s) at a time, so the backbone keeps its "
                "pre-trained statistics. model.backbone.norm_eval=False would update them."
            )

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"]["frozen_norms"] = self.names

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self.names = list(meta_of(checkpoint).get("frozen_norms") or [])

    def before_train(self, runner: Runner) -> None:
        if self.names:
            norms = _tracking_norms(bare_model(runner).backbone)
            self._norms = [norms[name] for name in self.names if name in norms]

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        for norm in self._norms:  # The loop calls model.train(), which undoes this.
            norm.training = False


def _tracking_norms(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, _BatchNorm) and module.running_mean is not None
    }


def running_statistics(model: nn.Module) -> list[Tensor]:
    """Return the running mean and variance of each of the model's BatchNorms."""
    norms = _tracking_norms(model).values()
    return [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var)]


class StatisticsSnapshot:
    """A copy of running statistics, made with one operator call."""

    def __init__(self, statistics: list[Tensor]) -> None:
        self.statistics = statistics
        self.values = torch.cat(statistics) if statistics else torch.empty(0)

    def restore(self) -> None:
        sizes = [len(buffer) for buffer in self.statistics]
        for buffer, values in zip(self.statistics, self.values.split(sizes), strict=True):
            buffer.copy_(values)


def share_main_ranks_statistics(model: nn.Module) -> None:
    """Give every rank the statistics that a checkpoint would hold. All of them must call it."""
    if get_world_size() == 1:
        return
    statistics = running_statistics(model)
    if statistics:
        snapshot = StatisticsSnapshot(statistics)
        broadcast(snapshot.values)
        snapshot.restore()
