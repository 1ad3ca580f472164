"""A checkpoint predicts without a config file, and its stored config is never executed."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import mmscformer
from mmscformer.cli import main
from mmscformer.errors import CheckpointError, ConfigError

from ..helpers import TEST_DATA, saved, tiny_config
from .models import assert_alike, photo, save_model, small_config

IMAGE = photo(90, 70)


@pytest.mark.parametrize("task", ["det", "seg", "cls"])
def test_a_checkpoint_and_its_slim_form_predict_as_with_the_config(task, shapes):
    cfg = small_config(task, shapes)
    save_model(cfg)
    expected = mmscformer.Predictor(cfg, "m.pth", score_threshold=0)(IMAGE)
    assert expected.objects
    mmscformer.export("m.pth", "slim.pth")
    for name in ("m.pth", "slim.pth"):
        assert mmscformer.Predictor(name, score_threshold=0)(IMAGE).objects == expected.objects


def test_a_distilled_classifier_needs_no_teacher():
    options = {"model.type": "HardDistilledClassifier", "model.teacher": "regnety_160.deit_in1k"}
    cfg = small_config("cls", None, options)
    save_model(cfg)
    expected = mmscformer.Predictor(cfg, "m.pth")(IMAGE)
    assert mmscformer.Predictor("m.pth")(IMAGE).objects == expected.objects


def test_a_runs_slim_file_has_no_optimiser_or_path_and_keeps_its_threshold(shapes, capsys):
    mmscformer.train(tiny_config("det", shapes, {"train_cfg.max_epochs": 1}), work_dir="run")
    threshold = mmscformer.report("run").figures["score_threshold"]
    for _ in range(2):
        assert main(["export", "run/epoch_1.pth", "-o", "slim.pth"]) == 0
    assert set(saved("slim.pth")) == {"meta", "state_dict"}
    paths = [str(path).encode() for path in (shapes, Path.cwd().name)]
    assert paths[0] in Path("run/epoch_1.pth").read_bytes()
    assert not any(path in Path("slim.pth").read_bytes() for path in paths)
    assert mmscformer.Predictor("slim.pth", score_threshold="best").score_threshold == threshold
    assert main(["export", "slim.pth", "-o", "run/epoch_1.pth"]) == 1
    assert "could overwrite" in capsys.readouterr().err


MARK = "__import__('pathlib').Path('ran').touch()"
TRAPS = {
    "statement": (lambda cfg: f"{cfg.pretty_text}\n{MARK}\nx = {MARK}", None),
    "custom_imports": ({"custom_imports.imports": ["trap"]}, None),
    "init_cfg": ({"model.init_cfg": dict(type="trap.Init", checkpoint="trap.pkl")}, None),
    "expression": (
        lambda cfg: f"{cfg.pretty_text}\nmodel = dict(type={MARK})",
        "no model|malformed|has no",
    ),
    "callable": ({"model.neck": dict(type="os.mkdir", path="ran")}, "model.neck.type"),
    "module": ({"model.neck.type": "trap"}, "model.neck.type"),
    "scope": ({"model.neck._scope_": "trap"}, "names the package"),
    "default_scope": ({"default_scope": "trap"}, "has no detector"),
    "evaluated_by_mmcv": ({"model.test_cfg.rcnn.nms.type": MARK}, "nms.type"),
    "loader_of_configs": ({"model.type": "KnowledgeDistillationSingleStageDetector"}, "model.type"),
    "path": ({"model.neck.teacher_config": "trap.py"}, "may be a path or code"),
    "transform": ({"test_dataloader.dataset.pipeline": [dict(type="trap.Step")]}, "plain resizing"),
    "syntax": (lambda cfg: "model = (" * 999, "malformed"),
}


@pytest.mark.parametrize("name", TRAPS)
def test_nothing_in_a_checkpoints_config_runs(name, shapes, monkeypatch):
    change, refusal = TRAPS[name]
    Path("trap.py").write_text(MARK)
    monkeypatch.syspath_prepend(Path.cwd())
    cfg = small_config("det", shapes)
    contents = saved(save_model(cfg))
    if not callable(change):
        cfg.merge_from_dict(change)
    contents["meta"]["cfg"] = change(cfg) if callable(change) else cfg.pretty_text
    if name == "expression":
        contents["meta"]["cfg"] = contents["meta"]["cfg"].replace("\nmodel=", "\nunused=")
    torch.save(contents, "m.pth")
    if refusal:
        with pytest.raises(CheckpointError, match=f"cannot be used alone.*({refusal})"):
            mmscformer.Predictor("m.pth")(IMAGE)
    else:
        assert mmscformer.Predictor("m.pth")(IMAGE).width == 90
    assert not Path("ran").exists()


def test_a_checkpoint_without_a_config_asks_for_one(shapes):
    torch.save(saved(save_model(small_config("seg", shapes)))["state_dict"], "bare.pth")
    for path in ("bare.pth", TEST_DATA / "format_1.pth"):
        with pytest.raises(CheckpointError, match="Give the config"):
            mmscformer.Predictor(path)
    with pytest.raises(ConfigError, match="a config and then its checkpoint"):
        mmscformer.Predictor("maskrcnn_scformer_l_1x_coco")


def test_every_order_of_the_arguments(shapes, capsys):
    cfg = small_config("seg", shapes)
    save_model(cfg)
    cfg.dump("c.py")
    for name in ("a.png", "b.png"):
        Image.fromarray(IMAGE).save(name)
    for command in (
        "m.pth a.png b.png --out-dir out",
        "--out-dir out m.pth --no-fuse a.png b.png",
        "c.py m.pth --out-dir out a.png b.png",
        "c.py --out-dir out m.pth a.png b.png",
    ):
        assert main(["predict", *command.split()]) == 0
        assert len(json.loads(Path("out/predictions.json").read_text())["images"]) == 2
    assert main(["predict", "m.pth", "a.png", "--out-dir", "out"]) == 0
    assert main(["export", "c.py", "-o", "slim.pth", "m.pth"]) == 0
    assert main(["predict", "m.pth", "c.py", "a.png", "--out-dir", "out"]) == 1
    assert "CONFIG comes first" in capsys.readouterr().err
    runs = [
        mmscformer.predict("m.pth", "a.png", "out"),
        mmscformer.predict("m.pth", ["a.png"], out_dir="out"),
        mmscformer.predict("m.pth", inputs="a.png", out_dir="out"),
    ]
    assert runs[0] == runs[1] == runs[2] == mmscformer.predict("c.py", "m.pth", "a.png", "out")
    assert_alike(*(mmscformer.Predictor(name)("a.png") for name in ("slim.pth", "m.pth")))
