"""Predicts with an exported graph, using only its metadata. It does not import torch."""

import itertools
import json
import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..console import warn
from ..data.predictions import (
    Detection,
    Prediction,
    classification_prediction,
    detection_prediction,
    paste_mask,
    segmentation_prediction,
)
from ..errors import CheckpointError, DataError, UserError
from ..fileio import PathLike
from ..remote import fetch, is_remote
from ..streams import choose_num_streams, requested_threads, usable_cores
from .backend import best_threshold, group_by_shape
from .resizing import apply_resizing, unpadded_size
from .runtimes import GRAPH_FORMAT, RUNTIMES, choose_runtime, installed_runtimes

# A tensor names its file under this key, after the key's length. Not every install has `onnx`.
_EXTERNAL_DATA = re.compile(rb"location(?<=[\x08\x00]location)")
LogitsFunction = Callable[[np.ndarray], np.ndarray]


class OnnxBackend:
    def __init__(
        self,
        path: PathLike,
        runtime: str | None,
        score_threshold: float | None,
        white: int | None,
        streams: int = 1,
        amp: bool = False,
        device: str | None = None,
    ) -> None:
        self.is_on_gpu = device not in (None, "cpu")
        self.streams = 1 if self.is_on_gpu else choose_num_streams(streams, usable_cores())
        self.runtime = choose_runtime(runtime or ("onnxruntime" if self.is_on_gpu else None), amp)
        file = fetch(path) if is_remote(path) else Path(path)
        load = partial(_load_graph, file, streams=self.streams, amp=amp, device=device or "cpu")
        self.model, self.metadata = load(self.runtime)
        int8_runtime = self.metadata.get("int8_for", self.runtime)
        if int8_runtime != self.runtime:
            if (
                runtime is None
                and not (amp or self.is_on_gpu)
                and int8_runtime in installed_runtimes()
            ):
                self.runtime = int8_runtime
                self.model, _ = load(int8_runtime)
            else:
                warn(
                    f"{path} is in int8 for {int8_runtime}, and in {self.runtime} it may be slower "
                    f"than float32. Run it in {int8_runtime}, or export it with --runtime "
                    f"{self.runtime}."
                )
        self.task = self.metadata["task"]
        self.classes = list(self.metadata["classes"])
        self.white = white or self.metadata["white"]
        self.ignore_exif = self.metadata.get("ignore_exif", False)
        self.tile = self.metadata.get("tile", 0)
        self._free_streams = threading.Semaphore(self.streams)
        if score_threshold is None:
            score_threshold = best_threshold(path, self.metadata.get("best_threshold"))
        self.score_threshold = score_threshold
        min_score = self.metadata.get("least_score", 0)
        if score_threshold < min_score:
            warn(
                f"{path} drops detections that score below {min_score}. To keep them, export it "
                "with a lower score_thr in the model's test_cfg."
            )

    def predict(
        self, images: Sequence[np.ndarray], score_threshold: float, top_k: int
    ) -> list[Prediction]:
        inputs = [apply_resizing(image, self.metadata["resizing"]) for image in images]
        results = {}
        for indices in self._batches(inputs):
            batch = np.stack([inputs[i] for i in indices])
            pixels = np.ascontiguousarray(batch.transpose(0, 3, 1, 2)[:, ::-1], np.float32)  # RGB.
            originals = [images[i] for i in indices]
            if self.task == "detector":
                predictions = [self._detect(pixels, originals[0], score_threshold)]
            elif self.task == "segmentor":
                predictions = self._segment(pixels, originals)
            else:
                predictions = self._classify(pixels, originals, top_k)
            for i, prediction in zip(indices, predictions, strict=True):
                scale_factor = max(pixels.shape[2:]) / max(prediction.width, prediction.height)
                results[i] = replace(prediction, scale_factor=scale_factor)
        return [results[i] for i in range(len(images))]

    def _batches(self, inputs: Sequence[np.ndarray]) -> list[list[int]]:
        groups = group_by_shape([image.shape for image in inputs])
        if self.metadata["batches"]:
            return groups
        return [[index] for group in groups for index in group]

    def _run(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        min_side = self.metadata.get("smallest_side", 1)
        if min(pixels.shape[2:]) < min_side:
            raise DataError(
                f"An image is {pixels.shape[3]}x{pixels.shape[2]} after resizing, but this graph "
                f"needs at least {min_side} pixels per side. Pad the image, or use the checkpoint."
            )
        with self._free_streams:
            return self.model(np.ascontiguousarray(pixels))

    def _detect(self, pixels: np.ndarray, image: np.ndarray, threshold: float) -> Prediction:
        boxes, scores, labels, *masks = self._run(pixels)
        height, width = image.shape[:2]
        resized = unpadded_size(self.metadata["resizing"], width, height)
        scale_factors = [width / resized[0], height / resized[1]]
        boxes = boxes * np.array(scale_factors * 2, np.float32)
        detections = []
        for i in np.flatnonzero(scores >= threshold):
            box = boxes[i].tolist()
            mask = None
            if masks:
                mask_threshold = self.metadata["mask_threshold"]
                mask = paste_mask(masks[0][i], box, (height, width), mask_threshold)
            detections.append(Detection(int(labels[i]), box, mask, float(scores[i])))
        return detection_prediction(image, self.classes, detections, bool(masks))

    def _segment(self, pixels: np.ndarray, images: Sequence[np.ndarray]) -> list[Prediction]:
        sizes = [image.shape[:2] for image in images]
        label_maps = _label_maps(lambda x: self._run(x)[0], pixels, sizes, self.metadata)
        return [
            segmentation_prediction(image, self.classes, labels)
            for image, labels in zip(images, label_maps, strict=True)
        ]

    def _classify(
        self, pixels: np.ndarray, images: Sequence[np.ndarray], top_k: int
    ) -> list[Prediction]:
        logits = self._run(pixels)[0]
        if self.metadata["activation"] == "sigmoid":
            probabilities = _sigmoid(logits)
        else:
            probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        names = self.metadata.get("shown_names", self.classes)
        return [
            classification_prediction(image, names, scores, top_k)
            for image, scores in zip(images, probabilities, strict=True)
        ]


def read_metadata(path: PathLike, runtime: str | None = None) -> dict[str, Any]:
    """Return a graph's decoded metadata."""
    file = fetch(path) if is_remote(path) else Path(path)
    return _load_graph(file, choose_runtime(runtime), 1, False, "cpu")[1]


def _load_graph(
    path: Path, runtime: str, streams: int, amp: bool, device: str
) -> tuple[Any, dict[str, Any]]:
    """Return a function that runs the graph, and the graph's decoded metadata."""
    threads = usable_cores() if streams > 1 else requested_threads()
    try:
        graph = path.read_bytes()
        if _EXTERNAL_DATA.search(graph):
            raise CheckpointError(
                f"{path} names another file as its weights, which our graphs never do. Write it "
                "again with `mmscformer export`."
            )
        # Skip a segmentor's labels: they are at the input's size, and we need the image's size.
        run, encoded = RUNTIMES[runtime](graph, threads, streams, amp, "logits", device)
    except UserError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # The runtimes' errors share no base class.
        raise CheckpointError(
            f"{runtime} cannot load {path}, which may be truncated or not ONNX. Copy it again. "
            f"({' '.join(str(error).split()):.200})"
        ) from error
    if "mmscformer_format" not in encoded:
        raise CheckpointError(
            f"{path} has no preprocessing metadata: it is from an earlier release, or "
            "from another program. Write it again with `mmscformer export`."
        )
    metadata = {}
    for key, text in encoded.items():
        with suppress(ValueError):  # Other tools add entries of their own.
            metadata[key] = json.loads(text)
    if metadata["mmscformer_format"] > GRAPH_FORMAT:
        raise CheckpointError(f"{path} is from a later release. Update mmscformer.")
    if "not_for_predict" in metadata:
        raise CheckpointError(f"predict cannot use {path}: {metadata['not_for_predict']}.")
    return run, metadata


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _resize_scores(scores: np.ndarray, size: Sequence[int], align_corners: bool) -> np.ndarray:
    """Resize one class's scores to (height, width), like bilinear ``F.interpolate``."""
    if not align_corners:
        return cv2.resize(scores, (size[1], size[0]))
    for length in size:  # Interpolate along the first axis and transpose, twice.
        positions = np.linspace(0, len(scores) - 1, length, dtype=np.float32)
        before = positions.astype(int)
        after = np.minimum(before + 1, len(scores) - 1)
        weights = (positions % 1)[:, None]
        scores = (scores[before] * (1 - weights) + scores[after] * weights).T
    return scores


def _pad(pixels: np.ndarray, padding: Mapping[str, Any]) -> np.ndarray:
    height, width = pixels.shape[2:]
    multiple = padding["multiple"]
    sides = zip((height, width), padding["least"], strict=True)
    size = [max(minimum, math.ceil(side / multiple) * multiple) for side, minimum in sides]
    canvas = np.empty((*pixels.shape[:2], *size), np.float32)
    canvas[:] = np.reshape(padding["rgb"], (3, 1, 1))
    canvas[..., :height, :width] = pixels
    return canvas


def _window_slices(length: int, side: int, stride: int) -> list[slice]:
    """Return the sliding windows along one axis. The last one is moved back to fit."""
    starts = range(0, max(length - side, 0) + stride, stride)
    return [slice(max(0, min(start, length - side)), start + side) for start in starts]


def _sliding_window_logits(
    run: LogitsFunction, pixels: np.ndarray, metadata: Mapping[str, Any]
) -> np.ndarray:
    """Return the logits at the input's size, averaged where windows overlap."""
    windows = metadata["windows"]
    slices = map(_window_slices, pixels.shape[2:], windows["size"], windows["stride"])
    sums: Any = None
    counts = np.zeros(pixels.shape[2:], np.float32)
    for rows, columns in itertools.product(*slices):
        crop = pixels[..., rows, columns]
        logits = run(crop)
        if sums is None:
            sums = np.zeros(logits.shape[:2] + counts.shape, np.float32)
        for index in np.ndindex(logits.shape[:2]):
            scores = _resize_scores(logits[index], crop.shape[2:], metadata["align_corners"])
            sums[index][rows, columns] += scores
        counts[rows, columns] += 1
    return sums / counts


def _label_maps(
    run: LogitsFunction,
    pixels: np.ndarray,
    sizes: Sequence[Sequence[int]],
    metadata: Mapping[str, Any],
) -> Iterator[np.ndarray]:
    """Yield a label map for every image of a batch, at its original size.

    As in mmseg, the logits are resized twice: to the input's size, and then to the image's.
    """
    height, width = pixels.shape[2:]
    align_corners = metadata["align_corners"]
    if metadata.get("padding"):
        pixels = _pad(pixels, metadata["padding"])
    is_sliding = metadata.get("windows")
    batch = _sliding_window_logits(run, pixels, metadata) if is_sliding else run(pixels)
    for logits, size in zip(batch, sizes, strict=True):
        planes = (
            _resize_scores(plane, pixels.shape[2:], align_corners)[:height, :width]
            for plane in logits
        )
        if len(logits) == 1:
            probabilities = _resize_scores(_sigmoid(next(planes)), size, align_corners)
            yield (probabilities > metadata["threshold"]).astype(np.uint8)
            continue
        best = _resize_scores(next(planes), size, align_corners)
        labels = np.zeros(size, np.uint8)
        for label, plane in enumerate(planes, 1):
            scores = _resize_scores(plane, size, align_corners)
            np.putmask(labels, scores > best, label)
            np.maximum(best, scores, out=best)
        yield labels
