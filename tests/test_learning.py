"""The models learn on real data, from random weights."""

import pytest

import mmscformer

from .helpers import config

pytestmark = pytest.mark.slow


def test_mask_rcnn_learns_nuclei(shared_data):
    runner = mmscformer.train(config("examples/maskrcnn_nuclei"), data_root=shared_data / "nuclei")
    assert runner.iter == 400
    assert runner.train_loop.metrics["coco/segm_mAP_50"] >= 0.78


def test_semantic_fpn_memorises_six_ade20k_images(shared_data):
    data_root = shared_data / "ade/ADEChallengeData2016"
    runner = mmscformer.train(config("examples/fpn_memorise_ade20k"), data_root=data_root)
    assert runner.train_loop.metrics["aAcc"] > 90
