"""Videos as cameras and browsers write them, and as disks damage them."""

import json
import os
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

import mmscformer
from mmscformer.cli import main

from .models import photo, save_model, small_config
from .test_tiles import Oracle


@pytest.fixture
def oracle(monkeypatch):
    class Blank(Oracle):
        def _predict_one(self, image):
            return super()._predict_one(np.zeros_like(image))

    monkeypatch.setattr("mmscformer.inference.predictor.OnnxBackend", lambda *_: Blank("detector"))
    return "m.onnx"


def record(name, codec="libx264", count=10, rate=10, milliseconds=100, **options):
    with av.open(name, "w") as video:
        stream = video.add_stream(codec, rate, options=options)
        stream.codec_context.width, stream.codec_context.height = 64, 48
        stream.codec_context.time_base = Fraction(1, 1000)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(photo(64, 48, number), format="rgb24")
            frame.pts, frame.time_base = number * milliseconds, Fraction(1, 1000)
            video.mux(stream.encode(frame))
        video.mux(stream.encode(None))


def lines_of(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def test_each_frame_is_predicted_as_its_image_would_be(shapes, capsys):
    model = save_model(small_config("seg", shapes))
    Path("in").mkdir()
    video = cv2.VideoWriter("in/clip.avi", cv2.VideoWriter.fourcc(*"FFV1"), 10, (90, 70))
    for seed in range(3):
        video.write(photo(90, 70, seed)[..., ::-1])
    video.release()
    Path("in/broken.mp4").write_bytes(bytes(99))
    for _ in range(2):
        assert main(["predict", model, "in", "--out-dir", "in/out"]) == 1
        printed = capsys.readouterr()
        assert "for 3 frames of clip.avi to" in printed.out
        assert "broken.mp4 has no video frame" in printed.err
    lines = lines_of("in/out/videos/clip.jsonl")
    assert [(line["frame"], line["seconds"]) for line in lines] == [(0, 0), (1, 0.1), (2, 0.2)]
    assert lines[2]["annotations"] == mmscformer.Predictor(model)(photo(90, 70, 2)).objects
    drawn = cv2.VideoCapture("in/out/videos/clip.mp4")
    assert drawn.get(cv2.CAP_PROP_FRAME_COUNT) == 3
    assert drawn.read()[1].shape == (70, 90, 3)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.ts", {}), ("a.mts", {}), ("a.webm", dict(codec="libvpx", rate=1000))],
)
def test_the_result_is_h264_and_lasts_as_long(oracle, name, options):
    record(name, **options)
    assert mmscformer.predict(oracle, name, "out").frames == {name: 10}
    with av.open("out/videos/a.mp4") as video:
        assert video.streams.video[0].codec_context.name == "h264"
        assert [frame.time for frame in video.decode()][-1] == pytest.approx(0.9, abs=0.01)


def test_a_latin_1_name(oracle):
    record("clip.mp4")
    name = os.fsdecode(b"caf\xe9.mp4")
    Path("clip.mp4").rename(name)
    assert mmscformer.predict(oracle, name, "out").frames == {name: 10}


def test_a_latin_1_title(oracle):
    def add_title(stream):
        stream.container.metadata["title"] = "cafe!"

    record_corner("clip.mp4", add_title)
    contents = Path("clip.mp4").read_bytes()
    assert b"cafe!" in contents
    Path("clip.mp4").write_bytes(contents.replace(b"cafe!", b"caf\xe9!"))
    assert mmscformer.predict(oracle, "clip.mp4", "out").frames == {"clip.mp4": 1}


def test_reading_goes_on_after_a_damaged_packet(oracle, log):
    record("clip.mp4", g="1")
    with av.open("clip.mp4") as video:
        packet = list(video.demux())[4]
        start, size = packet.pos, packet.size
    contents = bytearray(Path("clip.mp4").read_bytes())
    contents[start : start + size] = b"\xff" * size
    Path("clip.mp4").write_bytes(contents)
    assert mmscformer.predict(oracle, "clip.mp4", "out").frames == {"clip.mp4": 9}
    assert lines_of("out/videos/clip.jsonl")[-1]["seconds"] == 0.9
    assert "damaged" in log()


def test_a_failed_write_is_a_failure(oracle):
    resource = pytest.importorskip("resource")
    record("clip.mp4", count=20)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1400, limits[1]))
    try:
        run = mmscformer.predict(oracle, "clip.mp4", "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not run.frames
    assert "could not write out/videos/clip.mp4" in run.failures[0]


def test_a_playlist_cannot_open_other_files(oracle):
    record("secret.mp4")
    Path("list.mp4").write_text("ffconcat version 1.0\nfile secret.mp4\n")
    assert not mmscformer.predict(oracle, "list.mp4", "out").frames


def frame_seen(monkeypatch, name):
    """Return the first frame as the model gets it, as a map of where it is bright."""
    seen = []

    class Watcher(Oracle):
        def _predict_one(self, image):
            seen.append(image[..., 0] > 128)
            return super()._predict_one(np.zeros_like(image))

    backend = Watcher("detector")
    monkeypatch.setattr("mmscformer.inference.predictor.OnnxBackend", lambda *_: backend)
    mmscformer.predict("m.onnx", name, "out")
    return seen[0]


def record_corner(name, change):
    """Record a frame of 64x32 whose top left quarter is white."""
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:16, :32] = 255
    with av.open(name, "w") as video:
        stream = video.add_stream("libx264", 10)
        stream.codec_context.width, stream.codec_context.height = 64, 32
        change(stream)
        video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        video.mux(stream.encode(None))
    return pixels[..., 0] > 128


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_turned_and_mirrored_as_a_player_does(monkeypatch, turns, is_mirrored):
    """FFmpeg turns anticlockwise, and then mirrors."""
    stored = record_corner("a.mp4", lambda s: s.set_display_rotation(90 * turns, hflip=is_mirrored))
    shown = np.rot90(stored, turns)
    shown = shown[:, ::-1] if is_mirrored else shown
    np.testing.assert_array_equal(frame_seen(monkeypatch, "a.mp4"), shown)


@pytest.mark.parametrize(("aspect", "width"), [(Fraction(2), 128), (Fraction(3, 4), 48)])
def test_pixels_that_are_not_square_are_stretched(monkeypatch, aspect, width):
    record_corner("a.mp4", lambda s: setattr(s.codec_context, "sample_aspect_ratio", aspect))
    assert frame_seen(monkeypatch, "a.mp4").shape == (32, width)
    with av.open("out/videos/a.mp4") as video:
        assert video.streams.video[0].codec_context.width == width
