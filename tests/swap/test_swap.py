"""A sample of benchmarks/swap_sweep.py, and what swap does with a user's own config."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope

import mmscformer
from mmscformer.apis.swap.backbone import stages_for
from mmscformer.apis.swap.smoke_test import smoke_test
from mmscformer.backbones.registered import SCFormer
from mmscformer.cli import main
from mmscformer.engine.batches import with_accumulation
from mmscformer.engine.config import QuickConfig
from mmscformer.engine.schedule import fit_schedule
from mmscformer.errors import CheckpointError, ConfigError
from mmscformer.inference.load_model import build_model, input_normalisation
from mmscformer.inference.opening import open_model
from mmscformer.inference.torch_backend import Preprocessor

from ..helpers import REPO, assert_same_tensors, saved

RETINANET = "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py"
DEEPLAB = "mmseg::deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024.py"
IMAGENET_MEAN = [123.675, 116.28, 103.53]


def swapped(config, **options):
    written = mmscformer.swap(config, "new.py", **{"arch": "xxs", "force": True, **options})
    return Config.fromfile(written.path), "\n".join(written.changes)


def user_config(base, text="", name="mine.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(f"_base_ = [{base!r}]\n{text}\n")
    return name


@pytest.fixture
def no_smoke_test(monkeypatch):
    """For tests of settings that the smoke test does not read."""
    monkeypatch.setattr("mmscformer.apis.swap.smoke_test", lambda *configs: [])


def lookup(cfg, path):
    for key in path.split("."):
        cfg = cfg[int(key) if key.isdecimal() else key]
    return cfg


# XXS's widths are 24, 48, 120 and 192.
STOCK = {
    "mmdet::conditional_detr/conditional-detr_r50_8xb2-50e_coco.py": {
        "model.backbone.out_indices": (3,),
        "model.neck.in_channels": [192],
    },
    "mmdet::yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py": {
        "model.backbone.out_indices": (1, 2, 3),
        "model.neck.in_channels": [192, 120, 48],
    },
    "mmdet::yolox/yolox_nano_8xb8-300e_coco.py": {
        "model.data_preprocessor.bgr_to_rgb": True,
        "model.data_preprocessor.mean": IMAGENET_MEAN,
        "param_scheduler.1.eta_min": 1e-5,  # 1/20 of the learning rate, as before.
    },
    "mmdet::dyhead/atss_r50_fpn_dyhead_1x_coco.py": {
        "model.neck.0.in_channels": [24, 48, 120, 192]
    },
    "mmdet::faster_rcnn/faster-rcnn_r50-caffe-dc5_1x_coco.py": {
        "model.backbone.output_stride": 16,
        "model.backbone.out_indices": (3,),
        "model.roi_head.bbox_head.in_channels": 192,
    },
    "mmdet::qdtrack/qdtrack_faster-rcnn_r50_fpn_4e_base.py": {"model.detector.init_cfg": None},
    DEEPLAB: {
        "model.pretrained": None,
        "model.backbone.output_stride": 8,
        "model.backbone.norm_cfg.type": "SyncBN",
        "model.decode_head.c1_in_channels": 24,
        "model.auxiliary_head.in_channels": 120,
        "optim_wrapper.optimizer": dict(type="AdamW", lr=2e-4, weight_decay=0.05),
        "optim_wrapper.paramwise_cfg.custom_keys": dict(head=dict(lr_mult=10)),
        "param_scheduler.0.eta_min": 2e-6,
    },
    "mmseg::bisenetv1/bisenetv1_r18-d32_4xb4-160k_cityscapes-1024x1024.py": {
        "model.backbone.type": "BiSeNetV1",
        "model.backbone.backbone_cfg.type": "SCFormer",
        "model.auxiliary_head.1.in_channels": 48,
    },
    "mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py": {
        "model.decode_head.in_channels": [24, 48, 120, 192],
        "optim_wrapper.optimizer.lr": 6e-5,
    },
}


@pytest.mark.parametrize("config", STOCK, ids=lambda name: re.split("::|/", name)[1])
def test_stock_configs(config):
    cfg, _ = swapped(config)
    assert {path: lookup(cfg, path) for path in STOCK[config]} == STOCK[config]
    assert f"_base_ = ['{config}']" in Path("new.py").read_text()
    assert [path.name for path in Path().iterdir()] == ["new.py"]


@pytest.mark.parametrize(
    ("strides", "expected"),
    [
        ([8, 16, 32], dict(out_indices=(1, 2, 3))),
        ([4, 8, 16, 16], dict(out_indices=(0, 1, 2, 3), output_stride=16)),
        ([4, 8], dict(out_indices=(0, 3), output_stride=8)),
        ([8, 8], dict(out_indices=(2, 3), output_stride=8)),
        *((strides, None) for strides in ([2, 4, 8], [4], [16] * 3, [8, 32, 8], [16, 32, 64])),
    ],
)
def test_which_stages_are_chosen_for_the_strides(strides, expected):
    if expected:
        assert stages_for(strides, SCFormer, "Old") == expected
    else:
        with pytest.raises(ConfigError, match=re.escape(f"at strides {strides}")):
            stages_for(strides, SCFormer, "Old")


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ("mmseg::unet/unet-s5-d16_fcn_4xb4-40k_drive-64x64.py", {}, "UNet .* encoder and decoder"),
        ("mmdet::tridentnet/tridentnet_r50-caffe_1x_coco.py", {}, "TridentResNet .* branches"),
        (DEEPLAB, dict(arch="iformer_s"), "IFormer cannot be dilated"),
        ("mmdet::retinanet/nothing.py", {}, "mmdet has no config retinanet/nothing.py"),
        ("scformer_s_300e_in1k", {}, "default_scope='mmpretrain'"),
        (RETINANET, dict(arch="tiny"), "--arch must be one of xxs"),
    ],
)
def test_refusals_give_the_reason_and_write_nothing(config, options, reason):
    with pytest.raises(ConfigError, match=reason):
        swapped(config, **options)
    assert list(Path().iterdir()) == []


def test_a_config_that_fails_the_smoke_test_replaces_nothing():
    Path("new.py").write_text("precious")
    with pytest.raises(ConfigError, match=r"with its own backbone either\. RuntimeError"):
        swapped(
            user_config(RETINANET, "model = dict(bbox_head=dict(in_channels=7, stacked_convs=1))")
        )
    assert sorted(path.name for path in Path().iterdir()) == ["mine.py", "new.py"]
    assert Path("new.py").read_text() == "precious"


def test_a_prediction_that_fails_with_either_backbone_is_a_warning():
    _, changes = swapped(user_config(RETINANET, "model = dict(test_cfg=None)"))
    assert re.search(r"WARNING: .*either backbone", changes)


def test_a_width_that_swap_misses_fails_the_smoke_test(monkeypatch):
    monkeypatch.setattr("mmscformer.apis.swap.fit_widths", lambda *arguments: [])
    with pytest.raises(ConfigError, match=r"with the new backbone.* to have 128 channels"):
        swapped(RETINANET)


def test_weights_of_another_variant_fail_the_smoke_test():
    torch.save(SCFormer("xs").state_dict(), "xs.pth")
    with pytest.raises(CheckpointError, match="does not fit"):
        swapped(RETINANET, pretrained="xs.pth")


def test_no_base_is_ever_replaced(no_smoke_test):
    user_config(user_config(RETINANET, name="base.py"))
    with pytest.raises(ConfigError, match="exists"):
        mmscformer.swap("mine.py", "base.py")
    for name in ("mine.py", "base.py"):
        with pytest.raises(ConfigError, match="inherits from"):
            mmscformer.swap("mine.py", name, force=True)


def test_a_users_config_keeps_what_is_theirs_and_can_be_moved(no_smoke_test):
    settings = """
load_from, work_dir = "coco_resnet.pth", "runs/resnet"
custom_imports = dict(imports=["json"])
model = dict(
    backbone=dict(with_cp=True),
    data_preprocessor=dict(mean=[10, 20, 30], std=[4, 5, 6], bgr_to_rgb=False),
)
optim_wrapper = dict(clip_grad=dict(max_norm=3), paramwise_cfg=dict(bias_lr_mult=2))
"""
    user_config(RETINANET, settings, "project/it's mine.py")
    written = mmscformer.swap("project/it's mine.py", "project/ours/new.py")
    shutil.move("project", "moved")
    cfg = Config.fromfile("moved/ours/new.py")
    assert (cfg.load_from, cfg.work_dir, cfg.runner_type) == (None, None, "MMSCFormerRunner")
    assert cfg.custom_imports.imports == ["json", "mmscformer", "mmscformer.engine"]
    assert cfg.model.backbone.with_cp
    assert cfg.model.backbone.init_cfg.checkpoint == "starter"
    assert cfg.optim_wrapper.clip_grad.max_norm == 3
    assert "bias_lr_mult" not in cfg.optim_wrapper.paramwise_cfg
    mean, std, is_bgr = input_normalisation(build_model(cfg))
    assert not is_bgr
    assert (mean / std).flatten().tolist() == pytest.approx([5, 4, 2.5])
    assert any("cleared load_from" in line for line in written.changes)


def test_other_inputs_keep_their_channel_order(no_smoke_test):
    bands = "model = dict(backbone=dict(in_channels=5), data_preprocessor=dict(bgr_to_rgb=False))"
    cfg, _ = swapped(user_config(RETINANET, bands))
    assert cfg.model.backbone.in_channels == 5
    assert not cfg.model.data_preprocessor.bgr_to_rgb
    loader = "train_dataloader = dict(dataset=dict(pipeline=[dict(type='LoadWithPillow')]))"
    cfg, changes = swapped(user_config(RETINANET, bands.replace("5", "3") + "\n" + loader))
    assert not cfg.model.data_preprocessor.bgr_to_rgb
    assert "LoadWithPillow may give RGB" in changes


@pytest.mark.parametrize("pretrained", [True, False])
def test_a_random_backbone_gets_the_full_learning_rate(pretrained, dummy_starter, no_smoke_test):
    slow = """optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-4),
    constructor="LearningRateDecayOptimizerConstructor",
    paramwise_cfg=dict(
        decay_rate=0.9,
        custom_keys={"backbone": dict(lr_mult=0.1), "backbone.stages.0": dict(lr_mult=0)},
    ),
)"""
    wrapper = swapped(user_config(RETINANET, slow), pretrained=pretrained)[0].optim_wrapper
    assert wrapper.constructor == "StagedLayerDecay"
    assert wrapper.paramwise_cfg == dict(
        decay_rate=0.9 if pretrained else 1,
        custom_keys=dict(backbone=dict(lr_mult=0.1 if pretrained else 1)),
    )


def test_a_pure_python_config_is_written_out():
    Path("pure.py").write_text("""
from mmseg.models import EncoderDecoder, FCNHead, ResNet, SegDataPreProcessor
from torch.optim import SGD
model = dict(
    type=EncoderDecoder,
    data_preprocessor=dict(type=SegDataPreProcessor, size=(64, 64)),
    backbone=dict(type=ResNet, depth=18),
    decode_head=dict(type=FCNHead, in_channels=256, in_index=2, channels=8, num_classes=3),
    test_cfg=dict(mode="whole"),
)
optim_wrapper = dict(optimizer=dict(type=SGD, lr=0.1))
""")
    cfg, changes = swapped("pure.py")
    assert cfg.model.decode_head.in_channels == 120
    assert "written out" in changes
    assert cfg.optim_wrapper.optimizer.type == "AdamW"


def test_swap_train_and_test_as_commands(shapes, capsys):
    data = f"""
shapes = dict(
    _delete_=True, type="BaseSegDataset", data_root={str(shapes)!r}, img_suffix=".png",
    metainfo=dict(classes=list("abcd")),
    data_prefix=dict(img_path="images/val", seg_map_path="labels/val"),
    pipeline=[dict(type=t) for t in ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs")],
)
train_dataloader = dict(num_workers=0, dataset=shapes)
val_dataloader = test_dataloader = dict(num_workers=0, dataset=shapes)
head = dict(num_classes=4, channels=8)
model = dict(data_preprocessor=dict(size=(64, 64)), decode_head=head, auxiliary_head=head)
train_cfg = dict(max_iters=2, val_interval=2)
"""
    assert main(["swap", user_config(DEEPLAB, data), "--arch", "S", "-o", "new.py"]) == 0
    assert "at the same strides: [4, 8, 8, 8], dilated" in capsys.readouterr().out
    assert main(["train", "new.py"]) == 0
    assert saved("work_dirs/new/iter_2.pth")["meta"]["arch"]["name"] == "s"
    assert mmscformer.test("new.py", "work_dirs/new/iter_2.pth")["aAcc"] > 0


def test_the_readmes_swap_by_hand_is_the_one_that_the_command_writes():
    section = (REPO / "README.md").read_text().partition("## As a drop-in backbone")[2]
    Path("by_hand.py").write_text(re.search(r"```python\n(.*?)```", section, re.S)[1])
    by_hand = mmscformer.load_config("by_hand.py")
    with DefaultScope.overwrite_default_scope("mmdet"):
        smoke_test(by_hand)
    written, _ = swapped(re.search(r'"(mmdet::.*?)"', section)[1], arch="s")
    for key in ("model", "optim_wrapper", "runner_type", "custom_imports"):
        assert by_hand[key] == written[key]


@pytest.mark.parametrize(
    ("source", "total", "origin"),
    [
        ("mmdet::retinanet/retinanet_r18_fpn_1x_coco.py", 16, "auto_scale_lr"),
        ("mmdet::retinanet/retinanet_r18_fpn_1xb8-1x_coco.py", 8, "1xb8"),
        (DEEPLAB, 8, "4xb2"),
    ],
)
def test_the_total_batch_is_the_sources_on_one_device(no_smoke_test, source, total, origin):
    for config in (source, user_config(source)):
        cfg, changes = swapped(config)
        runner = SimpleNamespace(cfg=cfg, world_size=1, auto_scale_lr=cfg.auto_scale_lr, model=None)
        assert with_accumulation(runner, cfg.train_dataloader)[0]["batch_size"] == total
    assert origin in swapped(source)[1]
    assert f"total batch is {total}" in changes


def test_a_total_batch_that_is_not_stated_follows_the_toolbox_and_says_so(no_smoke_test):
    mmscformer.load_config(user_config(DEEPLAB)).dump("whole.py")
    cfg, changes = swapped("whole.py")
    assert cfg.auto_scale_lr.base_batch_size == 4 * cfg.train_dataloader.batch_size
    assert "usual 4 GPUs" in changes


def test_a_longer_swapped_run_moves_its_milestones(no_smoke_test):
    cfg, _ = swapped(RETINANET)
    cfg.train_cfg.max_epochs = 24
    fit_schedule(cfg)
    assert cfg.param_scheduler[1].milestones == [16, 22]


@pytest.mark.parametrize("key", ["backbone", "backbone."])
def test_the_whole_backbones_lr_mult_stays_and_dropped_keys_are_listed(no_smoke_test, key):
    keys = {key: dict(lr_mult=0.1), "backbone.layer1": dict(lr_mult=0.0)}
    source = user_config(RETINANET, f"optim_wrapper = dict(paramwise_cfg=dict(custom_keys={keys}))")
    cfg, changes = swapped(source)
    assert cfg.optim_wrapper.paramwise_cfg.custom_keys == {key: dict(lr_mult=0.1)}
    assert "backbone.layer1" in changes
    cfg, _ = swapped(source, pretrained=False)
    assert cfg.optim_wrapper.paramwise_cfg.custom_keys == {key: dict(lr_mult=1.0)}


def test_no_weight_decay_stays_none_and_a_new_one_is_listed(no_smoke_test):
    assert re.search(r"decay is 0\.05, in place of 0\.0001", swapped(RETINANET)[1])
    source = user_config(RETINANET, "optim_wrapper = dict(optimizer=dict(weight_decay=0.0))")
    assert swapped(source)[0].optim_wrapper.optimizer.weight_decay == 0


def test_no_factor_is_claimed_that_one_cycle_would_ignore(no_smoke_test):
    schedule = "param_scheduler = [dict(type='OneCycleLR', eta_max=0.01, by_epoch=False)]"
    cfg, changes = swapped(user_config(DEEPLAB, schedule))
    assert "custom_keys" not in cfg.optim_wrapper.paramwise_cfg
    assert "OneCycleLR ignores lr_mult" in changes


def test_a_swapped_mask2formers_checkpoint_works_alone(no_smoke_test):
    cfg, _ = swapped("mmseg::mask2former/mask2former_r50_8xb2-160k_ade20k-512x512.py")
    state = build_model(mmscformer.load_config("new.py")).state_dict()
    meta = {"cfg": QuickConfig.of(cfg).pretty_text}
    torch.save({"meta": meta, "state_dict": state}, "alone.pth")
    assert_same_tensors(open_model("alone.pth").load().model.state_dict(), state)


def untrained_predictor(stock_config):
    swapped(stock_config)
    torch.save(build_model(mmscformer.load_config("new.py")).state_dict(), "random.pth")
    return mmscformer.Predictor("new.py", "random.pth")


def test_a_head_for_boundaries_need_not_have_the_datas_classes(no_smoke_test):
    predictor = untrained_predictor("mmseg::stdc/stdc1_4xb12-80k_cityscapes-512x1024.py")
    assert len(predictor.classes) == 19


def test_a_config_that_decodes_with_pillow_predicts(no_smoke_test):
    predictor = untrained_predictor("mmdet::condinst/condinst_r50_fpn_ms-poly-90k_coco_instance.py")
    assert predictor(np.zeros((32, 640, 3), np.uint8)).width == 640


def test_a_loader_that_is_an_object_is_refused_by_name():
    cfg = mmscformer.load_config("maskrcnn_scformer_xxs_1x_coco")
    cfg.test_dataloader.dataset.pipeline[0] = print
    with pytest.raises(ConfigError, match="loads with <built-in function print>"):
        Preprocessor(cfg)


def test_a_panoptic_model_loads_and_says_that_it_has_no_objects_to_draw(no_smoke_test):
    predictor = untrained_predictor("mmdet::panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py")
    assert len(predictor.classes) == 133  # Its box head has the 80 things alone.
    with pytest.raises(ConfigError, match="panoptic"):
        predictor(np.zeros((32, 640, 3), np.uint8))
