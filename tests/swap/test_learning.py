"""Stock models learn the synthetic shapes after a swap, with the optimiser that it chose."""

from pathlib import Path

import pytest

import mmscformer
from mmscformer.apis.demo import draw_dataset

pytestmark = pytest.mark.slow

USERS_CONFIG = """
_base_ = [{base!r}]
model = {model!r}
data = dict(_delete_=True, data_root="data", metainfo=dict(classes={classes!r}))
loader = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(**loader, batch_size=4, sampler=dict(type="InfiniteSampler"), dataset=dict(**data, **{train!r}))
val_dataloader = test_dataloader = dict(**loader, dataset=dict(**data, **{val!r}, test_mode=True))
val_evaluator = test_evaluator = {metric!r}
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters={steps}, val_interval={steps})
param_scheduler = [dict(type="HoldThenDecayLR", by_epoch=False)]
default_hooks = dict(checkpoint=dict(by_epoch=False))
log_processor = dict(by_epoch=False)
randomness = dict(seed=0)
"""  # noqa: E501
SHAPES = ["circle", "square", "triangle"]


def scores_after_a_swap(dataset, transforms, **settings):
    draw_dataset(Path("data"))
    pipeline = [step if isinstance(step, dict) else dict(type=step) for step in transforms]
    splits = {split: dict(dataset(split), pipeline=pipeline) for split in ("train", "val")}
    Path("mine.py").write_text(USERS_CONFIG.format(**splits, **settings))
    swapped = mmscformer.swap("mine.py", "swapped.py", arch="s")
    metrics = mmscformer.train(swapped.path).train_loop.metrics
    print(metrics)
    return metrics


def test_retinanet():
    scores = scores_after_a_swap(
        lambda s: dict(
            type="CocoDataset", ann_file=f"{s}.json", data_prefix=dict(img=f"images/{s}")
        ),
        [
            "LoadImageFromFile",
            "LoadAnnotations",
            dict(type="Resize", scale_factor=1.0),
            "PackDetInputs",
        ],
        base="mmdet::retinanet/retinanet_r50_fpn_1x_coco.py",
        model=dict(bbox_head=dict(num_classes=3)),
        classes=SHAPES,
        metric=dict(ann_file="data/val.json"),
        steps=200,
    )
    assert scores["coco/bbox_mAP_50"] > 0.8


def test_deeplabv3plus_at_stride_8():
    scores = scores_after_a_swap(
        lambda s: dict(
            type="BaseSegDataset",
            img_suffix=".png",
            data_prefix=dict(img_path=f"images/{s}", seg_map_path=f"labels/{s}"),
        ),
        ["LoadImageFromFile", "LoadAnnotations", "PackSegInputs"],
        base="mmseg::deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024.py",
        model=dict(
            data_preprocessor=dict(size=(128, 128)),
            decode_head=dict(num_classes=4),
            auxiliary_head=dict(num_classes=4),
        ),
        classes=["background", *SHAPES],
        metric=dict(type="IoUMetric"),
        steps=300,
    )
    assert mmscformer.load_config("swapped.py").model.backbone.output_stride == 8
    assert scores["mIoU"] > 80
