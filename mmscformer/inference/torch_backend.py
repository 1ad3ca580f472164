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

from ..backbones.fuse import fuse_in_place
from ..data.bit_depth import WHITE_16_BIT
from ..data.classes import check_class_names
from ..data.predictions import Prediction
from ..data.transforms import LoadImage, replace_image_loader, step_name
from ..device import checked_device
from ..engine.config import ConfigSource
from ..engine.datasets import leaf_datasets
from ..errors import ConfigError, DataError
from ..fileio import PathLike
from ..optim import check_mixed_precision, mixed_precision
from ..streams import Pool, choose_num_streams
from ..tasks import PredictionTask, task_of
from .backend import best_threshold, group_by_shape
from .opening import open_model
from .stored_config import trained_tile


class Preprocessor:
    """Applies a config's test pipeline to an image that is already read and has no labels."""

    def __init__(self, cfg: Config) -> None:
        dataset = next(leaf_datasets(cfg.get("test_dataloader")), None)
        task = task_of(cfg)
        if not isinstance(task, PredictionTask) or dataset is None:
            raise ConfigError(
                "predict needs a detector, segmentor or classifier with a test_dataloader."
            )
        self.task = task
        self.white = dataset.get("white", WHITE_16_BIT)
        self.ignore_exif = bool(dataset.get("ignore_exif"))
        steps = list(dataset.pipeline)
        if step_name(steps[0]) == "LoadImageFromFile":
            # Images arrive decoded, so the config's choice of a decoder does not matter.
            steps[0] = {**steps[0], "imdecode_backend": None}
        first, *rest = replace_image_loader(steps, self.ignore_exif, self.white)
        if step_name(first) != "LoadImage":
            raise ConfigError(
                f"predict reads colour and grayscale images, but the config loads with "
                f"{dataset.pipeline[0]}."
            )
        self.steps = [step for step in rest if not step_name(step).startswith("Load")]
        self.loader = LoadImage(first.get("to_float32", False), first.get("color_type", "color"))
        with in_scope(cfg.default_scope, exclusive=True):
            self._pipeline = Compose(self.steps)

    def __call__(self, image: np.ndarray) -> dict[str, Any]:
        try:
            return self._pipeline(self.loader.attach(image, {"img_path": None, "img_id": 0}))
        except cv2.error as error:  # The image is so thin that one side shrinks to 0 pixels.
            raise DataError(f"Cannot scale an image of {image.shape[:2]}.") from error


class TorchBackend:
    def __init__(
        self,
        config: ConfigSource,
        checkpoint: PathLike | None,
        device: str | None,
        score_threshold: float | None,
        fuse: bool,
        cfg_options: Mapping[str, Any] | None,
        streams: int = 1,
        amp: bool = False,
    ) -> None:
        target = checked_device(device)
        self.is_on_gpu = target.type != "cpu"
        self._amp = amp
        if amp:
            check_mixed_precision(target.type)
        self._threads = torch.get_num_threads()
        self.streams = 1 if self.is_on_gpu else choose_num_streams(streams, self._threads)
        opened = open_model(config, checkpoint, cfg_options)
        cfg, weights = opened.cfg, opened.weights
        assert weights is not None
        self._preprocessor = Preprocessor(cfg)
        if score_threshold is None:
            score_threshold = best_threshold(weights.name, weights.meta.get("best_threshold"))
        self.score_threshold = score_threshold
        self.white = self._preprocessor.white
        self.ignore_exif = self._preprocessor.ignore_exif
        self.tile = trained_tile(cfg)
        self.task = self._preprocessor.task.name
        self._scope = cfg.default_scope

        _lower_score_thresholds(cfg.model.get("test_cfg"), score_threshold)
        with in_scope(self._scope, exclusive=True):
            trained = opened.load()
        # A classifier's bare weights have no class names, so its classes are numbered.
        self.classes = check_class_names(trained.classes or list(range(trained.outputs)) or None)
        model = fuse_in_place(trained.model) if fuse else trained.model
        if fuse and not self.is_on_gpu and self._threads // self.streams == 1:
            _prefer_onednn(model)
        self.model = model.to(target)

    @property
    def model(self) -> Any:
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model
        # Heads keep state while they run, so every stream needs its own modules.
        copies = [_copy_sharing_weights(model) for _ in range(self.streams - 1)]
        self._models = Pool([model, *copies])

    @contextmanager
    def _stream(self) -> Iterator[nn.Module]:
        with self._models.acquire() as model, in_scope(self._scope), torch.no_grad():
            threads = _with_threads(self._threads // self.streams, self._threads)
            with (
                threads if self.streams > 1 else nullcontext(),
                mixed_precision(model) if self._amp else nullcontext(),
            ):
                yield model

    def predict(
        self, images: Sequence[np.ndarray], score_threshold: float, top_k: int
    ) -> list[Prediction]:
        results = {}
        with self._stream() as model:
            samples = list(map(self._preprocessor, images))
            shapes = [tuple(sample["inputs"].shape[1:]) for sample in samples]
            for indices in group_by_shape(shapes):
                predictions = self._preprocessor.task.predict(
                    model,
                    pseudo_collate([samples[i] for i in indices]),
                    [images[i] for i in indices],
                    self.classes,
                    score_threshold=score_threshold,
                    top_k=top_k,
                )
                for i, prediction in zip(indices, predictions, strict=True):
                    scale_factor = max(shapes[i]) / max(prediction.width, prediction.height)
                    results[i] = replace(prediction, scale_factor=scale_factor)
        return [results[i] for i in range(len(images))]


def _prefer_onednn(model: nn.Module) -> None:
    """On one thread PyTorch gives 1x1 convs to MKL, which is slow on AMD's CPUs.

    It gives dilated convs to oneDNN, and dilating a 1x1 kernel changes nothing else.
    """
    for conv in model.modules() if torch.backends.mkl.is_available() else ():
        if type(conv) is nn.Conv2d and conv.kernel_size == (1, 1):
            conv.dilation = (2, 2)


def _copy_sharing_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


@contextmanager
def _with_threads(count: int, afterwards: int) -> Iterator[None]:
    # A new thread adopts the process's count on first use. Trigger that before setting our own.
    torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(afterwards)


def _lower_score_thresholds(test_cfg: object, threshold: float) -> None:
    """Cap every ``score_thr`` at ``threshold``, so the model keeps all requested detections."""
    if isinstance(test_cfg, dict):
        if "score_thr" in test_cfg:
            test_cfg["score_thr"] = min(test_cfg["score_thr"], threshold)
        for inner in test_cfg.values():
            _lower_score_thresholds(inner, threshold)


class _ScopeLock:
    """Sets mmengine's default scope, which is global, for several threads.

    Threads that need the same scope run together, and the others wait. An ``exclusive`` user runs
    alone.
    """

    def __init__(self) -> None:
        self._queue = threading.Lock()
        self._changed = threading.Condition()
        self._opened = ExitStack()
        self._users = 0
        self._key: object = None

    @contextmanager
    def __call__(self, name: str | None, *, exclusive: bool = False) -> Iterator[None]:
        key = object() if exclusive else name
        # A waiting thread holds the queue, so that new users of the current scope cannot starve it.
        with self._queue, self._changed:
            self._changed.wait_for(lambda: not self._users or self._key == key)
            if not self._users:
                self._opened.enter_context(DefaultScope.overwrite_default_scope(name))
            self._key = key
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                if not self._users:
                    self._opened.close()
                    self._changed.notify_all()


in_scope = _ScopeLock()
