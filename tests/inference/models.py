"""Small models with dummy weights, whose checkpoints hold their config."""

import json

import numpy as np
import onnx
import torch
from PIL import Image
from pycocotools import mask as mask_utils

from mmscformer.inference.load_model import load_trained

from ..cls.folders import CLASSES, tiny_classifier
from ..helpers import randomise, tiny_config


def save_model(cfg, path="m.pth"):
    torch.manual_seed(0)
    trained = load_trained(cfg, None)
    for name, weight in randomise(trained.model).named_parameters():
        if name.endswith(("conv_seg.weight", "fc_cls.weight", "conv_logits.weight")):
            torch.nn.init.normal_(weight, std=0.5)
    meta = {"cfg": cfg.pretty_text, "classes": trained.classes or CLASSES}
    torch.save({"state_dict": trained.model.state_dict(), "meta": meta}, path)
    return path


def small_config(task, shapes, options=None):
    if task == "cls":
        return tiny_classifier(options={"model.head.num_classes": 3, **(options or {})})
    few_boxes = {"model.test_cfg.rpn.max_per_img": 40, "model.test_cfg.rcnn.max_per_img": 12}
    cfg = tiny_config(task, shapes, (few_boxes if task == "det" else {}) | (options or {}))
    if task == "det":
        cfg.test_dataloader.dataset.pipeline[1].update(scale=(128, 128), scale_factor=None)
    return cfg


def photo(width, height, seed=0):
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 200, (6, 7, 3), np.uint8)).resize((width, height))
    return np.asarray(coarse) + random.integers(0, 50, (height, width, 3), np.uint8)


def read_metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def assert_alike(actual, expected):
    assert (actual.width, actual.height) == (expected.width, expected.height)
    assert (actual.labels is None) == (expected.labels is None)
    assert actual.labels is None or (actual.labels == expected.labels).mean() > 0.995
    for one, other in zip(actual.objects, expected.objects, strict=True):
        assert one.keys() == other.keys()
        assert one["category_name"] == other["category_name"]
        if "score" in one:
            assert abs(one["score"] - other["score"]) < 1e-3, (one, other)
            np.testing.assert_allclose(one.get("bbox", 0), other.get("bbox", 0), atol=0.1)
        if "score" in one and one.get("segmentation") and other["area"] > 50:
            assert mask_utils.iou([one["segmentation"]], [other["segmentation"]], [0]) > 0.97
