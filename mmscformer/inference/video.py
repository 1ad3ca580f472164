"""Predicts on a video's frames, and writes them as they come."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ..console import warn, with_progress
from ..data.predictions import Prediction
from ..errors import DataError
from .predictor import Predictor
from .streams import batched, ordered_map

_USUAL_RATE, _FASTEST_RATE = 25.0, 1000
_ENOUGH_FRAMES = 0.9  # Of those that the file claims, which is often only an estimate.


def predict_video(
    predictor: Predictor, path: Path, stem: Path, is_stopped: Callable[[], object]
) -> int:
    """Write ``stem`` with .mp4 and with .jsonl, and return the number of frames."""
    with ExitStack() as opened:
        capture = cv2.VideoCapture(str(path.absolute()))
        opened.callback(capture.release)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        rate, claimed = capture.get(cv2.CAP_PROP_FPS), int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        rate = rate if 0 < rate <= _FASTEST_RATE else _USUAL_RATE
        frames = _frames(capture, max(claimed, 0), path.name)
        if (first := next(frames, None)) is None:
            raise DataError(
                f"{path}: OpenCV can read no frame of it. It may be cut short, or in a codec that "
                "OpenCV lacks; convert it to H.264."
            )
        size = tuple(side + side % 2 for side in first[1].shape[1::-1])  # As the codec needs.
        stem.parent.mkdir(parents=True, exist_ok=True)
        video = cv2.VideoWriter(
            f"{stem}.mp4", cv2.VideoWriter.fourcc(*"mp4v"), round(rate, 2), size
        )
        opened.callback(video.release)
        if not video.isOpened():
            raise DataError(f"{path}: OpenCV cannot write {stem}.mp4 at {size[0]}x{size[1]}.")
        lines = opened.enter_context(Path(f"{stem}.jsonl").open("w", buffering=1))
        count, frames = 0, itertools.chain([first], frames)
        batches = batched(frames, predictor.batch_size)
        predicted = ordered_map(partial(_with_times, predictor), batches, predictor.image_streams)
        opened.enter_context(closing(predicted))
        while not is_stopped() and (some := next(predicted, None)):
            for seconds, each in some:
                video.write(_drawn(each, size))
                line = {"frame": count, "seconds": round(seconds, 3), "annotations": each.objects}
                lines.write(f"{json.dumps(line)}\n")
                count += 1
    if count < _ENOUGH_FRAMES * claimed and not is_stopped():
        warn(f"{path} claims {claimed:,} frames, and has {count:,} that can be read.")
    return count


def _with_times(
    predictor: Predictor, frames: list[tuple[float, np.ndarray]]
) -> list[tuple[float, Prediction]]:
    predictions = predictor([frame[..., ::-1] for _, frame in frames])
    return [(seconds, each) for (seconds, _), each in zip(frames, predictions, strict=True)]


def _frames(
    capture: cv2.VideoCapture, claimed: int, name: str
) -> Iterator[tuple[float, np.ndarray]]:
    for _ in itertools.chain(with_progress(range(claimed), name), itertools.count()):
        is_read, frame = capture.read()
        if not is_read:
            return
        yield capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, frame


def _drawn(prediction: Prediction, size: tuple[int, ...]) -> np.ndarray:
    """With its legend over its foot, so that every frame has the video's own size."""
    page = cv2.cvtColor(np.asarray(prediction.draw()), cv2.COLOR_RGB2BGR)
    height = prediction.height * math.ceil(page.shape[1] / prediction.width)
    frame, legend = page[:height], page[height:][: height // 3]
    if len(legend) and legend.min() < 255:
        foot = frame[height - len(legend) :]
        foot[:] = cv2.addWeighted(foot, 0.25, legend, 0.75, 0)
    return cv2.resize(frame, size, interpolation=cv2.INTER_AREA)
