import json

import pytest
import torch
from mmcv.ops import RoIAlign
from mmengine.evaluator import Evaluator
from mmengine.registry import MODELS, DefaultScope
from pycocotools import mask as mask_utils

import mmscformer
from mmscformer.errors import ConfigError

from ..helpers import config, tiny_config


@pytest.mark.parametrize(
    ("kind", "published"), [("bbox", [0.505, 0.697, 0.573]), ("segm", [0.320, 0.562, 0.299])]
)
def test_evaluation_gives_cocoapis_published_ap(shared_data, kind, published):
    ann_file = shared_data / "coco_eval/instances_val2014_100.json"
    ground_truth = json.loads(ann_file.read_text())
    results = json.loads(
        (shared_data / f"coco_eval/instances_val2014_fake{kind}100_results.json").read_text()
    )
    categories = sorted(ground_truth["categories"], key=lambda category: category["id"])
    label_of = {category["id"]: label for label, category in enumerate(categories)}
    metric = config("maskrcnn_scformer_l_1x_coco").test_evaluator
    with DefaultScope.overwrite_default_scope("mmdet"):
        evaluator = Evaluator({**metric, "ann_file": str(ann_file), "metric": kind})
    evaluator.dataset_meta = dict(classes=[category["name"] for category in categories])
    for image in ground_truth["images"]:
        objects = [record for record in results if record["image_id"] == image["id"]]
        boxes = [
            obj.get("bbox") or mask_utils.toBbox(obj["segmentation"]).tolist() for obj in objects
        ]
        boxes = torch.tensor(boxes, dtype=torch.float64).view(-1, 4)
        predicted = dict(
            bboxes=torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1),
            scores=torch.tensor([obj["score"] for obj in objects]),
            labels=torch.tensor([label_of[obj["category_id"]] for obj in objects]),
        )
        if kind == "segm":
            predicted["masks"] = [obj["segmentation"] for obj in objects]
        size = (image["height"], image["width"])
        evaluator.process([dict(img_id=image["id"], ori_shape=size, pred_instances=predicted)])
    metrics = evaluator.evaluate(len(ground_truth["images"]))
    assert [metrics[f"coco/{kind}_mAP{suffix}"] for suffix in ("", "_50", "_75")] == published


def test_roi_align_input_is_contiguous_in_training(shapes, monkeypatch):
    """mmcv's compiled RoIAlign misreads channels-last feature maps."""
    layouts = []
    original = RoIAlign.forward

    def spy(self, features, rois):
        layouts.append(features.is_contiguous())
        return original(self, features, rois)

    monkeypatch.setattr(RoIAlign, "forward", spy)
    mmscformer.train(tiny_config("det", shapes, {"train_cfg.max_epochs": 1}))
    assert set(layouts) == {True}


def test_tta_flips_for_boxes_and_is_refused_for_masks(shapes):
    torch.save({}, "any.pth")
    with pytest.raises(ConfigError, match="predicts masks"):
        mmscformer.test(tiny_config("det", shapes), "any.pth", tta=True)
    boxes_only = {
        "model.roi_head.mask_head": None,
        "model.roi_head.mask_roi_extractor": None,
        "val_evaluator.metric": "bbox",
        "test_evaluator.metric": "bbox",
        "train_cfg.max_epochs": 1,
    }
    cfg = tiny_config("det", shapes, boxes_only)
    checkpoint = mmscformer.train(cfg).checkpoint_hook.last_ckpt
    assert "coco/bbox_mAP" in mmscformer.test(cfg, checkpoint, tta=True)


def test_half_precision_features_do_not_change_an_rois_level():
    settings = config("maskrcnn_scformer_l_1x_coco").model.roi_head.bbox_roi_extractor
    with DefaultScope.overwrite_default_scope("mmdet"):
        extractor = MODELS.build({**settings, "out_channels": 1})
    levels = [torch.full((1, 1, 128 >> i, 128 >> i), float(i)).half() for i in range(4)]
    # A 300x300 RoI belongs to level 2, and its area overflows float16.
    assert extractor(levels, torch.tensor([[0.0, 50, 50, 350, 350]])).unique().tolist() == [2]


def test_roi_align_input_is_contiguous_in_prediction(shapes):
    runner = mmscformer.train(tiny_config("det", shapes, {"train_cfg.max_epochs": 1}))
    predictor = mmscformer.Predictor(runner.checkpoint_hook.last_ckpt)
    are_contiguous = set()

    def record_layout(module, inputs):
        if isinstance(module, RoIAlign):
            are_contiguous.add(inputs[0].is_contiguous())

    with torch.nn.modules.module.register_module_forward_pre_hook(record_layout):
        predictor(next((shapes / "images/val").iterdir()))
    assert are_contiguous == {True}
