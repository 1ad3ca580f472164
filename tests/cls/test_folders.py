import json
import shutil
from pathlib import Path

import pytest
import torch

import mmscformer
from mmscformer.cli import main
from mmscformer.errors import DataError

from ..helpers import config, saved, tiny_config
from .folders import CLASSES, draw_folders, small_run, tiny_classifier


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    """The data, and a run that has learnt its three colours."""
    root = tmp_path_factory.mktemp("learnt")
    options = small_run(epochs=15) | {
        "train_cfg.val_interval": 15,
        "default_hooks.checkpoint.interval": 15,
        "train_dataloader.sampler.type": "DefaultSampler",
        "optim_wrapper.optimizer.lr": 0.01,
        "custom_hooks.0.momentum": 0.3,
    }
    cfg = tiny_classifier(draw_folders(root / "data"), options=options)
    runner = mmscformer.train(cfg, work_dir=root / "run")
    assert runner.train_loop.metrics == {"accuracy/top1": 100}
    return root / "data", root / "run/epoch_15.pth"


def test_a_split_that_lacks_a_class_keeps_the_labels(learnt):
    data, checkpoint = learnt
    shutil.copytree(data / "val", "other/val", ignore=shutil.ignore_patterns("green"))
    metrics = mmscformer.test(tiny_classifier("other"), checkpoint, show_dir="shown")
    assert metrics == {"accuracy/top1": 100}
    assert Path("shown/red/0.png").is_file()


def test_predict_gives_the_best_classes_without_the_data(learnt, capsys):
    data, checkpoint = learnt
    tiny_classifier("nowhere").dump("tiny.py")
    argv = ["predict", "tiny.py", checkpoint, data / "val", "--out-dir", "out", "--top-k", 2]
    assert main(list(map(str, argv))) == 0
    results = json.loads(Path("out/predictions.json").read_text())
    assert [category["name"] for category in results["categories"]] == CLASSES
    for image in results["images"]:
        first, second = (r for r in results["annotations"] if r["image_id"] == image["id"])
        assert first["category_name"] == image["file_name"].split("/")[0]
        assert 1 > first["score"] > 0.5 > second["score"] > 0
    assert "red/1.png: red " in capsys.readouterr().out


@pytest.mark.parametrize("task", ["det", "seg"])
def test_the_ema_weights_start_both_dense_tasks(learnt, shapes, task):
    _, checkpoint = learnt
    length = "train_cfg.max_epochs" if task == "det" else "train_cfg.max_iters"
    cfg = tiny_config(task, shapes, {"model.backbone.frozen_stages": 4, length: 1})
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    loaded = mmscformer.train(cfg, pretrained=checkpoint).model.backbone.state_dict()
    stored, key = saved(checkpoint), "stages.3.blocks.1.ffn.reduce.weight"
    assert torch.equal(loaded[key], stored["state_dict"][f"backbone.{key}"])
    assert not torch.equal(loaded[key], stored["ema_state_dict"][f"module.backbone.{key}"])


def flatten_val():
    for number, path in enumerate(Path("data/val").glob("*/*")):
        path.rename(f"data/val/{number}.png")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("data/val/red").rename("data/val/Red"), "not among the classes: 'Red'"),
        (lambda: shutil.copy("data/val/red/0.png", "data/train"), "outside any class folder: 0"),
        (flatten_val, "one folder per class"),
        (lambda: shutil.rmtree("data/val"), "have to be sorted into folders"),
        (lambda: [shutil.rmtree(f"data/train/{name}") for name in CLASSES[1:]], "only one class"),
        (lambda: Path("data/val/red/0.png").write_bytes(b"\x89PNG"), "0.png: unreadable"),
    ],
)
def test_faulty_folders_are_explained(damage, message):
    draw_folders()
    damage()
    with pytest.raises(DataError, match=message):
        mmscformer.train(tiny_classifier())


def test_check_data_counts_the_classes_and_skip_bad_leaves_an_image_out():
    draw_folders()
    Path("data/train/.ipynb_checkpoints").mkdir()
    Path("data/train/red/1.png").write_bytes(Path("data/train/red/1.png").read_bytes()[:300])
    report = mmscformer.check_data(tiny_classifier())
    assert report.surveys["train"].counts == {"images": [4, 3, 4]}
    assert report.sheet.is_file()
    assert len(report.errors) == 1
    assert "red/1.png" in report.errors[0]
    runner = mmscformer.train(tiny_classifier(options={"train_dataloader.dataset.skip_bad": True}))
    assert len(runner.train_dataloader.dataset) == 11


def test_the_example_for_ones_own_folders_learns(dummy_starter):
    options = small_run(epochs=10) | {"train_dataloader.batch_size": 4}
    options |= {"model.backbone.arch": "xxs", "model.neck.in_channels": 192}
    cfg = config("examples/classify_folders", options | {"model.head.in_channels": 192})
    runner = mmscformer.train(cfg, data_root=draw_folders(), pretrained="starter")
    assert runner.checkpoint_hook.best["accuracy/top1"][0] == 100


def test_classes_named_for_one_split_hold_for_all():
    options = {"+train_dataloader.dataset.metainfo": dict(classes=CLASSES[::-1])}
    runner = mmscformer.train(tiny_classifier(draw_folders(), "scformer_s_300e_in1k", options))
    first = runner.val_dataloader.dataset.get_data_info(0)
    assert (Path(first["img_path"]).parent.name, first["gt_label"]) == ("green", 2)


def test_a_dataset_smaller_than_the_total_batch_is_explained():
    with pytest.raises(DataError, match="12 samples, fewer than the total batch of 2048"):
        mmscformer.train(
            tiny_classifier(draw_folders(), options={"auto_scale_lr.base_batch_size": 2048})
        )
