"""Predicts with a checkpoint, in PyTorch and its toolbox."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import DefaultScope

from ..compat.device import checked_device
from ..config.datasets import leaf_datasets
from ..config.reading import ConfigSource
from ..data.classes import checked_classes
from ..data.pictures import WHITE_16_BIT
from ..data.transforms import LoadPicture, replace_steps, step_name
from ..deploy.fusion import fuse_in_place
from ..errors import ConfigError, DataError
from ..files import PathLike
from ..loading.from_config import load_trained
from ..loading.stored_config import config_and_weights
from ..results.prediction import Prediction
from ..tasks import task_of
from .backend import by_shape
from .best_threshold import best_threshold

# mmengine's scope is one for the process, and a mask head is patched while it runs.
_ONE_AT_A_TIME = threading.RLock()


class Preparation:
    """A config's test pipeline, for a picture that is already read and has no labels."""

    def __init__(self, cfg: Config) -> None:
        dataset = next(leaf_datasets(cfg.get("test_dataloader")), None)
        if task_of(cfg).predict_batch is None or dataset is None:
            raise ConfigError(
                "predict needs a detector, segmentor or classifier with a test_dataloader."
            )
        first, *rest = replace_steps(
            dataset.pipeline, "LoadImageFromFile", {"type": "LoadPicture"}, ("to_float32",)
        )
        if step_name(first) != "LoadPicture":
            raise ConfigError(f"predict reads colour pictures, but the config loads with {first}.")
        self.white = dataset.get("white", WHITE_16_BIT)
        self.steps = [each for each in rest if not step_name(each).startswith("Load")]
        self._loader = LoadPicture(first.get("to_float32", False))
        with _ONE_AT_A_TIME, DefaultScope.overwrite_default_scope(cfg.default_scope):
            self._pipeline = Compose(self.steps)

    def __call__(self, picture: np.ndarray) -> dict[str, Any]:
        try:
            return self._pipeline(self._loader.attach(picture, {"img_path": None, "img_id": 0}))
        except cv2.error as error:  # A strip so thin that it shrinks to no rows.
            raise DataError(f"Cannot scale a picture of {picture.shape[:2]}.") from error


class TorchBackend:
    def __init__(
        self,
        config: ConfigSource | None,
        checkpoint: PathLike,
        device: str | None,
        score_threshold: float | None,
        fuse: bool,
        cfg_options: Mapping[str, Any] | None,
    ) -> None:
        target = checked_device(device)
        self.is_on_gpu = target.type != "cpu"
        cfg, weights = config_and_weights(config, checkpoint, cfg_options)
        self._prepare = Preparation(cfg)
        if score_threshold is None:
            score_threshold = best_threshold(checkpoint, weights.meta.get("best_threshold"))
        self.score_threshold, self.white = score_threshold, self._prepare.white
        self._predict_batch: Any = task_of(cfg).predict_batch
        self._scope, self.task = cfg.default_scope, task_of(cfg).name

        _lower_score_floors(cfg.model.get("test_cfg"), score_threshold)
        with _ONE_AT_A_TIME, DefaultScope.overwrite_default_scope(self._scope):
            trained = load_trained(cfg, weights)
        # A classifier's bare weights name no classes, so its outputs go by number.
        self.classes = checked_classes(trained.classes or list(range(trained.outputs)) or None)
        self.model = (fuse_in_place(trained.model) if fuse else trained.model).to(target)

    def predict(
        self, pictures: Sequence[np.ndarray], score_threshold: float, top_k: int
    ) -> list[Prediction]:
        done = {}
        with _ONE_AT_A_TIME, DefaultScope.overwrite_default_scope(self._scope), torch.no_grad():
            samples = list(map(self._prepare, pictures))
            shapes = [tuple(each["inputs"].shape[1:]) for each in samples]
            for places in by_shape(shapes):
                predictions = self._predict_batch(
                    self.model,
                    pseudo_collate([samples[i] for i in places]),
                    [pictures[i] for i in places],
                    self.classes,
                    score_threshold=score_threshold,
                    top_k=top_k,
                )
                for i, each in zip(places, predictions, strict=True):
                    done[i] = replace(each, zoom=max(shapes[i]) / max(each.width, each.height))
        return [done[i] for i in range(len(pictures))]


def _lower_score_floors(test_cfg: object, threshold: float) -> None:
    """A detector drops what scores under its own ``score_thr`` before we see it."""
    if isinstance(test_cfg, dict):
        if "score_thr" in test_cfg:
            test_cfg["score_thr"] = min(test_cfg["score_thr"], threshold)
        for inner in test_cfg.values():
            _lower_score_floors(inner, threshold)
