"""Predicts on a video's frames, and writes the results frame by frame."""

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

_DEFAULT_FPS = 25.0
_MAX_FPS = 1000
_MIN_FRAME_FRACTION = 0.9  # Warn if less is readable. A file's frame count is often an estimate.


def predict_video(
    predictor: Predictor, path: Path, stem: Path, is_stopped: Callable[[], object]
) -> int:
    """Write ``<stem>.mp4`` and ``<stem>.jsonl``, and return the number of frames."""
    with ExitStack() as stack:
        capture = cv2.VideoCapture(str(path.absolute()))
        stack.callback(capture.release)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        fps = capture.get(cv2.CAP_PROP_FPS)
        if not 0 < fps <= _MAX_FPS:
            fps = _DEFAULT_FPS
        claimed = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        frames = _read_frames(capture, max(claimed, 0), path.name)
        first = next(frames, None)
        if first is None:
            raise DataError(
                f"{path}: OpenCV cannot read any of its frames. It may be truncated, or use a "
                "codec that OpenCV lacks; convert it to H.264."
            )
        height, width = first[1].shape[:2]
        size = width + width % 2, height + height % 2  # The codec needs even sides.
        stem.parent.mkdir(parents=True, exist_ok=True)
        video = cv2.VideoWriter(f"{stem}.mp4", cv2.VideoWriter.fourcc(*"mp4v"), round(fps, 2), size)
        stack.callback(video.release)
        if not video.isOpened():
            raise DataError(f"{path}: OpenCV cannot write {stem}.mp4 at {size[0]}x{size[1]}.")
        lines = stack.enter_context(Path(f"{stem}.jsonl").open("w", buffering=1))
        batches = batched(itertools.chain([first], frames), predictor.batch_size)
        results = ordered_map(partial(_predict_frames, predictor), batches, predictor.image_streams)
        stack.enter_context(closing(results))
        count = 0
        while not is_stopped() and (batch := next(results, None)):
            for seconds, prediction in batch:
                video.write(_draw_frame(prediction, size))
                line = dict(frame=count, seconds=round(seconds, 3), annotations=prediction.objects)
                lines.write(f"{json.dumps(line)}\n")
                count += 1
    if count < _MIN_FRAME_FRACTION * claimed and not is_stopped():
        warn(f"{path} claims {claimed:,} frames, but only {count:,} can be read.")
    return count


def _predict_frames(
    predictor: Predictor, frames: list[tuple[float, np.ndarray]]
) -> list[tuple[float, Prediction]]:
    times = [seconds for seconds, _ in frames]
    predictions = predictor([frame[..., ::-1] for _, frame in frames])
    return list(zip(times, predictions, strict=True))


def _read_frames(
    capture: cv2.VideoCapture, claimed: int, name: str
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield (seconds, BGR frame) until the video ends, which may be after ``claimed`` frames."""
    for _ in itertools.chain(with_progress(range(claimed), name), itertools.count()):
        is_read, frame = capture.read()
        if not is_read:
            return
        yield capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, frame


def _draw_frame(prediction: Prediction, size: tuple[int, ...]) -> np.ndarray:
    """Draw a prediction with the legend over its bottom edge, so that all frames have one size."""
    drawing = cv2.cvtColor(np.asarray(prediction.draw()), cv2.COLOR_RGB2BGR)
    height = prediction.height * math.ceil(drawing.shape[1] / prediction.width)
    frame, legend = drawing[:height], drawing[height:][: height // 3]
    if len(legend) and legend.min() < 255:
        bottom = frame[height - len(legend) :]
        bottom[:] = cv2.addWeighted(bottom, 0.25, legend, 0.75, 0)
    return cv2.resize(frame, size, interpolation=cv2.INTER_AREA)
