"""Over the plans that init makes, predict on the validation images gives the score of test."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import mmscformer

from ..inference.models import photo, save_model
from . import scenes
from .test_planning import init

TRAIN_SIDE = 64
# The validation images' size, and whether they are stored sideways under an EXIF tag.
VIEWS = [((64, 64), False), ((300, 300), False), ((150, 90), True)]
FEW = {"model.test_cfg.rpn.max_per_img": 20, "model.test_cfg.rcnn.max_per_img": 10}


def draw_split(split, count, size, has_exif, seed):
    """Draw squares with evenly spread objects, which look like tiles, and label them three ways."""
    random = np.random.default_rng(seed)
    coco = dict(images=[], annotations=[], categories=[dict(id=i, name="ab"[i]) for i in (0, 1)])
    for number in range(count):
        name = f"{'ab'[number % 2]}/{split}{number}.png"
        image, mask = Image.fromarray(photo(*size, seed + number)), Image.new("L", size)
        coco["images"].append(dict(id=number, file_name=name, width=size[0], height=size[1]))
        for corner in ((0, 0), (0, 0.5), (0.5, 0), (0.5, 0.5)):
            x, y = ((corner + random.uniform(0, 0.25, 2)) * size).round().tolist()
            box, label = [x, y, size[0] // 4, size[1] // 4], int(random.integers(2))
            ring = scenes.ring(1, box)
            ImageDraw.Draw(image).polygon(ring, ("white", "red")[label])
            ImageDraw.Draw(mask).polygon(ring, label + 1)
            coco["annotations"].append(
                dict(image_id=number, category_id=label, bbox=box, segmentation=[ring])
            )
        for folder in ("images", "masks"):
            Path(folder, split, name).parent.mkdir(parents=True, exist_ok=True)
        scenes.save_with_orientation(image, f"images/{split}/{name}", 6 if has_exif else 1)
        mask.save(f"masks/{split}/{name}")
    Path(f"{split}.json").write_text(json.dumps(coco))


def plan(task, size, has_exif):
    draw_split("train", 26, (TRAIN_SIDE, TRAIN_SIDE), has_exif, 0)
    draw_split("val", 2, size, has_exif, 100)
    folders = dict(train_images="images/train", val_images="images/val", ignore_exif=has_exif)
    if task == "classes":
        data = mmscformer.ClassificationData(data="images", ignore_exif=has_exif)
    elif task == "semantic":
        data = mmscformer.SegmentationData(
            train_masks="masks/train", val_masks="masks/val", **folders
        )
    else:
        files = dict(train_ann="train.json", val_ann="val.json")
        data = mmscformer.DetectionData(masks=task == "instance", **files, **folders)
    return init(data, arch="xxs", size=TRAIN_SIDE)[0]


def label_as_predicted(task, model):
    """Make what predict finds the ground truth. Any other view of an image then scores less."""
    if task == "semantic":
        mmscformer.predict(model, "images/val", "out")
        for path in Path("out/labels").rglob("*.png"):
            labels = np.asarray(Image.open(path))
            assert len(np.unique(labels)) > 1
            Image.fromarray(labels).save(Path("masks/val", path.relative_to("out/labels")))
        return
    mmscformer.predict(model, "images/val", "out", ids_from="val.json")
    found = json.loads(Path("out/coco_results.json").read_text())
    coco = json.loads(Path("val.json").read_text())
    coco["info"] = {}
    coco["annotations"] = []
    for number, record in enumerate(found[::2], 1):
        box = record["bbox"]
        if min(box[2:]) > 2:
            shape = dict(area=box[2] * box[3], segmentation=[scenes.ring(1, box)])
            coco["annotations"].append(dict(record, id=number, iscrowd=0, **shape))
    Path("val.json").write_text(json.dumps(coco))


def score_of_predict(task, model):
    """Score predict's files with pycocotools or by hand, as a user would."""
    if task == "semantic":
        mmscformer.predict(model, "images/val", "out")
        agreeing = []
        for path in Path("out/labels").rglob("*.png"):
            truth = Image.open(Path("masks/val", path.relative_to("out/labels")))
            agreeing.append(np.mean(np.asarray(Image.open(path)) == np.asarray(truth)))
        return "aAcc", 100 * np.mean(agreeing)
    mmscformer.predict(model, "images/val", "out", ids_from="val.json")
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO("val.json")
        evaluation = COCOeval(truth, truth.loadRes("out/coco_results.json"), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return "coco/bbox_mAP", evaluation.stats[0]


def assert_same_scores(task, cfg):
    if task == "semantic":  # With random weights, all pixels would get one class.
        options = {"train_cfg.max_iters": 30, "param_scheduler.0.end": 2, "report": False}
        shutil.copy(mmscformer.train(cfg, cfg_options=options).checkpoint_hook.last_ckpt, "m.pth")
    else:
        save_model(cfg)
    mmscformer.export("m.pth", "m.onnx")
    label_as_predicted(task, "m.pth")
    for model in ("m.pth", "m.onnx"):
        metric, expected = score_of_predict(task, model)
        assert expected > 0.2
        assert mmscformer.test(cfg, model)[metric] == pytest.approx(expected, rel=0.01), model


@pytest.mark.parametrize(
    ("task", "view"),
    [("boxes", 1), ("instance", 2), ("semantic", 0), ("semantic", 1), ("semantic", 2)],
)
def test_detectors_and_segmentors(task, view):
    cfg = plan(task, *VIEWS[view])
    assert_same_scores(task, cfg if task == "semantic" else mmscformer.load_config(cfg, FEW))


def test_a_config_that_asks_for_tiles_is_scored_in_tiles(log):
    cfg = mmscformer.load_config(plan("semantic", *VIEWS[1]), {"tile": TRAIN_SIDE})
    assert_same_scores("semantic", cfg)
    assert "tile=64" in log()
    assert mmscformer.test(cfg, "m.pth", cfg_options={"tile": 0})["aAcc"] < 98


@pytest.mark.parametrize("is_grey", [False, True])
def test_classifiers(is_grey):
    cfg = plan("classes", *VIEWS[2])
    if is_grey:
        cfg.model.backbone.in_channels = 1
        cfg.model.data_preprocessor = dict(mean=[114.0], std=[58.0], to_rgb=False)
        cfg.test_dataloader.dataset.pipeline[0]["color_type"] = "grayscale"
    save_model(cfg)
    mmscformer.export("m.pth", "m.onnx")
    cfg.test_evaluator = [cfg.test_evaluator, dict(type="DumpResults", out_file_path="dump.pkl")]
    mmscformer.test(cfg, "m.pth")
    for sample in np.load("dump.pkl", allow_pickle=True):
        for model in ("m.pth", "m.onnx"):
            prediction = mmscformer.Predictor(model)(sample["img_path"])
            expected = sample["pred_score"][prediction.class_ids]
            assert 0.001 < expected[0] < 0.9999
            np.testing.assert_allclose(prediction.scores, expected, atol=1e-4)
