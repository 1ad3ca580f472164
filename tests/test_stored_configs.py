"""The configs that earlier releases' `init` wrote still train. Each is named after its commit."""

import pytest

import mmscformer

from .cls.folders import draw_folders
from .helpers import TEST_DATA
from .user_data import scenes

METRICS = {
    "boxes": "coco/bbox_mAP",
    "instance": "coco/segm_mAP",
    "semantic": "mIoU",
    "classes": "accuracy/top1",
}


@pytest.mark.parametrize("path", sorted(TEST_DATA.glob("configs/*.py")), ids=lambda path: path.stem)
def test_it_trains_and_validates(path, tmp_path):
    scenes.write_instances()
    scenes.write_semantic()
    draw_folders()
    config = tmp_path / "stored.py"
    config.write_bytes(path.read_bytes().replace(b"/data/scenes", bytes(tmp_path)))
    options = {"train_cfg.max_iters": 1, "report": False}
    kind = path.stem.partition("_")[2]
    if kind in ("boxes", "instance"):  # After one step, no score would pass the usual threshold.
        options["model.test_cfg.rcnn"] = dict(score_thr=0, max_per_img=2)
    assert METRICS[kind] in mmscformer.train(config, cfg_options=options).train_loop.metrics
