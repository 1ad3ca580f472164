"""A trained model, ready for new pictures."""

import logging
import os
import threading
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.dataset import Compose, pseudo_collate
from mmengine.logging import print_log
from mmengine.registry import DefaultScope

from ..compat.device import checked_device
from ..config.datasets import leaf_datasets
from ..config.reading import ConfigSource, load_config
from ..data.bit_depth import NEARLY_BLACK
from ..data.classes import checked_classes
from ..data.findings import Findings, faults_as_errors
from ..data.pictures import WHITE_16_BIT, checked_header, read_picture
from ..data.transforms import LoadPicture, replace_steps, step_name
from ..deploy.fusion import fuse_in_place
from ..errors import ConfigError, DataError
from ..loading.from_config import load_trained
from ..tasks import task_of
from ..tasks.interface import Prediction
from .best_threshold import best_threshold

# mmengine's scope is one for the process, and a mask head is patched while it runs.
_ONE_AT_A_TIME = threading.RLock()


class Predictor:
    """Loads a model once, to be called on pictures. It needs none of the data.

    Threads may share it: they read their pictures at once, and take turns at the model.

    Args:
        config: A path, a bundled config's name, or a Config.
        checkpoint: A path, a URL or hf://owner/repo/file.
        device: By default a GPU if there is one, else the CPU.
        score_threshold: Detections that score less are left out. 'best' takes the threshold with
            the best F1, which ``report`` found for this checkpoint.
        top_k: How many classes a classifier gives.
        fuse: Run the backbone in its faster form for inference.
        cfg_options: Values by dotted key.
    """

    def __init__(
        self,
        config: ConfigSource,
        checkpoint: str | os.PathLike[str],
        *,
        device: str | None = None,
        score_threshold: float | str = 0.3,
        top_k: int = 5,
        fuse: bool = True,
        cfg_options: Mapping[str, Any] | None = None,
    ) -> None:
        if score_threshold == "best":
            score_threshold = best_threshold(checkpoint)
        if isinstance(score_threshold, str) or not 0 <= score_threshold <= 1:
            raise ConfigError(f"The score threshold must be from 0 to 1, not {score_threshold}.")
        if top_k < 1:
            raise ConfigError(f"top_k must be 1 or more, not {top_k}.")
        target = checked_device(device)
        cfg = load_config(config, cfg_options)
        dataset = next(leaf_datasets(cfg.get("test_dataloader")), None)
        predict_picture = task_of(cfg).predict_picture
        if predict_picture is None or dataset is None:
            raise ConfigError(
                "predict needs a detector, segmentor or classifier with a test_dataloader."
            )
        self._predict_picture = predict_picture
        self.score_threshold, self.top_k = score_threshold, top_k
        self._scope = cfg.default_scope
        self._white = dataset.get("white", WHITE_16_BIT)
        steps = replace_steps(
            dataset.pipeline, "LoadImageFromFile", {"type": "LoadPicture"}, ("to_float32",)
        )
        if step_name(steps[0]) != "LoadPicture":
            raise ConfigError(
                f"predict reads colour pictures, but the config loads with {steps[0]}."
            )
        self._loader = LoadPicture(steps[0].get("to_float32", False))

        _lower_score_floors(cfg.model.get("test_cfg"), score_threshold)
        with _ONE_AT_A_TIME, DefaultScope.overwrite_default_scope(self._scope):
            trained = load_trained(cfg, checkpoint)
            self._pipeline = Compose([s for s in steps[1:] if not step_name(s).startswith("Load")])
        # A classifier's bare weights name no classes, so its outputs go by number.
        self.classes = checked_classes(trained.classes or list(range(trained.outputs)) or None)
        self.model = (fuse_in_place(trained.model) if fuse else trained.model).to(target)

    def __call__(self, picture: str | os.PathLike[str] | np.ndarray) -> Prediction:
        """Predict on a file, turned upright by its EXIF, or on an (H, W, 3) 8-bit **RGB** array."""
        if isinstance(picture, np.ndarray):
            if (
                picture.ndim != 3
                or picture.shape[2] != 3
                or picture.dtype != np.uint8
                or not picture.size
            ):
                raise DataError(
                    f"Expected (H, W, 3) uint8 RGB, not {picture.shape} {picture.dtype}."
                )
            pixels, path = np.ascontiguousarray(picture[..., ::-1]), None
        else:
            path = os.fspath(picture)
            pixels = self._read(path)
        with _ONE_AT_A_TIME, DefaultScope.overwrite_default_scope(self._scope), torch.no_grad():
            try:
                sample = self._pipeline(
                    self._loader.attach(pixels, {"img_path": path, "img_id": 0})
                )
            except cv2.error as error:  # A strip so thin that it shrinks to no rows.
                raise DataError(
                    f"Cannot scale {path or 'the array'} of {pixels.shape[:2]}."
                ) from error
            batch = pseudo_collate([sample])
            return self._predict_picture(
                self.model,
                batch,
                pixels,
                self.classes,
                score_threshold=self.score_threshold,
                top_k=self.top_k,
            )

    def _read(self, path: str) -> np.ndarray:
        with faults_as_errors(path):
            findings = Findings(path)
            checked_header(path, "", True, self._white, findings)
            if findings.count(NEARLY_BLACK):
                print_log(
                    f"{path} uses a sixteenth of the 16-bit range or less, so it is nearly black "
                    "to this model. If it has fewer bits than the training pictures, say 12, give "
                    "--cfg-options +test_dataloader.dataset.white=4095.",
                    "current",
                    logging.WARNING,
                )
            return read_picture(path, white=self._white)


def _lower_score_floors(test_cfg: object, threshold: float) -> None:
    """A detector drops what scores under its own ``score_thr`` before we see it."""
    if isinstance(test_cfg, dict):
        if "score_thr" in test_cfg:
            test_cfg["score_thr"] = min(test_cfg["score_thr"], threshold)
        for inner in test_cfg.values():
            _lower_score_floors(inner, threshold)
