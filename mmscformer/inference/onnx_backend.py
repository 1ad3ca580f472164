"""Predicts with an exported graph, from its metadata alone, and without torch."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data.log import warn
from ..deploy.resizing import resized
from ..deploy.runtimes import GRAPH_FORMAT, RUNTIMES, chosen_runtime, installed_runtimes
from ..errors import CheckpointError, DataError, UserError
from ..files import PathLike
from ..results.classes import prediction_of_scores
from ..results.objects import Detection, prediction_of_objects
from ..results.pasting import pasted_mask
from ..results.prediction import Prediction
from ..results.regions import prediction_of_labels
from .backend import by_shape
from .best_threshold import best_threshold
from .score_maps import label_map
from .streams import asked_threads, fitting_streams, usable_cores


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
        self.runtime = chosen_runtime(runtime, amp)
        load = partial(_opened, Path(path).expanduser(), streams=self.streams, amp=amp)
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
        self, pictures: Sequence[np.ndarray], score_threshold: float, top_k: int
    ) -> list[Prediction]:
        inputs = [resized(each, self.notes["resizing"]) for each in pictures]
        done = {}
        for places in self._batches(inputs):
            given, originals = [inputs[i] for i in places], [pictures[i] for i in places]
            pixels = np.ascontiguousarray(np.stack(given).transpose(0, 3, 1, 2)[:, ::-1], "f")
            if self.task == "detector":
                predictions = [self._objects(pixels, originals[0], score_threshold)]
            elif self.task == "segmentor":
                sizes = [each.shape[:2] for each in originals]
                maps = label_map(lambda part: self._run(part)[0], pixels, sizes, self.notes)
                pairs = zip(originals, maps, strict=True)
                predictions = [prediction_of_labels(p, self.classes, each) for p, each in pairs]
            else:
                names = self.notes.get("shown_names", self.classes)
                pairs = zip(originals, self._chances(pixels), strict=True)
                predictions = [prediction_of_scores(p, names, each, top_k) for p, each in pairs]
            for i, each in zip(places, predictions, strict=True):
                done[i] = replace(each, zoom=max(pixels.shape[2:]) / max(each.width, each.height))
        return [done[i] for i in range(len(pictures))]

    def _batches(self, inputs: Sequence[np.ndarray]) -> Iterator[list[int]]:
        for places in by_shape([each.shape for each in inputs]):
            yield from [places] if self.notes["batches"] else ([place] for place in places)

    def _run(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        if min(pixels.shape[2:]) < (least := self.notes.get("smallest_side", 1)):
            raise DataError(
                f"A picture is {pixels.shape[3]}x{pixels.shape[2]} once it is resized, and this "
                f"graph needs {least} pixels each way. Pad the picture, or use the checkpoint."
            )
        with self._turns:
            return self.model(np.ascontiguousarray(pixels))

    def _objects(self, pixels: np.ndarray, picture: np.ndarray, threshold: float) -> Prediction:
        boxes, scores, labels, *masks = self._run(pixels)
        height, width = size = picture.shape[0], picture.shape[1]
        boxes = boxes * np.array([width / pixels.shape[3], height / pixels.shape[2]] * 2, "f")
        found = []
        for i in np.flatnonzero(scores >= threshold):
            box, mask = boxes[i].tolist(), None
            if masks:
                mask = pasted_mask(masks[0][i], box, size, self.notes["mask_threshold"])
            found.append(Detection(int(labels[i]), box, mask, float(scores[i])))
        return prediction_of_objects(picture, self.classes, found, bool(masks))

    def _chances(self, pixels: np.ndarray) -> np.ndarray:
        logits = self._run(pixels)[0]
        if self.notes["activation"] == "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def _opened(path: Path, runtime: str, streams: int, amp: bool) -> tuple[Any, dict[str, Any]]:
    threads = usable_cores() if streams > 1 else asked_threads()
    try:
        # A segmentor's labels are at the input's size, and we need them at the picture's.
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
            f"{path} does not say how to prepare a picture: it is from an earlier release, or "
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
