"""A trained model, ready for new pictures."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from PIL import Image

from ..data.log import warn
from ..data.progress import with_progress
from ..errors import ConfigError, DataError
from ..extras import missing_packages_explained
from ..files import PathLike
from ..results.objects import prediction_of_objects
from ..results.prediction import Prediction
from ..results.regions import prediction_of_labels
from . import tiles
from .backend import WHITE_OPTION, Backend
from .merging import merged_objects
from .model_file import config_and_model, is_onnx
from .onnx_backend import OnnxBackend
from .sources import as_picture, is_several
from .streams import batches_of, in_order

if TYPE_CHECKING:
    from ..config.reading import ConfigSource

_SMALLEST_TILE = 32
_MUCH_SHRUNK = 0.4


class Predictor:
    """Loads a model once, to be called on pictures. It needs none of the data.

    Give it one file, ``Predictor("model.pth")`` or ``Predictor("model.onnx")``, or a config and
    its checkpoint. Threads may share it: they read their pictures at once, and as many as there
    are streams run the model.

    Args:
        config: The one file; or a config's path, a bundled config's name, or a Config.
        checkpoint: After a config: a path, a URL or hf://owner/repo/file.
        device: By default a GPU if there is one, else the CPU. ONNX runs on the CPU.
        score_threshold: Detections that score less are left out. 'best' takes the threshold with
            the best F1, which ``report`` found for this checkpoint.
        top_k: How many classes a classifier gives.
        fuse: Run the backbone in its faster form for inference.
        cfg_options: Values by dotted key.
        runtime: For ONNX, 'onnxruntime' or 'openvino'. By default the first that is installed,
            or with ``amp`` the second.
        tile: Predict in overlapping squares of this many pixels, and merge them.
        batch_size: The most pictures or tiles at once. By default 8 on a GPU, else 1.
        streams: Divide a CPU's cores between up to this many pictures or tiles. Each then takes
            longer, and a list less time.
        amp: Mixed precision, on a GPU or a CPU with bfloat16.
    """

    def __init__(
        self,
        config: "ConfigSource",
        checkpoint: PathLike | None = None,
        *,
        device: str | None = None,
        score_threshold: float | str = 0.3,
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
        limits = ("top_k", top_k, 1), ("tile", tile, _SMALLEST_TILE), ("batch_size", batch_size, 1)
        for name, value, least in (*limits, ("streams", streams, 1)):
            if value is not None and value < least:
                raise ConfigError(f"{name} must be {least} or more, not {value}.")
        given, model = config_and_model(config, checkpoint)
        self._backend: Backend
        if is_onnx(model):
            white = _white(device, cfg_options)
            self._backend = OnnxBackend(model, runtime, threshold, white, streams, amp)
        elif runtime:
            raise ConfigError(f"A runtime is for an .onnx file. Export {model} to one first.")
        else:
            with missing_packages_explained():
                from .torch_backend import TorchBackend
            self._backend = TorchBackend(
                given, model, device, threshold, fuse, cfg_options, streams, amp
            )
        self.task, self.classes = self._backend.task, self._backend.classes
        if tile and self.task == "classifier":
            raise ConfigError("A classifier judges a whole picture. Leave --tile out.")
        self.score_threshold, self.top_k = self._backend.score_threshold, top_k
        self.tile, self.batch_size = tile, batch_size or (8 if self._backend.is_on_gpu else 1)
        self.streams = self._backend.streams
        self.warns_of_shrinking = self.task != "classifier"

    @property
    def picture_streams(self) -> int:
        """How many batches of pictures to give it at once. Tiles take the streams themselves."""
        return 1 if self.tile else self.streams

    @property
    def model(self) -> Any:
        """The PyTorch module, or the function that runs the graph."""
        return self._backend.model

    @model.setter
    def model(self, model: Any) -> None:
        self._backend.model = model

    @overload
    def __call__(self, picture: PathLike | np.ndarray | Image.Image) -> Prediction: ...
    @overload
    def __call__(self, picture: list[Any] | tuple[Any, ...]) -> list[Prediction]: ...
    @overload
    def __call__(self, picture: Any) -> Any: ...

    def __call__(self, picture: Any) -> Any:
        """Predict on a picture, or on a list of them, which gives a list.

        A picture is a file or a PIL image, turned upright by its EXIF; an (H, W, 3) 8-bit **RGB**
        array; or a (3, H, W) RGB tensor, of 8 bits or from 0 to 1. (N, 3, H, W) is a list.
        """
        sources = picture if is_several(picture) else [picture]
        batches = list(batches_of(sources, self.batch_size))
        streams = self.picture_streams if len(batches) > 1 else 1
        predictions = [each for some in in_order(self._batch, batches, streams) for each in some]
        return predictions if is_several(picture) else predictions[0]

    def _batch(self, sources: Sequence[Any]) -> list[Prediction]:
        pixels = [as_picture(each, self._backend.white) for each in sources]
        try:
            return list(map(self._in_tiles, pixels)) if self.tile else self._whole(pixels)
        except DataError as error:
            names = [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]
            raise DataError(": ".join([" or ".join(names), str(error)][not names :])) from error

    def _whole(self, pictures: Sequence[np.ndarray]) -> list[Prediction]:
        predictions = self._backend.predict(pictures, self.score_threshold, self.top_k)
        least = min(predictions, key=lambda each: each.zoom)
        if self.warns_of_shrinking and least.zoom < _MUCH_SHRUNK and not self.tile:
            self.warns_of_shrinking = False
            warn(
                f"A picture of {least.width}x{least.height} is shrunk to "
                f"{least.zoom * max(least.width, least.height):.0f} pixels, where small things "
                "vanish. Unless the training pictures were as large, give --tile PX (in Python, "
                "tile=PX), with about their size."
            )
        return predictions

    def _in_tiles(self, picture: np.ndarray) -> Prediction:
        assert self.tile
        size, grid = (picture.shape[0], picture.shape[1]), tiles.tiles_of(picture, self.tile)
        if len(grid) == 1:
            return self._whole([picture])[0]
        remaining = with_progress(grid, "Tiles")
        predicted = tiles.predicted_tiles(
            self._whole, picture, remaining, self.batch_size, self.streams
        )
        if self.task == "segmentor":
            return prediction_of_labels(picture, self.classes, tiles.joined_labels(predicted, size))
        return prediction_of_objects(picture, self.classes, *merged_objects(predicted, size))


def _white(device: str | None, cfg_options: Mapping[str, Any] | None) -> int | None:
    """The one option that a graph leaves open."""
    if device not in (None, "cpu"):
        raise ConfigError(f"predict runs ONNX on the CPU. For {device}, give the checkpoint.")
    options = {f"+{key.lstrip('+')}": value for key, value in (cfg_options or {}).items()}
    white = options.pop(WHITE_OPTION, None)
    if options:
        raise ConfigError(f"An .onnx file has {min(options)[1:]} built in. Give it to export.")
    return white
