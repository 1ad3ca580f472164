"""Images that decoders silently misread."""

import itertools
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import mmscformer
from mmscformer.data.drawing import class_colour
from mmscformer.data.images import read_header, read_image
from mmscformer.data.validation import BadSample
from mmscformer.errors import DataError

from . import scenes
from .test_images import GREY, RGB, rgb_of
from .test_planning import init, regions

TWELVE_BITS = RGB.astype(np.uint16) * 16


@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("pixels", [RGB, TWELVE_BITS], ids=["8", "12"])
def test_three_bands_however_they_are_tagged(photometric, planar, pixels):
    stored = pixels if planar == "contig" else pixels.transpose(2, 0, 1)
    tifffile.imwrite("a.tif", stored, photometric=photometric, planarconfig=planar)
    assert np.abs(rgb_of("a.tif", white=4095) - RGB.astype(float)).max() <= 1
    assert read_header("a.tif").size() == (80, 56)


@pytest.mark.parametrize(
    ("bands", "kind"), list(itertools.product([2, 4, 5, 13], ["uint8", "uint16"]))
)
def test_other_numbers_of_bands_are_refused(bands, kind):
    pixels = np.ones((8, 9, bands), kind)
    tifffile.imwrite("a.tif", pixels, photometric="minisblack", planarconfig="contig")
    for read in (read_header, read_image):
        with pytest.raises(BadSample, match=f"{bands} bands; only 1 or 3"):
            read("a.tif")


def test_several_pages_are_refused_but_a_preview_is_not():
    tifffile.imwrite("a.tif", RGB.transpose(2, 0, 1), photometric="minisblack")
    with pytest.raises(BadSample, match="3 pages"):
        read_header("a.tif")
    scenes.scene(0).save("a.tif", save_all=True, append_images=[scenes.scene(0).reduce(4)])
    assert np.array_equal(rgb_of("a.tif"), RGB)


def test_a_bad_image_is_reported_under_the_images_folder():
    data = regions()
    Path("images/scene_1.jpg").unlink()
    tifffile.imwrite("images/scene_1.tif", np.ones((56, 80, 5), "uint16"), planarconfig="contig")
    with pytest.raises(DataError, match=r"images: images with bands.*scene_1\.tif \(5 bands"):
        init(data)


@pytest.mark.parametrize(("ink", "background"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_a_transparent_drawing_gets_a_background(ink, background, mode):
    image = Image.new(mode[:-1], (80, 56), (ink,) * (len(mode) - 1))
    image.putalpha(Image.fromarray((GREY > 0) * np.uint8(255)))
    image.save("a.png")
    assert np.array_equal(rgb_of("a.png")[..., 1], np.where(GREY > 0, ink, background))


def test_a_cut_out_keeps_its_pixels():
    Image.fromarray(np.dstack([RGB, (GREY > 0) * np.uint8(255)])).save("a.png")
    assert np.array_equal(rgb_of("a.png"), RGB)


def test_a_jpeg_with_a_damaged_middle_is_refused_and_padding_is_not():
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (56, 80, 3), np.uint8)).save("a.jpg")
    whole = Path("a.jpg").read_bytes()
    Path("a.jpg").write_bytes(whole[:-2] + bytes(900) + whole[-2:])
    assert read_header("a.jpg", decode=True).size() == (80, 56)
    data = regions()
    for middle in (b"", bytes(900)):
        Path("images/scene_1.jpg").write_bytes(whole[:1500] + middle + whole[2400:])
        with pytest.raises(DataError, match=r"damaged inside: scene_1\.jpg"):
            init(data)


def test_white_fits_the_validation_images_and_brighter_ones_are_refused_later():
    def write(folder, factor):
        Path(folder).mkdir(exist_ok=True)
        for i in range(3):
            grey = np.asarray(scenes.scene(i).convert("L"), np.uint16)
            cv2.imwrite(f"{folder}/scene_{i + 1}.png", grey[:: 1 if factor == 16 else -1] * factor)

    scenes.write_semantic()
    write("dim", 16)
    write("bright", 64)
    folders = dict(train_images="dim", train_masks="masks", val_images="bright", val_masks="masks")
    written = mmscformer.init_config("a.py", mmscformer.SegmentationData(**folders), timing=False)
    assert mmscformer.load_config("a.py").val_dataloader.dataset.white == 16383
    assert re.search(r"training.*4095.*validation.*16383", written.notes[-1])
    write("bright", 257)
    with pytest.raises(DataError, match=r"brighter than.*scene_1\.png \(up to 65535"):
        mmscformer.train("a.py")


def test_class_colours_can_be_told_apart():
    """A CIELAB distance of 2 is just visible, and one of 30 is plainly another colour."""
    for count, min_distance in ((12, 35), (20, 25), (150, 11)):
        rgb = np.array([list(map(class_colour, range(count)))], np.float32) / 255
        lab = cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab)[0]
        assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(lab, 2)) > min_distance
