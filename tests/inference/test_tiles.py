"""With a model that is never wrong, tiles must give what the whole image does."""

import cv2
import numpy as np
import pytest
from pycocotools import mask as mask_utils

import mmscformer
from mmscformer.data import rle
from mmscformer.data.predictions import Detection, detection_prediction, segmentation_prediction
from mmscformer.errors import ConfigError
from mmscformer.inference.tiling import make_tiles

from .models import photo, save_model, small_config


class Oracle:
    """A perfect backend, for images whose pixel values are object ids or class labels."""

    classes = list("abcd")
    white = 255
    ignore_exif = False
    tile = 0
    score_threshold = 0.3
    is_on_gpu = False
    streams = 2

    def __init__(self, task, has_masks=True):
        self.task = task
        self.has_masks = has_masks

    def predict(self, images, score_threshold, top_k):
        return list(map(self._predict_one, images))

    def _predict_one(self, image):
        if self.task == "segmentor":
            return segmentation_prediction(image, self.classes, image[..., 0].copy())
        detections = []
        for value in np.setdiff1d(image, [0]).tolist():
            mask = image[..., 0] == value
            x, y, w, h = cv2.boundingRect(mask.view(np.uint8))
            encoded = rle.encode(mask) if self.has_masks else None
            detections.append(Detection(value % 2, [x, y, x + w, y + h], encoded, 1 - value / 1000))
        return detection_prediction(image, self.classes, detections, self.has_masks)


@pytest.fixture
def tiled_and_whole(monkeypatch):
    def predict(oracle, values):
        monkeypatch.setattr("mmscformer.inference.predictor.OnnxBackend", lambda *_: oracle)
        image = np.dstack([values] * 3)
        return [mmscformer.Predictor("m.onnx", tile=tile)(image) for tile in (64, None)]

    return predict


@pytest.mark.parametrize("has_masks", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_objects_of_any_size_come_out_once_and_whole(tiled_and_whole, seed, has_masks):
    random = np.random.default_rng(seed)
    values = np.zeros((230, 301), np.uint8)
    values[5:100, 10:190], values[104:110] = 1, 2  # Over several tiles.
    for value in range(3, 120):  # Close together, but not over one another.
        (y, x), (h, w) = random.integers(0, values.shape), random.integers(3, 40, 2)
        if not values[y : y + h, x : x + w].any():
            values[y : y + h, x : x + w] = value
    tiled, whole = tiled_and_whole(Oracle("detector", has_masks), values)
    assert len(whole.objects) > 15
    assert tiled.objects == whole.objects


def test_label_maps(tiled_and_whole):
    values = np.random.default_rng(0).integers(0, 4, (150, 61), np.uint8)
    np.testing.assert_array_equal(tiled_and_whole(Oracle("segmentor"), values)[0].labels, values)


def test_tiles_overlap_by_a_fifth_or_more():
    starts = [tile.columns.start for tile in make_tiles(np.empty((100, 420)), 100)]
    assert starts == [0, 80, 160, 240, 320]
    assert len(make_tiles(np.empty((101, 421)), 100)) == 2 * 6


@pytest.mark.parametrize("seed", range(20))
def test_a_window_is_encoded_as_pycocotools_encodes_the_whole(seed):
    random = np.random.default_rng(seed)
    whole = np.zeros((4, 5), np.uint8, order="F")
    top, left = random.integers(0, 2, 2)
    window = whole[top : 4 - random.integers(2), left : 5 - random.integers(2)]
    window[:] = random.random(window.shape) < seed / 19
    encoded = rle.encode_window(window.astype(bool), top, left, (4, 5))
    assert encoded["counts"].encode() == mask_utils.encode(whole)["counts"]


def test_the_shrinking_warning_comes_once_and_names_the_flag(shapes, log):
    path = save_model(small_config("det", shapes))
    large = photo(600, 400)
    mmscformer.Predictor(path, tile=400)(large)
    predictor = mmscformer.Predictor(path)
    predictor(photo(150, 100))
    assert "--tile" not in log()
    predictor([large, large])
    assert log().count("--tile") == 1
    assert "600x400 is shrunk to 128 pixels" in log()
    with pytest.raises(ConfigError, match="Leave --tile out"):
        mmscformer.Predictor(save_model(small_config("cls", shapes)), tile=64)


class LineOracle(Oracle):
    """For images in which each bit of a pixel marks one line, so that lines can cross."""

    def _predict_one(self, image):
        masks = [mask for bit in range(8) if (mask := image[..., 0] >> bit & 1 > 0).sum() >= 12]
        boxes = [cv2.boundingRect(mask.view(np.uint8)) for mask in masks]
        detections = [
            Detection(0, [x, y, x + w, y + h], rle.encode(mask), 0.9)
            for mask, (x, y, w, h) in zip(masks, boxes, strict=True)
        ]
        return detection_prediction(image, self.classes, detections, True)


@pytest.mark.parametrize(
    "lines",
    [
        [((5 + 9 * i, 5), (140 + 9 * i, 170)) for i in range(4)],
        [((10, 15), (160, 105)), ((10, 50), (160, 40))],
    ],
)
def test_pieces_of_slanted_lines_are_paired_by_their_masks(tiled_and_whole, lines):
    masks = [cv2.line(np.zeros((175, 175), np.uint8), *ends, 1, 2) for ends in lines]
    tiled, _ = tiled_and_whole(LineOracle("detector"), sum(m << i for i, m in enumerate(masks)))
    assert len(tiled.objects) == len(lines)
    found = [obj["segmentation"] for obj in tiled.objects]
    ious = mask_utils.iou([rle.encode(mask > 0) for mask in masks], found, [0] * len(found))
    assert ious.max(1).min() > 0.98


@pytest.mark.parametrize("seed", range(20))
def test_windows_and_unions_agree_with_pycocotools(seed):
    random = np.random.default_rng(seed)
    masks = random.random((3, 7, 9)) < random.choice([0.02, 0.5, 0.98], (3, 1, 1))
    encoded = list(map(rle.encode, masks))
    for mask, runs in zip(masks, encoded, strict=True):
        window, pixels = rle.decode_window(runs)
        assert pixels.sum() == mask.sum()
        np.testing.assert_array_equal(pixels, mask[window])
    assert rle.union(encoded) == rle.encode(masks.any(0))


def test_a_strip_too_long_for_a_jpeg_keeps_its_results(monkeypatch):
    monkeypatch.setattr("mmscformer.inference.predictor.OnnxBackend", lambda *_: Oracle("detector"))
    pixels = np.zeros((20, 70_000, 3), np.uint8)
    pixels[5:15, 69_000:69_010] = 1
    cv2.imwrite("strip.png", pixels)
    run = mmscformer.predict("m.onnx", "strip.png", "out", tile=4000)
    assert [obj["bbox"] for obj in run.coco["annotations"]] == [[69_000, 5, 10, 10]]
    assert cv2.imread("out/overlays/strip.jpg").shape[1] == 35_000


@pytest.mark.parametrize("file", ["m.pth", "slim.pth", "m.onnx"])
def test_a_model_that_trained_on_tiles_tiles_large_images_by_default(shapes, file):
    save_model(small_config("seg", shapes, {"+tile": 64}))
    if file != "m.pth":
        mmscformer.export("m.pth", file)
    default, tiled, whole = (mmscformer.Predictor(file, tile=tile) for tile in (None, 64, 0))
    large, small = photo(200, 90), photo(120, 90)
    assert default(large).objects == tiled(large).objects != whole(large).objects
    assert default(small).objects == whole(small).objects
