"""A mistake on the command line gives one short message, and never overwrites a user's file."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

import mmscformer
from mmscformer.cli import main
from mmscformer.cli.arguments import parse_options
from mmscformer.errors import ConfigError

from ..engine.faults import fault
from ..helpers import tiny_config


@pytest.fixture(scope="module")
def model(shapes, tmp_path_factory):
    """A segmentor's config and checkpoint."""
    folder = tmp_path_factory.mktemp("model")
    cfg = tiny_config("seg", shapes, {"train_cfg.max_iters": 1})
    runner = mmscformer.train(cfg, work_dir=folder)
    cfg.dump(folder / "tiny.py")
    return [str(folder / "tiny.py"), runner.checkpoint_hook.last_ckpt]


@pytest.mark.parametrize(
    "option",
    [
        "train_cfg.max_iters=3,000",
        "train_cfg.max_iters=3,500",
        "optim_wrapper.optimizer.lr=0,001",
        "optim_wrapper.optimizer.type=adamw",
        "train_dataloader.batch_size=0",
        "train_cfg.val_interval=0",
        "train_dataloader.dataset.pipeline.2.prob=2",
        "train_dataloader.num_workers=many",
    ],
)
def test_a_wrong_value_is_named_in_a_short_message(model, capsys, monkeypatch, option):
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    assert main(["train", model[0], "--cfg-options", "randomness.seed=1", option]) == 1
    message = capsys.readouterr().err
    assert option in message
    assert "randomness.seed" not in message
    assert len(message.splitlines()) <= 2
    for path in re.findall(r"traceback is in (.*)\.$", message):
        assert Path(path).read_text().startswith("Traceback")


def test_a_whole_number_is_accepted_as_a_probability(model):
    options = ["train_dataloader.dataset.pipeline.2.prob=0"]
    assert main(["train", model[0], "--cfg-options", *options]) == 0


def test_a_tilde_after_an_equals_sign_is_the_home(model, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    flags = ["--out=~/m.json", "--show-dir=~/shown", "--cfg-options", "work_dir=~/w"]
    assert main(["test", *model, *flags]) == 0
    assert {"m.json", "shown", "w"} <= {path.name for path in Path("home").iterdir()}
    assert not Path("~").exists()


def test_keys_from_mmcv_1_are_said_to_do_nothing(model, log):
    mmscformer.test(*model, cfg_options={"+fp16": dict(loss_scale=512.0)})
    assert re.search(r"WARNING .*`fp16`.*mmcv 1", log())


def test_a_dataset_without_metainfo_is_told_to_name_its_classes(shapes):
    options = {f"{split}_dataloader.dataset.metainfo": None for split in ("train", "val")}
    with pytest.raises(ConfigError, match=r"80 classes.*'person'.*If not.*metainfo=dict"):
        mmscformer.train(tiny_config("det", shapes, options))


def test_another_variant_is_told_the_necks_new_widths(model):
    with pytest.raises(ConfigError, match=r"model\.neck\.in_channels=24,48,120,192"):
        mmscformer.train(model[0], cfg_options={"model.backbone.arch": "xxs"})


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("test {model} --out scores.json", ["scores.json"]),
        ("test {model} --show-dir shown", ["shown/0002.png"]),
        ("check-data {config} --sheet sheet.jpg", ["sheet.jpg"]),
        ("check-data {config} --cfg-options work_dir=w", ["w/labels.jpg"]),
        ("table {folder} --out t.md", ["t.md", "t.json"]),
        ("export {model} -o w.safetensors", ["w.safetensors"]),
        ("export {model} -o m.onnx --backbone --fixed-size 64", ["m.onnx"]),
        ("train {config} --work-dir run --restart", ["run/run.json"]),
        ("predict {model} {images} --out-dir out", ["out/predictions.json"]),
        (
            "analyze {model} {images} --size 64 --figures spectrum --out-dir a",
            ["a/spectrum.png"],
        ),
    ],
)
def test_a_command_replaces_its_own_output_and_no_other(model, shapes, capsys, command, files):
    names = dict(config=model[0], folder=Path(model[0]).parent, images=shapes / "images/val")
    words = command.format(model=" ".join(model), **names).split()
    for path in map(Path, files):
        path.parent.mkdir(exist_ok=True)
        if path.suffix in (".png", ".jpg"):
            Image.new("RGB", (9, 9)).save(path)
        else:
            shutil.copy(shapes / "val.json", path)
        users_data = path.read_bytes()
        assert main(words) == 1
        assert path.name in capsys.readouterr().err
        assert path.read_bytes() == users_data
        path.unlink()
    assert main(words) == 0
    assert main(words) == 0  # This run replaces the first one's output.
    assert all(Path(path).exists() for path in files)


@pytest.mark.parametrize("users_data", [dict(cat=0, dog=1), dict(cat=0.3, dog=0.7)])
def test_numbers_by_class_are_not_taken_for_scores(model, users_data):
    Path("mine.json").write_text(json.dumps(users_data))
    assert main(["test", *model, "--out", "mine.json"]) == 1
    assert json.loads(Path("mine.json").read_text()) == users_data


def test_class_names_may_start_with_a_zero():
    assert parse_options(["metainfo.classes=01,02"]) == {"metainfo.classes": ["01", "02"]}


def test_a_number_of_classes_is_not_read_as_a_list_of_names():
    with pytest.raises(ConfigError, match="a comma makes a list"):
        parse_options(["model.head.num_classes=1,000"])


def test_an_unrelated_error_is_not_blamed_on_an_option(model, monkeypatch):
    monkeypatch.setattr("mmscformer.apis.train.check_data_exists", lambda *_: {}["absent"])
    with pytest.raises(KeyError, match="absent"):
        main(["train", model[0], "--cfg-options", "randomness.seed=1"])


def test_a_lack_of_memory_is_not_blamed_on_an_option(model):
    cfg = mmscformer.load_config(model[0], {"custom_hooks": [fault("crash", 0)]})
    cfg.dump("crashing.py")
    with pytest.raises(RuntimeError, match="a kernel failed"):
        main(["train", "crashing.py", "--cfg-options", "randomness.seed=1"])


def test_training_keeps_another_config_of_the_same_name(model):
    Path("run").mkdir()
    users_config = Path("run/tiny.py")
    users_config.write_text("_base_ = 'other.py'\nwork_dir = 'run'\n")
    copy = mmscformer.train(model[0], work_dir="run").config_copy
    assert users_config.read_text().startswith("_base_")
    assert "SCFormer" in copy.read_text()


def test_the_demo_keeps_a_users_data_folder():
    Path("data").mkdir()
    Path("data/val.json").write_text("[]")
    assert main(["demo", "--work-dir", "."]) == 1
    assert Path("data/val.json").read_text() == "[]"
