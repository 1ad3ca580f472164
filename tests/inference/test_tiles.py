"""With a model that is never wrong, tiles must give what the whole image does."""

import cv2
import numpy as np
import pytest
from pycocotools import mask as mask_utils

import mmscformer
from mmscformer.data import rle
from mmscformer.data.predictions import Detection, detection_prediction, segmentation_prediction
from mmscformer.errors import ConfigError
from mmscformer.inference import predictor as predictor_module
from mmscformer.inference.tiling import tiles_of

from .models import photo, save_model, small_config


class Oracle:
    """Each value of the image is an object, or a class."""

    classes, white, score_threshold, is_on_gpu, streams = list("abcd"), 255, 0.3, False, 2

    def __init__(self, task, has_masks=True):
        self.task, self.has_masks = task, has_masks

    def predict(self, images, *_):
        return list(map(self._one, images))

    def _one(self, image):
        if self.task == "segmentor":
            return segmentation_prediction(image, self.classes, image[..., 0].copy())
        found = []
        for value in np.setdiff1d(image, [0]).tolist():
            x, y, w, h = cv2.boundingRect((mask := image[..., 0] == value).view(np.uint8))
            encoded = rle.encode(mask) if self.has_masks else None
            found.append(Detection(value % 2, [x, y, x + w, y + h], encoded, 1 - value / 1000))
        return detection_prediction(image, self.classes, found, self.has_masks)


@pytest.fixture
def both_ways(monkeypatch):
    def predict(oracle, values):
        monkeypatch.setattr(predictor_module, "OnnxBackend", lambda *_: oracle)
        image = np.dstack([values] * 3)
        return [mmscformer.Predictor("m.onnx", tile=tile)(image) for tile in (64, None)]

    return predict


@pytest.mark.parametrize("has_masks", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_objects_of_any_size_come_out_once_and_whole(both_ways, seed, has_masks):
    random, values = np.random.default_rng(seed), np.zeros((230, 301), np.uint8)
    values[5:100, 10:190], values[104:110] = 1, 2  # Over several tiles.
    for value in range(3, 120):  # Close together, but not over one another.
        (y, x), (h, w) = random.integers(0, values.shape), random.integers(3, 40, 2)
        if not values[y : y + h, x : x + w].any():
            values[y : y + h, x : x + w] = value
    tiled, whole = both_ways(Oracle("detector", has_masks), values)
    assert len(whole.objects) > 15 and tiled.objects == whole.objects


def test_label_maps(both_ways):
    values = np.random.default_rng(0).integers(0, 4, (150, 61), np.uint8)
    np.testing.assert_array_equal(both_ways(Oracle("segmentor"), values)[0].labels, values)


def test_tiles_overlap_by_a_fifth_or_more():
    starts = [each.columns.start for each in tiles_of(np.empty((100, 420)), 100)]
    assert starts == [0, 80, 160, 240, 320]
    assert len(tiles_of(np.empty((101, 421)), 100)) == 2 * 6


@pytest.mark.parametrize("seed", range(20))
def test_a_window_is_encoded_as_pycocotools_encodes_the_whole(seed):
    random, whole = np.random.default_rng(seed), np.zeros((4, 5), np.uint8, order="F")
    top, left = random.integers(0, 2, 2)
    window = whole[top : 4 - random.integers(2), left : 5 - random.integers(2)]
    window[:] = random.random(window.shape) < seed / 19
    encoded = rle.encode_window(window.astype(bool), top, left, (4, 5))
    assert encoded["counts"].encode() == mask_utils.encode(whole)["counts"]


def test_shrinking_is_said_once_and_names_the_flag(shapes, log):
    path, large = save_model(small_config("det", shapes)), photo(600, 400)
    mmscformer.Predictor(path, tile=400)(large)
    (predictor := mmscformer.Predictor(path))(photo(150, 100))
    assert "--tile" not in log()
    predictor([large, large])
    assert log().count("--tile") == 1 and "600x400 is shrunk to 128 pixels" in log()
    with pytest.raises(ConfigError, match="Leave --tile out"):
        mmscformer.Predictor(save_model(small_config("cls", shapes)), tile=64)
