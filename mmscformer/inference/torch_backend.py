"""Predicts with a checkpoint, in PyTorch and its toolbox."""

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import DefaultScope
from torch import nn

from ..data.bit_depth import WHITE_16_BIT
from ..data.classes import check_class_names
from ..data.predictions import Prediction
from ..data.transforms import LoadImage, replace_steps, step_name
from ..device import checked_device
from ..engine.config import ConfigSource
from ..engine.datasets import leaf_datasets
from ..errors import ConfigError, DataError
from ..fileio import PathLike
from ..optim import check_mixed_precision, mixed_precision
from ..tasks import PredictionTask, task_of
from .backend import best_threshold, by_shape
from .fuse import fuse_in_place
from .load_model import load_trained
from .stored_config import config_and_weights
from .streams import Pool, fitting_streams


class Preprocessor:
    """A config's test pipeline, for an image that is already read and has no labels."""

    def __init__(self, cfg: Config) -> None:
        dataset = next(leaf_datasets(cfg.get("test_dataloader")), None)
        task = task_of(cfg)
        if not isinstance(task, PredictionTask) or dataset is None:
            raise ConfigError(
                "predict needs a detector, segmentor or classifier with a test_dataloader."
            )
        first, *rest = replace_steps(
            dataset.pipeline, "LoadImageFromFile", {"type": "LoadImage"}, ("to_float32",)
        )
        if step_name(first) != "LoadImage":
            raise ConfigError(f"predict reads colour images, but the config loads with {first}.")
        self.task = task
        self.white = dataset.get("white", WHITE_16_BIT)
        self.steps = [each for each in rest if not step_name(each).startswith("Load")]
        self._loader = LoadImage(first.get("to_float32", False))
        with in_scope(cfg.default_scope, alone=True):
            self._pipeline = Compose(self.steps)

    def __call__(self, image: np.ndarray) -> dict[str, Any]:
        try:
            return self._pipeline(self._loader.attach(image, {"img_path": None, "img_id": 0}))
        except cv2.error as error:  # A strip so thin that it shrinks to no rows.
            raise DataError(f"Cannot scale an image of {image.shape[:2]}.") from error


class TorchBackend:
    def __init__(
        self,
        config: ConfigSource | None,
        checkpoint: PathLike,
        device: str | None,
        score_threshold: float | None,
        fuse: bool,
        cfg_options: Mapping[str, Any] | None,
        streams: int = 1,
        amp: bool = False,
    ) -> None:
        target = checked_device(device)
        self.is_on_gpu, self._amp = target.type != "cpu", amp
        if amp:
            check_mixed_precision(target.type)
        self._threads = torch.get_num_threads()
        self.streams = 1 if self.is_on_gpu else fitting_streams(streams, self._threads)
        cfg, weights = config_and_weights(config, checkpoint, cfg_options)
        self._prepare = Preprocessor(cfg)
        if score_threshold is None:
            score_threshold = best_threshold(checkpoint, weights.meta.get("best_threshold"))
        self.score_threshold, self.white = score_threshold, self._prepare.white
        self._scope, self.task = cfg.default_scope, self._prepare.task.name

        _lower_score_floors(cfg.model.get("test_cfg"), score_threshold)
        with in_scope(self._scope, alone=True):
            trained = load_trained(cfg, weights)
        # A classifier's bare weights name no classes, so its outputs go by number.
        self.classes = check_class_names(trained.classes or list(range(trained.outputs)) or None)
        self.model = (fuse_in_place(trained.model) if fuse else trained.model).to(target)

    @property
    def model(self) -> Any:
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model
        self._models = Pool([model, *(_twin(model) for _ in range(self.streams - 1))])

    @contextmanager
    def _stream(self) -> Iterator[nn.Module]:
        with self._models.borrowed() as model, in_scope(self._scope), torch.no_grad():
            threads = _with_threads(self._threads // self.streams, self._threads)
            with (
                threads if self.streams > 1 else nullcontext(),
                mixed_precision(model) if self._amp else nullcontext(),
            ):
                yield model

    def predict(
        self, images: Sequence[np.ndarray], score_threshold: float, top_k: int
    ) -> list[Prediction]:
        done = {}
        with self._stream() as model:
            samples = list(map(self._prepare, images))
            shapes = [tuple(each["inputs"].shape[1:]) for each in samples]
            for places in by_shape(shapes):
                predictions = self._prepare.task.predict(
                    model,
                    pseudo_collate([samples[i] for i in places]),
                    [images[i] for i in places],
                    self.classes,
                    score_threshold=score_threshold,
                    top_k=top_k,
                )
                for i, each in zip(places, predictions, strict=True):
                    done[i] = replace(each, zoom=max(shapes[i]) / max(each.width, each.height))
        return [done[i] for i in range(len(images))]


def _twin(model: nn.Module) -> nn.Module:
    """With the same weights in memory. Heads keep state as they run, so streams cannot share."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


@contextmanager
def _with_threads(count: int, afterwards: int) -> Iterator[None]:
    torch.get_num_threads()  # A new thread's first use takes the process's count. Let it, now.
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(afterwards)


def _lower_score_floors(test_cfg: object, threshold: float) -> None:
    """A detector drops what scores under its own ``score_thr`` before we see it."""
    if isinstance(test_cfg, dict):
        if "score_thr" in test_cfg:
            test_cfg["score_thr"] = min(test_cfg["score_thr"], threshold)
        for inner in test_cfg.values():
            _lower_score_floors(inner, threshold)


class _Scopes:
    def __init__(self) -> None:
        self._queue, self._changed = threading.Lock(), threading.Condition()
        self._opened, self._users = ExitStack(), 0
        self._key: object = None

    @contextmanager
    def __call__(self, name: str | None, *, alone: bool = False) -> Iterator[None]:
        key = object() if alone else name
        # Whoever waits holds the queue, or a steady flow in one scope would shut it out.
        with self._queue, self._changed:
            self._changed.wait_for(lambda: not self._users or self._key == key)
            if not self._users:
                self._opened.enter_context(DefaultScope.overwrite_default_scope(name))
            self._key, self._users = key, self._users + 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                if not self._users:
                    self._opened.close()
                    self._changed.notify_all()


in_scope = _Scopes()
