from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as mask_utils

from mmscformer.data import drawing, rle
from mmscformer.data.bit_depth import fitting_white
from mmscformer.data.drawing import Box, class_colour, draw_overlay
from mmscformer.data.images import read_header, read_image
from mmscformer.data.inputs import find_inputs, output_stems
from mmscformer.data.validation import BadSample

from . import scenes

RGB = np.asarray(scenes.scene(0))
GREY = np.asarray(scenes.scene(0).convert("L"))


def rgb_of(path, **options):
    return read_image(path, **options)[..., ::-1]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.png", "RGB"),
        ("a.PNG", "RGBA"),
        ("a.tif", "RGBA"),
        ("a.tif", "CMYK"),
        ("a.bmp", "RGB"),
        ("a.gif", "P"),
        ("a.png", "P"),
    ],
)
def test_colour_modes(name, mode):
    image = scenes.scene(0).quantize() if mode == "P" else scenes.scene(0).convert(mode)
    if mode == "RGBA":
        image.putalpha(128)
    image.save(name)
    assert np.array_equal(rgb_of(name), RGB)


def test_cmyk_jpeg():
    scenes.scene(0).convert("CMYK").save("a.jpg", quality=100)
    assert np.abs(rgb_of("a.jpg") - RGB.astype(float)).max() < 4


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])
def test_8_12_and_16_bits(name, pixels):
    expected = np.broadcast_to(np.atleast_3d(pixels), RGB.shape)
    for stored, white in [
        (pixels, 65535),
        (pixels.astype(np.uint16) * 257, 65535),
        (pixels.astype(np.uint16) * 16, 4095),
    ]:
        cv2.imwrite(name, stored)
        assert np.abs(read_image(name, white=white) - expected.astype(float)).max() <= 1
        assert (fitting_white([read_header(name, decode=True).levels]) or 65535) == white


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_matches_pillow(name, orientation):
    scenes.save_with_orientation(scenes.scene(0), name, orientation)
    upright = ImageOps.exif_transpose(Image.open(name))
    assert np.abs(rgb_of(name) - np.asarray(upright, float)).mean() < 1
    assert read_header(name).size() == upright.size == ((56, 80) if orientation > 4 else (80, 56))


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp"])
def test_a_truncated_file_is_refused_and_trailing_bytes_are_not(name):
    scenes.scene(0).save(name)
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole + b"camera's own trailer")
    assert read_header(name).size() == (80, 56)
    assert read_image(name).shape == (56, 80, 3)
    Path(name).write_bytes(whole[:-120])
    for read in (read_header, read_image):
        with pytest.raises(BadSample, match="truncated"):
            read(name)


@pytest.mark.parametrize("seed", range(30))
def test_run_lengths_agree_with_pycocotools(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 90, 2)) < rng.choice([0, 0.002, 0.5, 0.998, 1])
    expected = mask_utils.encode(np.asfortranarray(mask))["counts"].decode()
    assert rle.encode(mask) == {"size": list(mask.shape), "counts": expected}
    runs = rle.run_lengths(expected)
    assert np.array_equal(np.repeat(np.arange(len(runs)) % 2, runs), mask.ravel(order="F"))


def test_a_name_that_no_font_has_becomes_its_number(monkeypatch):
    monkeypatch.setattr(drawing, "_system_fonts", list)
    assert drawing._text_and_font.__wrapped__("円盤", "class 2")[0] == "class 2"
    assert drawing._text_and_font.__wrapped__("Größe $x$\nжди", "class 2")[0] == "Größe $x$ жди"


def test_an_overlay_tints_its_regions_only():
    regions = np.zeros((600, 600), np.uint8)
    regions[300:400, 300:400] = 1
    black = np.zeros((600, 600, 3), np.uint8)
    drawn = draw_overlay(black, ["a", "b"], regions, [1], [Box((100, 100, 200, 200), 0)])
    assert drawn.getpixel((350, 350)) == tuple(round(0.4 * part) for part in class_colour(1))
    assert drawn.getpixel((100, 150)) == class_colour(0)
    assert drawn.getpixel((150, 150)) == drawn.getpixel((500, 500)) == (0, 0, 0)


def test_inputs_keep_their_folders_and_never_collide():
    for name in [
        "a/x.jpg",
        "a/x.PNG",
        "a/X.jpg",
        "a/deep/y.JPG",
        "a/.z.jpg",
        "a/notes.txt",
        "b [1]/x.jpg",
    ]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    found, empty = find_inputs(["a", "b [1]/*.jpg", "a/x.jpg", "c"])
    assert output_stems(found.values()) == [
        "a/X.jpg",
        "a/deep/y",
        "a/x.PNG",
        "a/x.jpg_2",
        "b [1]/x",
    ]
    assert empty == ["c"]
    assert list(map(str, find_inputs(["a/**/y.jpg"])[0].values())) == ["deep/y.JPG"]
