import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image

import mmscformer
from mmscformer.errors import CheckpointError, ConfigError, DataError

from .engine.toy import ToyData, ToyModel, toy_config
from .helpers import TINY_ARCH, TINY_BACKBONE, assert_same_tensors, config, saved, tiny_config


@pytest.fixture(scope="module", params=["det", "seg"])
def trained(request, shapes, tmp_path_factory):
    cfg = tiny_config(request.param, shapes)
    runner = mmscformer.train(cfg, work_dir=tmp_path_factory.mktemp(request.param))
    return cfg, runner.checkpoint_hook.last_ckpt, runner.train_loop.metrics


def test_test_loads_what_train_saved_and_needs_no_training_data(trained, shapes):
    cfg, checkpoint, validated = trained
    shutil.copytree(shapes, "moved", ignore=shutil.ignore_patterns("train*"))
    metrics = mmscformer.test(cfg, checkpoint, data_root="moved", out="a/m.json", show_dir="drawn")
    assert metrics
    assert metrics == {name: validated[name] for name in metrics}
    assert json.loads(Path("a/m.json").read_text()) == metrics
    images = sorted(Path("drawn").glob("*.png"))
    assert [path.name for path in images] == [f"000{i}.png" for i in (1, 2, 3)]
    assert Image.open(images[0]).width > 2 * 512


def test_out_replaces_an_earlier_result_from_another_work_directory(trained):
    cfg, checkpoint, _ = trained
    mmscformer.test(cfg, checkpoint, out="m.json", work_dir="first")
    metrics = mmscformer.test(cfg, checkpoint, out="m.json", work_dir="second")
    assert json.loads(Path("m.json").read_text()) == metrics


@pytest.mark.parametrize("prefix", ["", "toy"])
def test_out_replaces_an_earlier_result_of_a_custom_metric(prefix):
    cfg = toy_config("iter", {"test_evaluator.prefix": prefix})
    for _ in range(2):
        torch.save(ToyModel().state_dict(), "w.pth")
        metrics = mmscformer.test(cfg, "w.pth", out="m.json")
        assert json.loads(Path("m.json").read_text()) == metrics


@pytest.mark.parametrize(
    "contents",
    [{"cat": 0.3}, {"cats/1.png": 0.3}, {"time": 0.3}, {"acc": 0.3, "cat": 0.7}, {"aAcc": "?"}, []],
)
def test_out_refuses_a_users_json_before_evaluating(contents):
    torch.save(ToyModel().state_dict(), "w.pth")
    mmscformer.test(toy_config(), "w.pth")  # Leaves a log in the work directory.
    Path("mine.json").write_text(json.dumps(contents))
    ToyData.loaded = 0
    with pytest.raises(ConfigError, match=r"mine\.json"):
        mmscformer.test(toy_config(), "w.pth", out="mine.json")
    assert ToyData.loaded == 0
    assert json.loads(Path("mine.json").read_text()) == contents


def test_checkpoint_is_plain_data_that_names_its_model(trained):
    meta = saved(trained[1])["meta"]
    assert (meta["format_version"], meta["iter"]) == (1, 6)
    assert meta["arch"]["channels"] == list(TINY_ARCH["channels"])
    assert meta["classes"][-3:] == ["circle", "square", "triangle"]


def test_the_config_copy_in_the_work_directory_tests_again(trained):
    _, checkpoint, validated = trained
    (copy,) = Path(checkpoint).parent.glob("*.py")
    metrics = mmscformer.test(copy, checkpoint, work_dir="again")
    assert metrics == {name: validated[name] for name in metrics}


def test_a_checkpoint_of_another_variant_is_an_error(trained):
    cfg, checkpoint, _ = trained
    xxs = {"model.backbone.arch": "xxs", "model.neck.in_channels": [24, 48, 120, 192]}
    with pytest.raises(CheckpointError, match=r"channels \(8, 8, 16, 16\).*not SCFormer-XXS"):
        mmscformer.test(cfg, checkpoint, cfg_options=xxs)


def test_a_checkpoint_of_other_classes_is_an_error(trained):
    cfg, checkpoint, _ = trained
    classes = list(cfg.test_dataloader.dataset.metainfo.classes)[::-1]
    options = {"test_dataloader.dataset.metainfo.classes": classes}
    with pytest.raises(CheckpointError, match=r"other classes.*'triangle' here"):
        mmscformer.test(cfg, checkpoint, cfg_options=options)


def test_pretrained_takes_either_tasks_checkpoint(trained, shapes, log):
    zero_lr = {"train_cfg.max_iters": 1, "optim_wrapper.optimizer.lr": 0.0}
    runner = mmscformer.train(tiny_config("seg", shapes, zero_lr), pretrained=trained[1])
    state = saved(trained[1])["state_dict"]
    loaded = dict(runner.model.backbone.named_parameters())
    assert_same_tensors(loaded, {key: state[f"backbone.{key}"] for key in loaded})
    assert "from scratch" not in log()


def test_segmentor_tta(shapes):
    cfg = tiny_config("seg", shapes, {"train_cfg.max_iters": 1})
    checkpoint = mmscformer.train(cfg).checkpoint_hook.last_ckpt
    sizes = set()

    def record(module, inputs):
        if isinstance(module, mmscformer.SCFormer):
            sizes.add(inputs[0].shape[-1])

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        assert "mIoU" in mmscformer.test(cfg, checkpoint, tta=True)
    assert sizes == {32, 48, 64, 80, 96, 112}


@pytest.mark.parametrize(
    ("name", "folder", "length", "metric", "recipe"),
    [
        ("maskrcnn_scformer_xxs_1x_coco", "coco", {"train_cfg.max_epochs": 1}, "coco/segm_mAP", 16),
        (
            "fpn_scformer_xxs_40k_ade20k",
            "ade/ADEChallengeData2016",
            {"train_cfg.max_iters": 1},
            "mIoU",
            32,
        ),
    ],
)
def test_the_recipes_run_on_real_photos(shared_data, log, name, folder, length, metric, recipe):
    small = {
        "train_dataloader.batch_size": 2,
        "train_dataloader.num_workers": 0,
        "val_dataloader.num_workers": 0,
        "train_dataloader.dataset.indices": 2,
        "val_dataloader.dataset.indices": 2,
        "train_dataloader.dataset.pipeline.2.scale": (160, 96),
        "val_dataloader.dataset.pipeline.1.scale": (160, 96),
    }
    if folder == "coco":
        small |= {
            "model.train_cfg.rcnn.sampler.num": 16,
            "model.test_cfg": dict(rpn=dict(max_per_img=10), rcnn=dict(score_thr=0, max_per_img=5)),
        }
    else:
        small["model.data_preprocessor.size"] = (192, 320)
    cfg = config(name, TINY_BACKBONE | small | length)
    runner = mmscformer.train(cfg, data_root=shared_data / folder, accumulate=1)
    assert metric in runner.train_loop.metrics
    assert "from scratch" in log()
    assert "Total batch: 2 (1 process(es) x 2 images x 1 accumulated)" in log()
    assert f"recipe's is {recipe}" in log()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("maskrcnn_scformer_l_1x_coco", ["cocodataset.org", "train2017/*.jpg", "data/coco/"]),
        ("fpn_scformer_l_40k_ade20k", ["sceneparsing.csail.mit.edu", "images/training/*.jpg"]),
    ],
)
def test_missing_data_gives_the_layout_and_the_source(name, expected):
    with pytest.raises(DataError) as refusal:
        mmscformer.train(config(name))
    for text in [*expected, "--data-root"]:
        assert text in str(refusal.value)
    assert not Path("work_dirs").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
def test_amp_is_refused_without_a_gpu_or_bfloat16(shapes, monkeypatch):
    monkeypatch.setattr("mmscformer.apis.train.cpu_has_bfloat16", lambda: False)
    with pytest.raises(ConfigError, match="needs a CUDA GPU"):
        mmscformer.train("maskrcnn_scformer_l_1x_coco", amp=True)
    with pytest.raises(ConfigError, match="needs a CUDA GPU"):
        mmscformer.train(tiny_config("seg", shapes, {"optim_wrapper.type": "AmpOptimWrapper"}))


@pytest.mark.parametrize("serialize", [True, False])
def test_an_empty_dataset_says_what_it_looked_for(shapes, serialize):
    options = {
        "train_dataloader.dataset": dict(
            type="BaseSegDataset", img_suffix=".tif", serialize_data=serialize
        )
    }
    with pytest.raises(DataError, match=r"(?s)no samples.*images/train.*\.tif.*'circle'"):
        mmscformer.train(tiny_config("seg", shapes, options))


def test_demo_trains_scores_and_draws(monkeypatch):
    from mmscformer.apis import demo

    monkeypatch.setattr(demo.draw_dataset, "__defaults__", (8, 2, 64, 0))
    results = mmscformer.run_demo("demo", iterations=1)
    assert "mIoU" in results["Semantic FPN"]
    assert "coco/segm_mAP" in results["Mask R-CNN"]
    assert len(list(Path("demo").glob("*/predictions/*.png"))) == 4


def test_amp_lets_options_set_the_wrappers_arguments(shapes, monkeypatch):
    """The Runner is mocked, because it would need a GPU."""
    monkeypatch.setattr("mmscformer.apis.train.check_amp_device", lambda: None)
    monkeypatch.setattr("mmscformer.apis.train.device_type", lambda: "cuda")
    monkeypatch.setattr("mmscformer.apis.train.build_runner", lambda cfg: mock.Mock(cfg=cfg))
    options = {"optim_wrapper.dtype": "bfloat16"}
    wrapper = mmscformer.train(
        tiny_config("det", shapes), amp=True, cfg_options=options
    ).cfg.optim_wrapper
    assert (wrapper.type, wrapper.dtype) == ("AmpOptimWrapper", "bfloat16")


@pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
@pytest.mark.parametrize("task", ["det", "seg"])
def test_amp_on_a_cpu_trains_in_bfloat16_and_validates_in_float32(shapes, monkeypatch, task):
    for module in ("apis.train", "optim"):
        monkeypatch.setattr(f"mmscformer.{module}.cpu_has_bfloat16", lambda: True)
    seen = set()

    def record(module, _, output):
        if isinstance(module, torch.nn.Conv2d):
            seen.add((module.training, module.weight.dtype, output.dtype))

    cfg = tiny_config(task, shapes)
    cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    with torch.nn.modules.module.register_module_forward_hook(record):
        mmscformer.train(cfg, amp=True)
    assert seen == {(True, torch.float32, torch.bfloat16), (False, torch.float32, torch.float32)}
