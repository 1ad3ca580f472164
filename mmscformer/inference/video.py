"""Predicts on a video's frames, and writes the results frame by frame."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from packaging.version import Version

from ..console import warn, with_progress
from ..data.predictions import Prediction
from ..errors import DataError
from ..extras import require
from ..streams import batched, ordered_map
from .predictor import Predictor

_DEFAULT_FPS, _MAX_FPS = 25, 240
_MAX_PIXEL_ASPECT = 8
_TIME_BASE = Fraction(1, 90_000)
_MIN_FRAME_FRACTION = 0.9  # Warn if less is readable. A file's frame count is often an estimate.
# Playlists are left out, since they make FFmpeg open other files and addresses.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegvideo,mpegts,asf,flv,ogg,h264,hevc,m4v"
Frame = tuple[float, np.ndarray]  # The seconds since the first frame, and the RGB pixels.


def predict_video(
    predictor: Predictor, path: Path, stem: Path, is_stopped: Callable[[], object]
) -> int:
    """Write ``<stem>.mp4`` and ``<stem>.jsonl``, and return the number of frames."""
    av = require("av")
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
            source = stack.enter_context(_open_for_reading(file))
            reader = _FrameReader(source, path.name)
            frames = iter(reader)
            first = next(frames)
        except (av.FFmpegError, OSError, IndexError, StopIteration) as error:
            raise DataError(
                f"{path} has no video frame that can be read. It may be truncated: copy it again."
            ) from error
        batches = batched(itertools.chain([first], frames), predictor.batch_size)
        results = ordered_map(partial(_predict_frames, predictor), batches, predictor.image_streams)
        stack.enter_context(closing(results))
        running = itertools.takewhile(lambda _: not is_stopped(), results)
        try:
            count = _write(itertools.chain.from_iterable(running), stem, first[1].shape, reader.fps)
        except (av.FFmpegError, OSError) as error:
            raise DataError(
                f"{path}: could not write {stem}.mp4 or .jsonl: {error.strerror}. Make room, or "
                "choose another --out-dir."
            ) from error
    if reader.damaged:
        warn(f"{path} is damaged: {reader.damaged:,} packets were skipped, and the rest was read.")
    elif count < _MIN_FRAME_FRACTION * reader.claimed and not is_stopped():
        warn(f"{path} claims {reader.claimed:,} frames, but only {count:,} can be read.")
    return count


def _open_for_reading(file: BinaryIO) -> Any:
    av = require("av")
    # Earlier releases refuse a title that is not in UTF-8, and later ones lack the argument.
    lenient = {"metadata_errors": "ignore"} if Version(av.__version__).major < 19 else {}
    return av.open(file, options={"format_whitelist": _CONTAINERS}, **lenient)


class _FrameReader:
    """Yields a video's frames as a player shows them. It skips packets that it cannot decode."""

    def __init__(self, container: Any, name: str) -> None:
        self.container = container
        self.name = name
        self.stream = container.streams.video[0]
        self.claimed = self.stream.frames  # 0 if the file does not say.
        self.damaged = 0
        self.pixel_aspect = self.stream.sample_aspect_ratio or 1
        if not 1 / _MAX_PIXEL_ASPECT <= self.pixel_aspect <= _MAX_PIXEL_ASPECT:
            raise DataError(
                f"{name} states pixels of the aspect ratio {self.pixel_aspect}, and the limit is "
                f"{_MAX_PIXEL_ASPECT} either way. Encode it again with square pixels."
            )
        rate = self.stream.average_rate or self.stream.guessed_rate or 0
        # Only a hint: a browser's WebM claims 1,000. Every frame keeps its own time.
        self.fps = Fraction(rate if 0 < rate <= _MAX_FPS else _DEFAULT_FPS).limit_denominator(1001)

    def _decoded(self) -> Iterator[Any]:
        error = require("av").FFmpegError
        packets = self.container.demux(self.stream)
        try:
            for packet in with_progress(packets, self.name, self.claimed or None):
                try:
                    yield from packet.decode()
                except error:
                    self.damaged += 1
        except error:  # The container itself cannot be read any further.
            self.damaged += 1
            with suppress(error):
                yield from self.stream.decode(None)

    def __iter__(self) -> Iterator[Frame]:
        start = None
        step = 1 / float(self.fps)
        seconds = -step
        for frame in self._decoded():
            start = frame.time if start is None else start
            stated = -math.inf if frame.time is None else frame.time - start
            seconds = stated if stated > seconds + _TIME_BASE else seconds + step
            width = max(1, round(frame.width * self.pixel_aspect))
            pixels = frame.to_ndarray(format="rgb24", width=width)
            yield seconds, _as_displayed(pixels, frame.side_data.get("DISPLAYMATRIX"))


def _as_displayed(pixels: np.ndarray, display_matrix: Any) -> np.ndarray:
    """Turn and mirror a frame as its display matrix says, if it has one, in quarter turns."""
    if display_matrix is None:
        return pixels
    # Each row says where a step along one axis of the stored frame leads on the screen.
    matrix = np.frombuffer(bytes(display_matrix), np.int32).reshape(3, 3)[:2, :2].astype(float)
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels = pixels.swapaxes(0, 1)
        matrix = matrix[::-1]
    if matrix[0, 0] < 0:
        pixels = pixels[:, ::-1]
    if matrix[1, 1] < 0:
        pixels = pixels[::-1]
    return pixels


def _predict_frames(predictor: Predictor, frames: list[Frame]) -> list[tuple[float, Prediction]]:
    times = [seconds for seconds, _ in frames]
    return list(zip(times, predictor([pixels for _, pixels in frames]), strict=True))


def _write(
    results: Iterator[tuple[float, Prediction]], stem: Path, shape: tuple[int, ...], fps: Fraction
) -> int:
    """Write the drawn frames in H.264, which browsers play, and return their number."""
    av = require("av")
    size = shape[1] + shape[1] % 2, shape[0] + shape[0] % 2  # The codec needs even sides.
    stem.parent.mkdir(parents=True, exist_ok=True)
    count = 0
    with (
        Path(f"{stem}.jsonl").open("w", buffering=1) as lines,
        Path(f"{stem}.mp4").open("wb") as file,
        av.open(file, "w", "mp4") as video,
    ):
        stream = video.add_stream("libx264", fps, options={"preset": "veryfast"})
        encoder = stream.codec_context
        encoder.width, encoder.height = size
        encoder.pix_fmt = "yuv420p"
        encoder.time_base = _TIME_BASE
        for seconds, prediction in results:
            frame = av.VideoFrame.from_ndarray(_draw_frame(prediction, size), format="rgb24")
            frame.pts, frame.time_base = round(seconds / _TIME_BASE), _TIME_BASE
            video.mux(stream.encode(frame))
            line = dict(frame=count, seconds=round(seconds, 3), annotations=prediction.objects)
            lines.write(f"{json.dumps(line)}\n")
            count += 1
        video.mux(stream.encode(None))
    return count


def _draw_frame(prediction: Prediction, size: tuple[int, ...]) -> np.ndarray:
    """Draw a prediction with the legend over its bottom edge, so that all frames have one size."""
    drawing = np.array(prediction.draw())
    height = prediction.height * math.ceil(drawing.shape[1] / prediction.width)
    frame, legend = drawing[:height], drawing[height:][: height // 3]
    if len(legend) and legend.min() < 255:
        bottom = frame[height - len(legend) :]
        bottom[:] = cv2.addWeighted(bottom, 0.25, legend, 0.75, 0)
    return cv2.resize(frame, size, interpolation=cv2.INTER_AREA)
