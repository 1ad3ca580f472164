"""Predicts with an exported graph, from its metadata alone, and without torch."""

import itertools
import json
import math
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
    pasted_mask,
    segmentation_prediction,
)
from ..errors import CheckpointError, DataError, UserError
from ..fileio import PathLike
from .backend import best_threshold, by_shape
from .resizing import resized
from .runtimes import GRAPH_FORMAT, RUNTIMES, choose_runtime, installed_runtimes
from .streams import asked_threads, fitting_streams, usable_cores

Logits = Callable[[np.ndarray], np.ndarray]


class OnnxBackend:
    is_on_gpu = False

    def __init__(
        self,
        path: PathLike,
        runtime: str | None,
        score_threshold: float | None,
        white: int | None,
        streams: int = 1,
        amp: bool = False,
    ) -> None:
        self.streams = fitting_streams(streams, usable_cores())
        self.runtime = choose_runtime(runtime, amp)
        load = partial(_opened, Path(path), streams=self.streams, amp=amp)
        self.model, self.notes = load(self.runtime)
        if (meant := self.notes.get("int8_for", self.runtime)) != self.runtime:
            if runtime is None and not amp and meant in installed_runtimes():
                self.runtime, self.model = meant, load(meant)[0]
            else:
                warn(
                    f"{path} is in int8 for {meant}, and in {self.runtime} it may be slower than "
                    f"float32. Run it in {meant}, or export it with --runtime {self.runtime}."
                )
        self.task, self.classes = self.notes["task"], list(self.notes["classes"])
        self.white, self._turns = white or self.notes["white"], threading.Semaphore(self.streams)
        if score_threshold is None:
            score_threshold = best_threshold(path, self.notes.get("best_threshold"))
        self.score_threshold = score_threshold
        if score_threshold < (floor := self.notes.get("least_score", 0)):
            warn(
                f"{path} gives nothing that scores under {floor}. For that, export it with "
                "--cfg-options model.test_cfg.rcnn.score_thr=0."
            )

    def predict(
        self, images: Sequence[np.ndarray], score_threshold: float, top_k: int
    ) -> list[Prediction]:
        inputs = [resized(each, self.notes["resizing"]) for each in images]
        done = {}
        for places in self._batches(inputs):
            given, originals = [inputs[i] for i in places], [images[i] for i in places]
            pixels = np.ascontiguousarray(np.stack(given).transpose(0, 3, 1, 2)[:, ::-1], "f")
            if self.task == "detector":
                predictions = [self._objects(pixels, originals[0], score_threshold)]
            elif self.task == "segmentor":
                sizes = [each.shape[:2] for each in originals]
                maps = label_map(lambda part: self._run(part)[0], pixels, sizes, self.notes)
                pairs = zip(originals, maps, strict=True)
                predictions = [segmentation_prediction(p, self.classes, each) for p, each in pairs]
            else:
                names = self.notes.get("shown_names", self.classes)
                pairs = zip(originals, self._chances(pixels), strict=True)
                predictions = [
                    classification_prediction(p, names, each, top_k) for p, each in pairs
                ]
            for i, each in zip(places, predictions, strict=True):
                done[i] = replace(each, zoom=max(pixels.shape[2:]) / max(each.width, each.height))
        return [done[i] for i in range(len(images))]

    def _batches(self, inputs: Sequence[np.ndarray]) -> Iterator[list[int]]:
        for places in by_shape([each.shape for each in inputs]):
            yield from [places] if self.notes["batches"] else ([place] for place in places)

    def _run(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        if min(pixels.shape[2:]) < (least := self.notes.get("smallest_side", 1)):
            raise DataError(
                f"An image is {pixels.shape[3]}x{pixels.shape[2]} once it is resized, and this "
                f"graph needs {least} pixels each way. Pad the image, or use the checkpoint."
            )
        with self._turns:
            return self.model(np.ascontiguousarray(pixels))

    def _objects(self, pixels: np.ndarray, image: np.ndarray, threshold: float) -> Prediction:
        boxes, scores, labels, *masks = self._run(pixels)
        height, width = size = image.shape[0], image.shape[1]
        boxes = boxes * np.array([width / pixels.shape[3], height / pixels.shape[2]] * 2, "f")
        found = []
        for i in np.flatnonzero(scores >= threshold):
            box, mask = boxes[i].tolist(), None
            if masks:
                mask = pasted_mask(masks[0][i], box, size, self.notes["mask_threshold"])
            found.append(Detection(int(labels[i]), box, mask, float(scores[i])))
        return detection_prediction(image, self.classes, found, bool(masks))

    def _chances(self, pixels: np.ndarray) -> np.ndarray:
        logits = self._run(pixels)[0]
        if self.notes["activation"] == "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def _opened(path: Path, runtime: str, streams: int, amp: bool) -> tuple[Any, dict[str, Any]]:
    threads = usable_cores() if streams > 1 else asked_threads()
    try:
        # A segmentor's labels are at the input's size, and we need them at the image's.
        run, metadata = RUNTIMES[runtime](path.read_bytes(), threads, streams, amp, "logits")
    except UserError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # The runtimes' errors share no base class.
        raise CheckpointError(
            f"{runtime} cannot load {path}, which may be cut short or not ONNX. Copy it again. "
            f"({' '.join(str(error).split()):.200})"
        ) from error
    if "mmscformer_format" not in metadata:
        raise CheckpointError(
            f"{path} does not say how to prepare an image: it is from an earlier release, or "
            "from another program. Write it again with `mmscformer export`."
        )
    notes = {}
    for key, text in metadata.items():
        with suppress(ValueError):  # Other tools add entries of their own.
            notes[key] = json.loads(text)
    if notes["mmscformer_format"] > GRAPH_FORMAT:
        raise CheckpointError(f"{path} is from a later release. Update mmscformer.")
    if "not_for_predict" in notes:
        raise CheckpointError(f"predict cannot use {path}: {notes['not_for_predict']}.")
    return run, notes


def _enlarged(scores: np.ndarray, size: Sequence[int], aligns_corners: bool) -> np.ndarray:
    if not aligns_corners:
        return cv2.resize(scores, (size[1], size[0]))
    for length in size:  # The rows, and then the columns as rows.
        places = np.linspace(0, len(scores) - 1, length, dtype="f")
        before, shares = places.astype(int), (places % 1)[:, None]
        after = np.minimum(before + 1, len(scores) - 1)
        scores = (scores[before] * (1 - shares) + scores[after] * shares).T
    return scores


def _padded(pixels: np.ndarray, padding: Mapping[str, Any]) -> np.ndarray:
    unit, (height, width) = padding["multiple"], pixels.shape[2:]
    sides = zip((height, width), padding["least"], strict=True)
    size = [max(least, math.ceil(side / unit) * unit) for side, least in sides]
    canvas = np.empty((*pixels.shape[:2], *size), "f")
    canvas[:] = np.reshape(padding["rgb"], (3, 1, 1))
    canvas[..., :height, :width] = pixels
    return canvas


def _by_windows(run: Logits, pixels: np.ndarray, notes: Mapping[str, Any]) -> np.ndarray:
    spans = [
        [
            slice(max(0, min(start, length - side)), start + side)
            for start in range(0, max(length - side, 0) + stride, stride)
        ]
        for length, side, stride in zip(
            pixels.shape[2:], notes["windows"]["size"], notes["windows"]["stride"], strict=True
        )
    ]
    sums, counts = None, np.zeros(pixels.shape[2:], "f")
    for rows, columns in itertools.product(*spans):
        window = rows, columns
        logits = run(part := pixels[..., rows, columns])
        sums = np.zeros(logits.shape[:2] + counts.shape, "f") if sums is None else sums
        for place in np.ndindex(logits.shape[:2]):
            sums[place][window] += _enlarged(logits[place], part.shape[2:], notes["align_corners"])
        counts[window] += 1
    return sums / counts


def label_map(
    run: Logits, pixels: np.ndarray, sizes: Sequence[Sequence[int]], notes: Mapping[str, Any]
) -> Iterator[np.ndarray]:
    """For each image of a batch, at its own size. Like mmseg, it enlarges in two steps."""
    (height, width), aligns = pixels.shape[2:], notes["align_corners"]
    pixels = _padded(pixels, notes["padding"]) if notes.get("padding") else pixels
    batch = _by_windows(run, pixels, notes) if notes.get("windows") else run(pixels)
    for logits, size in zip(batch, sizes, strict=True):
        planes = (_enlarged(each, pixels.shape[2:], aligns)[:height, :width] for each in logits)
        if len(logits) == 1:
            chances = np.exp(-np.logaddexp(0, -next(planes)))
            yield (_enlarged(chances, size, aligns) > notes["threshold"]).astype(np.uint8)
            continue
        best, labels = _enlarged(next(planes), size, aligns), np.zeros(size, np.uint8)
        for label, plane in enumerate(planes, 1):
            scores = _enlarged(plane, size, aligns)
            np.putmask(labels, scores > best, label)
            np.maximum(best, scores, out=best)
        yield labels
