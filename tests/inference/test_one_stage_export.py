"""Swapped one-stage detectors and DETRs in ONNX. ``-m slow`` trains them first."""

from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope
from PIL import Image

import mmscformer
from mmscformer.apis.demo import draw_dataset
from mmscformer.inference.load_model import build_model
from mmscformer.inference.runtimes import RUNTIMES
from mmscformer.tasks import task_of

from .models import assert_alike, photo

STOCK = {
    "retinanet": "retinanet/retinanet_r50_fpn_1x_coco.py",
    "fcos": "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py",
    "atss": "atss/atss_r50_fpn_1x_coco.py",
    "gfl": "gfl/gfl_r50_fpn_1x_coco.py",
    "rtmdet": "rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
    "yolox": "yolox/yolox_s_8xb8-300e_coco.py",
    "detr": "detr/detr_r18_8xb2-500e_coco.py",
}
SHAPES = ["circle", "square", "triangle"]


def narrow_config(family):
    """Return the swapped config with three classes, a narrow head and images of 128 pixels."""
    cfg = mmscformer.load_config(
        mmscformer.swap(f"mmdet::{STOCK[family]}", "a.py", arch="xxs").path
    )
    model = cfg.model
    model.bbox_head.num_classes = 3
    model.data_preprocessor.batch_augments = None
    if family == "detr":
        model.encoder.num_layers = model.decoder.num_layers = 1
        model.test_cfg.max_per_img = 10
    else:
        model.neck.out_channels = model.bbox_head.in_channels = model.bbox_head.feat_channels = 64
        model.bbox_head.stacked_convs = 1
    for step in cfg.test_dataloader.dataset.pipeline:
        step.update({key: (128, 128) for key in ("scale", "size") if key in step})
    cfg.test_dataloader.dataset.metainfo = dict(classes=SHAPES)
    return cfg


def assert_exports_alike(cfg, checkpoint, images, threshold):
    mmscformer.export(cfg, checkpoint, "m.onnx")
    expected = mmscformer.Predictor(cfg, checkpoint, score_threshold=threshold)(images)
    for runtime in ("onnxruntime", "openvino"):
        actual = mmscformer.Predictor("m.onnx", score_threshold=threshold, runtime=runtime)(images)
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    return [len(prediction.objects) for prediction in expected]


@pytest.mark.parametrize("family", STOCK)
def test_with_dummy_weights(family):
    cfg = narrow_config(family)
    cfg.model.test_cfg.update(max_per_img=5, score_thr=0.0 if family == "detr" else 0.01)
    with DefaultScope.overwrite_default_scope("mmdet"), torch.no_grad():
        model = build_model(cfg)  # Without init_weights, whose priors score everything near 0.
        model.backbone.init_weights()
        for module in model.neck.modules():
            module.momentum = 0.5  # So that one batch gives BatchNorm statistics of the right size.
        for conv in getattr(model.bbox_head, "rtm_reg", ()):
            conv.bias += 3  # Its distances could otherwise be negative.
        for conv in getattr(model.bbox_head, "multi_level_conv_reg", ()):
            conv.weight *= 0.01  # Its sizes are exponentials.
        batch, _ = task_of(cfg).dummy_batches(model, (3, 128, 128))
        model(**model.data_preprocessor(batch, True), mode="loss")
    torch.save(model.state_dict(), "m.pth")
    images = [photo(150, 97), photo(61, 200, 1)]
    mmscformer.export(cfg, "m.pth", "m.onnx")
    predictors = [
        mmscformer.Predictor(*m, score_threshold=0.01) for m in ([cfg, "m.pth"], ["m.onnx"])
    ]
    for image in images:
        expected, actual = (predictor(image) for predictor in predictors)
        assert len(expected.objects) >= 3
        np.testing.assert_allclose(actual.scores[:3], expected.scores[:3], atol=1e-3)
        assert np.abs(actual.boxes - expected.boxes[0]).max(1).min() < 0.2
    if family != "detr":  # Which always gives its best queries.
        cfg.model.test_cfg.score_thr = 1.5
        mmscformer.export(cfg, "m.pth", "m.onnx")
        for runtime in RUNTIMES.values():
            outputs = runtime(Path("m.onnx").read_bytes()).run(np.zeros((1, 3, 64, 96), np.float32))
            assert [output.shape for output in outputs] == [(0, 4), (0,), (0,)]


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(set(STOCK) - {"detr"}))
def test_with_trained_weights(family):
    draw_dataset(Path("data"))
    cfg = narrow_config(family)
    steps = ["LoadImageFromFile", "LoadAnnotations", "Resize", "PackDetInputs"]
    cfg.train_dataloader = dict(
        batch_size=4,
        sampler=dict(type="InfiniteSampler"),
        dataset=dict(
            type="CocoDataset",
            ann_file="data/train.json",
            data_prefix=dict(img="data/images/train"),
            metainfo=dict(classes=SHAPES),
            pipeline=[dict(type=s, **(dict(scale=128) if s == "Resize" else {})) for s in steps],
        ),
    )
    settings = dict(
        train_cfg=dict(type="IterBasedTrainLoop", max_iters=150),
        optim_wrapper=dict(optimizer=dict(type="AdamW", lr=2e-3)),
        param_scheduler=[dict(type="HoldThenDecayLR", by_epoch=False)],
        log_processor=dict(by_epoch=False),
        **dict.fromkeys(["val_dataloader", "val_cfg", "val_evaluator", "custom_hooks"]),
    )
    for name, value in settings.items():
        cfg[name] = value
    cfg.default_hooks.checkpoint = dict(type="CheckpointHook", by_epoch=False, interval=150)
    checkpoint = mmscformer.train(cfg, accumulate=1).checkpoint_hook.last_ckpt
    scenes = [Image.open(path) for path in sorted(Path("data/images/val").iterdir())[:4]]
    images = [scene.resize(size) for scene in scenes for size in ((128, 128), (300, 230))]
    assert min(assert_exports_alike(cfg, checkpoint, images, 0.2)) > 0


def test_a_distilled_detector_predicts():
    cfg = narrow_config("gfl")
    cfg.model |= dict(
        type="KnowledgeDistillationSingleStageDetector", teacher_config=dict(model=dict(cfg.model))
    )
    torch.save(build_model(cfg).state_dict(), "student.pth")
    predictor = mmscformer.Predictor(cfg, "student.pth", score_threshold=0.001)
    assert predictor(np.zeros((64, 64, 3), np.uint8)).objects
