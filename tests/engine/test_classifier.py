"""The Runner under mmpretrain, with mixed batches and an EMA."""

from pathlib import Path

import pytest
from mmengine.config import Config

import mmscformer
from mmscformer.signals import TrainingStopped

from ..helpers import TINY_ARCH, assert_same_tensors, saved
from ..user_data import scenes
from .faults import fault


def classifier_config(*faults):
    dataset = dict(
        type="CustomDataset",
        data_prefix="images",
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="RandomResizedCrop", scale=40),
            dict(type="PackInputs"),
        ],
    )
    loader = dict(
        batch_size=2,
        dataset=dataset,
        sampler=dict(type="DefaultSampler"),
        collate_fn=dict(type="default_collate"),
    )
    model = dict(
        type="ImageClassifier",
        backbone=dict(type="SCFormer", arch=TINY_ARCH, out_indices=-1, out_norm=False),
        neck=dict(type="GlobalAveragePooling"),
        head=dict(
            type="LinearClsHead",
            num_classes=2,
            in_channels=16,
            loss=dict(type="CrossEntropyLoss", use_soft=True),
        ),
        train_cfg=dict(augments=dict(type="Mixup", alpha=0.8)),
    )
    settings = dict(
        default_scope="mmpretrain",
        model=model,
        data_preprocessor=dict(num_classes=2),
        train_dataloader=loader,
        train_cfg=dict(by_epoch=True, max_epochs=2),
        optim_wrapper=dict(optimizer=dict(type="AdamW", lr=0.01)),
        custom_hooks=[dict(type="EMAHook", momentum=0.3, update_buffers=True), *faults],
        randomness=dict(seed=0),
    )
    return Config(settings, format_python_code=False)


def test_a_classifier_resumes_bit_for_bit_and_its_ema_initialises_a_backbone():
    for name in ("cats", "dogs"):
        scenes.draw_images(Path("images", name))
    mmscformer.train(classifier_config(), work_dir="whole")
    with pytest.raises(TrainingStopped):
        mmscformer.train(classifier_config(fault("sigterm", 3)), work_dir="run")
    runner = mmscformer.train(classifier_config(), work_dir="run", resume=True)
    ema = saved("run/epoch_2.pth")["state_dict"]
    assert_same_tensors(ema, saved("whole/epoch_2.pth")["state_dict"])

    init_cfg = dict(type="Pretrained", checkpoint="run/epoch_2.pth")
    backbone = mmscformer.SCFormer(TINY_ARCH, init_cfg=init_cfg)
    backbone.init_weights()
    first_conv = backbone.stem[0].conv.weight
    assert first_conv.equal(ema["backbone.stem.0.conv.weight"])
    assert not first_conv.equal(runner.model.backbone.stem[0].conv.weight)
