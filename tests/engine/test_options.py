import copy
import re

import pytest

from mmscformer import load_config
from mmscformer.cli.arguments import parse_options, parse_value
from mmscformer.errors import ConfigError

from ..helpers import config

DET, SEG = "maskrcnn_scformer_l_1x_coco", "fpn_scformer_l_40k_ade20k"


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("load_form", "load_from"),
        ("optim_wraper.optimizer.lr", "optim_wrapper.optimizer.lr"),
        ("optim_wrapper.optimizer.weight_deca", "optim_wrapper.optimizer.weight_decay"),
        ("default_hooks.checkpoint.intervall", "default_hooks.checkpoint.interval"),
        ("default_hooks.checkpoint.max_keep_ckpt", "default_hooks.checkpoint.max_keep_ckpts"),
        ("model.backbone.withcp", "model.backbone.with_cp"),
        ("model.test_cfg.rcnn.score_threshold", "model.test_cfg.rcnn.score_thr"),
        ("train_dataloader.batchsize", "train_dataloader.batch_size"),
        ("train_dataloader.dataset.pipeline.2.scal", "train_dataloader.dataset.pipeline.2.scale"),
        ("randomness.sed", "randomness.seed"),
        ("max_epochs", "train_cfg.max_epochs"),
        ("lr", "optim_wrapper.optimizer.lr"),
    ],
)
def test_a_mistyped_key_is_refused_with_the_nearest(key, nearest):
    with pytest.raises(ConfigError, match=re.escape(f"The nearest is {nearest}. ")):
        config(DET, {key: 1})


@pytest.mark.parametrize("name", [DET, SEG])
@pytest.mark.parametrize(
    "option",
    [
        "model.backbone.with_cp=True",
        "model.backbone.norm_cfg.momentum=0.01",
        "model.data_preprocessor.rgb_to_bgr=True",
        "optim_wrapper.accumulative_counts=4",
        "optim_wrapper.clip_grad.max_norm=1.5",
        "optim_wrapper.optimizer.betas=(0.9,0.99)",
        "optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult=0.1",
        "randomness.seed=7",
        "default_hooks.checkpoint.save_best=auto",
        "default_hooks.logger.priority=LOW",
        "train_dataloader.pin_memory=True",
        "val_dataloader.dataset.indices=5",
        "val_evaluator.collect_device=cpu",
        "train_cfg.val_begin=2",
        "param_scheduler.0.begin=1",
        "env_cfg.dist_cfg.timeout=60",
        "log_processor.num_digits=2",
        "find_unused_parameters=True",
        "+my_new.key=1",
    ],
)
def test_valid_keys_that_the_config_omits_work(name, option):
    ((key, value),) = parse_options([option]).items()
    node = config(name, {key: value})
    for part in key.lstrip("+").split("."):
        node = node[int(part) if part.isdigit() else part]
    assert node == value


def test_keys_are_checked_against_a_type_set_with_them():
    options = {"optim_wrapper.optimizer.momentum": 0.9}
    with pytest.raises(ConfigError, match="no key 'momentum'"):
        config(DET, options)
    cfg = config(DET, options | {"optim_wrapper.optimizer.type": "SGD"})
    assert cfg.optim_wrapper.optimizer.momentum == 0.9
    with pytest.raises(ConfigError, match=r"init_cfg\.checkpoint\."):
        config(DET, {"model.backbone.init_cfg": dict(type="Pretrained", checkpont="a.pth")})


@pytest.mark.parametrize(
    ("name", "key", "remedy"),
    [
        (SEG, "optimizer.lr", "Set optim_wrapper.optimizer.lr instead"),
        (DET, "train_pipeline.2.scale", "Set train_dataloader.dataset.pipeline.2.scale instead"),
        (DET, "param_scheduler.5.end", "a list of 2"),
        (DET, "train_cfg.max_epochs.x", "has no keys"),
    ],
)
def test_keys_without_effect_are_refused(name, key, remedy):
    with pytest.raises(ConfigError, match=remedy):
        config(name, {key: 1})


def test_an_option_changes_one_place_only():
    cfg = config(DET, {"val_dataloader.dataset.indices": 3})
    assert "indices" not in cfg.test_dataloader.dataset


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("-1", -1),
        ("false", False),
        ("None", None),
        ("none", "none"),
        ("", ""),
        ("8,11", [8, 11]),
        ("[(1333, 800),(640,480)]", [(1333, 800), (640, 480)]),
        ("(cat,)", ("cat",)),
        ("[traffic light,円盤]", ["traffic light", "円盤"]),
        ("/my data/it's here=1.pth", "/my data/it's here=1.pth"),
        ("'a, b'", "a, b"),
        ("2024_01", "2024_01"),
        ("{'a': 1, 'b': 2}", {"a": 1, "b": 2}),
        ("__import__('os').getcwd()", "__import__('os').getcwd()"),
    ],
)
def test_values(text, value):
    assert parse_value(text) == value
    assert type(parse_value(text)) is type(value)


@pytest.mark.parametrize("name", [DET, SEG])
@pytest.mark.parametrize("as_option", [False, True])
def test_data_root_reaches_every_loader_and_evaluator(name, as_option):
    root = "/my data/{x}"
    cfg = config(name, {"data_root": root}) if as_option else config(name, data_root=root)
    assert "data/coco" not in str(cfg.to_dict())
    assert "data/ade" not in str(cfg.to_dict())
    assert {cfg[f"{s}_dataloader"].dataset.data_root for s in ("train", "val", "test")} == {root}
    if name == DET:
        expected = f"{root}/annotations/instances_val2017.json"
        assert cfg.val_evaluator.ann_file == cfg.test_evaluator.ann_file == expected


def test_data_root_goes_through_wrappers_and_refuses_what_it_cannot_move():
    cfg = config(DET)
    inner = [copy.deepcopy(cfg.train_dataloader.dataset) for _ in range(2)]
    joined = dict(type="ConcatDataset", datasets=inner)
    cfg.train_dataloader.dataset = dict(type="RepeatDataset", times=2, dataset=joined)
    moved = load_config(cfg, data_root="/new").train_dataloader.dataset.dataset.datasets
    assert [dataset.data_root for dataset in moved] == ["/new", "/new"]
    cfg.test_evaluator.ann_file = "/elsewhere/val.json"
    with pytest.raises(ConfigError, match="cannot move"):
        load_config(cfg, data_root="/new")
    cfg.val_dataloader.dataset.data_root = "/other"
    with pytest.raises(ConfigError, match="share one data_root"):
        load_config(cfg, data_root="/new")


def test_a_number_of_updates_for_a_config_of_epochs_gets_advice_that_works():
    with pytest.raises(ConfigError, match="counts epochs") as refusal:
        config(DET, {"train_cfg.max_iters": 2})
    keys = re.findall(r"([\w.]+)=", str(refusal.value))
    cfg = config(DET, dict.fromkeys(keys, 1))
    assert cfg.train_cfg.max_epochs == cfg.train_dataloader.dataset.indices == 1
