"""The Predictor, which runs a checkpoint or an ONNX file on new images."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from PIL import Image, ImageOps

from ..console import warn, with_progress
from ..data.bit_depth import NEARLY_BLACK
from ..data.images import checked_header, from_pillow, read_image
from ..data.inputs import find_inputs
from ..data.predictions import Prediction, detection_prediction, segmentation_prediction
from ..data.validation import IssueLog, raising_data_errors
from ..errors import ConfigError, DataError
from ..extras import explain_missing_packages, gc_disabled
from ..fileio import PathLike, expands_home
from ..streams import batched, ordered_map
from .backend import WHITE_OPTION, Backend, is_onnx, weights_among
from .onnx_backend import OnnxBackend
from .tiling import (
    MIN_TILE_SIZE,
    make_tiles,
    merge_detections,
    merge_labels,
    needs_tiles,
    predict_tiles,
)

if TYPE_CHECKING:
    from ..engine.config import ConfigSource

DEFAULT_THRESHOLD = 0.3
_WARN_BELOW_SCALE = 0.4


class Predictor:
    """Loads a model once, and predicts when called on images. It does not need the dataset.

    Give it one file, ``Predictor("model.pth")`` or ``Predictor("model.onnx")``, or a config and
    its checkpoint. Threads may share it: they read their images in parallel, and up to ``streams``
    of them run the model at once.

    Args:
        config: The model file; or a config's path, a bundled config's name, or a Config.
        checkpoint: After a config: a path, a URL or hf://owner/repo/file. After an ImageNet
            config, also 'starter'.
        device: By default a GPU if there is one. ONNX uses the CPU unless given 'cuda'.
        score_threshold: Detections that score less are left out. 'best' takes the threshold with
            the best F1, which ``report`` found for this checkpoint.
        top_k: How many classes a classifier gives.
        fuse: Run the backbone in its faster form for inference.
        cfg_options: Config overrides, by dotted key.
        runtime: For ONNX, 'onnxruntime' or 'openvino'. By default the first that is installed,
            or with ``amp`` the second.
        tile: Predict in overlapping squares of this many pixels, and merge them. 0 means never. By
            default, only a model whose config has ``tile`` does, for images of over twice that.
        batch_size: The maximum number of images or tiles per batch. By default 8 on a GPU, else 1.
        streams: Divide a CPU's cores between up to this many images or tiles. This raises both
            throughput and latency.
        amp: Mixed precision, on a GPU or a CPU with bfloat16.
    """

    @expands_home
    def __init__(
        self,
        config: "ConfigSource",
        checkpoint: PathLike | None = None,
        *,
        device: str | None = None,
        score_threshold: float | str = DEFAULT_THRESHOLD,
        top_k: int = 5,
        fuse: bool = True,
        cfg_options: Mapping[str, Any] | None = None,
        runtime: str | None = None,
        tile: int | None = None,
        batch_size: int | None = None,
        streams: int = 1,
        amp: bool = False,
    ) -> None:
        if score_threshold != "best" and (
            isinstance(score_threshold, str) or not 0 <= score_threshold <= 1
        ):
            raise ConfigError(f"The score threshold must be from 0 to 1, not {score_threshold}.")
        threshold = None if isinstance(score_threshold, str) else score_threshold
        for name, value, minimum in (
            ("top_k", top_k, 1),
            ("tile", tile or None, MIN_TILE_SIZE),
            ("batch_size", batch_size, 1),
            ("streams", streams, 1),
        ):
            if value is not None and value < minimum:
                raise ConfigError(f"{name} must be {minimum} or more, not {value}.")
        model = weights_among(config, checkpoint)
        self._backend: Backend
        if is_onnx(model):
            white = _onnx_white_level(cfg_options)
            self._backend = OnnxBackend(model, runtime, threshold, white, streams, amp, device)
        elif runtime:
            raise ConfigError(f"A runtime needs an .onnx file. Export {model} to ONNX first.")
        else:
            with explain_missing_packages(), gc_disabled():
                from .torch_backend import TorchBackend
            self._backend = TorchBackend(
                config, checkpoint, device, threshold, fuse, cfg_options, streams, amp
            )
        self.task = self._backend.task
        self.classes = self._backend.classes
        if tile and self.task == "classifier":
            raise ConfigError("A classifier labels the whole image. Leave --tile out.")
        self.score_threshold = self._backend.score_threshold
        self.top_k = top_k
        self.tile = tile
        self.batch_size = batch_size or (8 if self._backend.is_on_gpu else 1)
        self.streams = self._backend.streams
        self.warn_on_downscale = self.task != "classifier"

    @property
    def image_streams(self) -> int:
        """How many batches of images to run in parallel. With tiling, the tiles use the streams."""
        return 1 if self.tile else self.streams

    @property
    def model(self) -> Any:
        """The PyTorch module, or the function that runs the graph."""
        return self._backend.model

    @model.setter
    def model(self, model: Any) -> None:
        self._backend.model = model

    @overload
    def __call__(self, image: np.ndarray | Image.Image) -> Prediction: ...
    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...]) -> list[Prediction]: ...
    @overload
    def __call__(self, image: Any) -> Any: ...

    @expands_home
    def __call__(self, image: Any) -> Any:
        """Predict on an image, or on a list of them, which gives a list.

        An image is a file or a PIL image, turned upright by its EXIF; an (H, W, 3) 8-bit **RGB**
        array; or a (3, H, W) RGB tensor, 8-bit or from 0 to 1. (N, 3, H, W) counts as a list,
        and so does a folder or a glob.
        """
        is_list = _is_batch(image) or _names_many(image)
        sources: list[Any] = []
        for source in image if _is_batch(image) else [image]:
            sources += _images_at(source) if _names_many(source) else [source]
        batches = list(batched(sources, self.batch_size))
        streams = self.image_streams if len(batches) > 1 else 1
        results = ordered_map(self._predict_batch, batches, streams)
        predictions = [prediction for batch in results for prediction in batch]
        return predictions if is_list else predictions[0]

    def _predict_batch(self, sources: Sequence[Any]) -> list[Prediction]:
        backend = self._backend
        images = [_to_bgr(source, backend.white, backend.ignore_exif) for source in sources]
        paths = [Path(s) if isinstance(s, str | os.PathLike) else None for s in sources]
        try:
            tiles = list(map(self._tile_size, images))
            if any(tiles):
                predictions = list(map(self._predict_tiled, images, tiles))
            else:
                predictions = self._predict_whole(images)
        except DataError as error:
            if not any(paths):
                raise
            raise DataError(f"{' or '.join(map(str, filter(None, paths)))}: {error}") from error
        return [replace(p, path=path) for p, path in zip(predictions, paths, strict=True)]

    def _tile_size(self, image: np.ndarray) -> int:
        if self.tile is not None:
            return self.tile
        trained = self._backend.tile
        if not needs_tiles(max(image.shape[:2]), trained):
            return 0
        if self.warn_on_downscale:
            self.warn_on_downscale = False
            warn(
                f"Large images are cut into tiles, as the model's config has tile={trained}. If it "
                "was trained on whole scenes, give --tile 0 (in Python, tile=0)."
            )
        return trained

    def _predict_whole(self, images: Sequence[np.ndarray]) -> list[Prediction]:
        predictions = self._backend.predict(images, self.score_threshold, self.top_k)
        shrunk = min(predictions, key=lambda prediction: prediction.scale_factor)
        if self.warn_on_downscale and shrunk.scale_factor < _WARN_BELOW_SCALE and self.tile is None:
            self.warn_on_downscale = False
            long_side = shrunk.scale_factor * max(shrunk.width, shrunk.height)
            warn(
                f"An image of {shrunk.width}x{shrunk.height} is shrunk to "
                f"{long_side:.0f} pixels, so small objects "
                "may be lost. If the training images were cut from such large ones, give --tile PX "
                "(in Python, tile=PX), with about their size."
            )
        return predictions

    def _predict_tiled(self, image: np.ndarray, side: int) -> Prediction:
        tiles = make_tiles(image, side or max(image.shape))
        if len(tiles) == 1:
            return self._predict_whole([image])[0]
        predict = partial(
            self._backend.predict, score_threshold=self.score_threshold, top_k=self.top_k
        )
        results = predict_tiles(
            predict, image, with_progress(tiles, "Tiles"), self.batch_size, self.streams
        )
        size = image.shape[0], image.shape[1]
        if self.task == "segmentor":
            return segmentation_prediction(image, self.classes, merge_labels(results, size))
        return detection_prediction(image, self.classes, *merge_detections(results, size))


def scoring_predictor(
    config: "ConfigSource", checkpoint: PathLike | None = None, **options: Any
) -> Predictor:
    """Return a Predictor that gives every detection or class score that a metric would count."""
    # The Predictor lowers the model's own threshold to the given one, so 1 leaves that alone.
    predictor = Predictor(config, checkpoint, score_threshold=1, **options)
    predictor.score_threshold = 0
    predictor.top_k = len(predictor.classes)
    predictor.warn_on_downscale = False
    return predictor


def _onnx_white_level(cfg_options: Mapping[str, Any] | None) -> int | None:
    """Return the white level, which is the only option that an ONNX file takes. Refuse others."""
    options = {f"+{key.lstrip('+')}": value for key, value in (cfg_options or {}).items()}
    white = options.pop(WHITE_OPTION, None)
    if options:
        key = min(options).removeprefix("+")
        raise ConfigError(f"An .onnx file has {key} built in. Set it when you export the model.")
    return white


def _is_batch(source: object) -> bool:
    return isinstance(source, list | tuple) or (_is_tensor(source) and source.ndim == 4)  # type: ignore[attr-defined]


def _names_many(source: object) -> bool:
    """Return whether ``source`` is a folder or a glob."""
    if not isinstance(source, str | os.PathLike) or Path(source).is_file():
        return False
    return Path(source).is_dir() or glob.escape(os.fspath(source)) != os.fspath(source)


def _images_at(source: PathLike) -> list[Path]:
    images, _ = find_inputs([source])
    if not images:
        raise DataError(f"There are no images at {source}. Check the path.")
    return list(images)


def _is_tensor(source: object) -> bool:
    return hasattr(source, "detach")  # Avoids importing torch.


def _to_bgr(source: Any, white: int, ignore_exif: bool) -> np.ndarray:
    if isinstance(source, str | os.PathLike):
        return _read_file(os.fspath(source), white, ignore_exif)
    if isinstance(source, Image.Image):
        with raising_data_errors("The PIL image"):
            image = source if ignore_exif else ImageOps.exif_transpose(source)
            source = from_pillow(image, white)[..., ::-1]
    elif _is_tensor(source):
        source = _from_tensor(source.detach().cpu())
    elif not isinstance(source, np.ndarray):
        raise DataError(
            f"Expected a path, an array, a PIL image or a tensor, not {type(source).__name__}."
        )
    if source.ndim != 3 or source.shape[2] != 3 or source.dtype != np.uint8 or not source.size:
        raise DataError(f"Expected (H, W, 3) uint8 RGB, not {source.shape} {source.dtype}.")
    return np.ascontiguousarray(source[..., ::-1])


def _from_tensor(tensor: Any) -> np.ndarray:
    if tensor.ndim != 3 or len(tensor) not in (1, 3) or not tensor.numel():
        raise DataError(f"Expected a (3, H, W) RGB tensor, not {tuple(tensor.shape)}.")
    if tensor.is_floating_point():
        low, high = float(tensor.min()), float(tensor.max())
        if not -0.01 <= low <= high <= 1.01:
            raise DataError(
                f"A floating-point tensor must run from 0 to 1, not from {low:.3g} to "
                f"{high:.3g}. The model does its own normalising."
            )
        tensor = (tensor.float().clamp(0, 1) * 255).round().byte()
    return tensor.expand(3, -1, -1).permute(1, 2, 0).numpy()


def _read_file(path: str, white: int, ignore_exif: bool) -> np.ndarray:
    with raising_data_errors(path):
        issues = IssueLog(path)
        checked_header(path, "", True, white, issues)
        if issues.count(NEARLY_BLACK):
            warn(
                f"{path} uses a sixteenth of the 16-bit range or less, so it is nearly black to "
                "this model. If it has fewer bits than the training images, say 12, give "
                f"--cfg-options {WHITE_OPTION}=4095."
            )
        return read_image(path, ignore_exif, white)
