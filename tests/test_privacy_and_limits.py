"""Nothing of a user's is lost or leaked, and no file can ask for unbounded work."""

import io
import json
import runpy
import sys
from importlib import metadata
from pathlib import Path

import onnx
import pytest
import setuptools
import timm
import torch
from mmengine.config import Config
from safetensors.torch import save_file

import mmscformer
from mmscformer.checkpoint.load_timm import load_timm_model
from mmscformer.checkpoint.reading import Checkpoint
from mmscformer.cli import command_process
from mmscformer.data.formats.registry import find_splits
from mmscformer.engine.config import QuickConfig
from mmscformer.errors import CheckpointError
from mmscformer.inference.runtimes import import_runtime
from mmscformer.text import shell_command

from .det.exports import put, voc
from .det.test_exports import EXPECTED, objects_of, read
from .helpers import REPO, TINY_BACKBONE, config, saved
from .inference.models import photo, save_model, small_config
from .user_data.test_planning import FEW_OBJECTS, init, instances
from .user_data.test_splits import TINY, draw, splits, trained


def test_onnx_runtime_is_told_to_send_nothing(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    source = "import os\nseen = os.environ.get('ORT_DISABLE_TELEMETRY')\n"
    put("fake/onnxruntime.py", source + "def disable_telemetry_events(): pass")
    monkeypatch.syspath_prepend("fake")
    try:
        assert import_runtime("onnxruntime").seen == "1"
    finally:
        del sys.modules["onnxruntime"]


def test_files_for_sharing_hold_no_local_path():
    draw(range(12))
    first = trained(splits()[0])
    splits(from_checkpoint=first)
    options = {"train_cfg.max_iters": 1}
    runner = mmscformer.train(Path("mine.py").absolute(), work_dir="next", cfg_options=options)
    for name in ("slim.pth", "backbone.safetensors"):
        mmscformer.export(runner.checkpoint_hook.last_ckpt, name)
    assert (
        "iter_1" in Checkpoint.read("backbone.safetensors").meta["run"]["initial_weights"]["source"]
    )
    for name in ("slim.pth", "backbone.safetensors", "next/report.html"):
        assert Path.cwd().name.encode() not in Path(name).read_bytes(), name


def test_restarting_keeps_the_source_checkpoint_and_the_report():
    draw(range(12))
    runner = mmscformer.train(splits()[0], cfg_options=TINY | {"report": True})
    source = Path(runner.checkpoint_hook.last_ckpt)
    weights, report = source.read_bytes(), Path("work_dirs/mine/report.html").read_bytes()
    cfg = splits(from_checkpoint=source)[0]
    for _ in range(2):
        mmscformer.train("mine.py", restart=True, cfg_options={"train_cfg.max_iters": 1})
        assert Path(cfg.load_from).read_bytes() == weights
    assert report in [path.read_bytes() for path in Path().glob("work_dirs/*/before_*/*.html")]

    put("mine.py", Path("mine.py").read_text().replace(cfg.load_from, str(source)))
    with pytest.raises(CheckpointError, match="--restart would move"):
        mmscformer.train("mine.py", restart=True)
    assert source.exists()


def test_a_slim_checkpoint_gives_the_same_anchors():
    first, _ = init(instances(), size=64, pretrained=False)
    options = TINY_BACKBONE | FEW_OBJECTS | {"train_cfg.max_iters": 1}
    whole = mmscformer.train(first, work_dir="a", cfg_options=options).checkpoint_hook.last_ckpt
    mmscformer.export(whole, "slim.pth")
    models = [init(instances(), size=256, from_checkpoint=f)[0].model for f in (whole, "slim.pth")]
    assert models[0] == models[1]
    assert models[0].rpn_head.anchor_generator == first.model.rpn_head.anchor_generator


def test_predictions_are_never_input_and_a_users_videos_stay(shapes):
    model = save_model(small_config("seg", shapes))
    voc()
    put("set/out/videos/raw.mp4", "mine")
    for _ in range(2):
        run = mmscformer.predict(model, "set/**/*.jpg", "set/out")
        assert len(run.coco["images"]) == 3
    assert Path("set/out/videos/raw.mp4").read_text() == "mine"
    assert list(find_splits(Path("set"))) == ["train"]
    assert objects_of(read()) == EXPECTED


def test_ids_from_keeps_the_detections_that_test_scores(shapes):
    cfg = small_config("det", shapes, {"model.test_cfg.rcnn.max_per_img": 100})
    model = save_model(cfg)
    data = cfg.test_dataloader.dataset
    labels, images = Path(shapes, data.ann_file), Path(shapes, data.data_prefix.img)
    options = {"+test_evaluator.outfile_prefix": "tested"}
    mmscformer.test(cfg, model, cfg_options=options)
    expected = sorted(r["score"] for r in json.loads(Path("tested.bbox.json").read_text()))
    run = mmscformer.predict(model, images, "out", ids_from=labels)
    assert expected[0] < 0.3
    assert sorted(r["score"] for r in run.coco["annotations"]) == pytest.approx(expected, abs=1e-3)


def test_a_graph_cannot_name_another_file():
    side = onnx.numpy_helper.from_array(photo(64, 64), "weights")
    graph = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], [side]))
    onnx.save(graph, "m.onnx", save_as_external_data=True, location="side.bin")
    with pytest.raises(CheckpointError, match="names another file"):
        mmscformer.Predictor("m.onnx")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.roi_head.bbox_head.fc_out_channels", 10**6, "far larger"),
        ("model.neck.out_channels", 10**12, "far larger"),
        ("model.backbone.arch.depths", (1, 1, 10**9, 1), "limit is 1,024"),
        ("model.roi_head.mask_roi_extractor.roi_layer.output_size", 10**4, "limit is 128"),
        ("test_dataloader.dataset.pipeline.1.scale", (10**5, 10**5), "limit is 16,384"),
    ],
)
def test_a_checkpoint_cannot_ask_for_a_huge_model(shapes, key, value, message):
    cfg = small_config("det", shapes)
    contents = saved(save_model(cfg))
    cfg.merge_from_dict({key: value})
    contents["meta"]["cfg"] = QuickConfig.of(cfg).pretty_text
    torch.save(contents, "m.pth")
    with pytest.raises(CheckpointError, match=message):
        mmscformer.Predictor("m.pth")


def test_a_timm_folders_model_args_are_used():
    model = timm.create_model("test_resnet", act_layer="silu").eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    put(
        "hub/config.json",
        json.dumps(dict(architecture="test_resnet", model_args=dict(act_layer="silu"))),
    )
    save_file(model.state_dict(), "hub/model.safetensors")
    pixels = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(load_timm_model("hub")(pixels), model(pixels))


@pytest.mark.parametrize("name", ["maskrcnn_scformer_l_1x_coco", "fpn_scformer_m_40k_ade20k"])
def test_a_saved_config_reads_back_the_same(name):
    cfg = config(name, {"+odd": {"from": "{{x}}", 1: [None, (2,)]}})
    put("saved.py", QuickConfig.of(cfg).pretty_text)
    assert Config.fromfile("saved.py").to_dict() == cfg.to_dict()


@pytest.mark.parametrize(("installed", "is_required"), [("mmcv", False), ("mmcv-lite", True)])
def test_no_extra_overwrites_a_compiled_mmcv(monkeypatch, installed, is_required):
    monkeypatch.setattr(metadata, "distributions", lambda name, path: [name == installed])
    settings = {}
    monkeypatch.setattr(setuptools, "setup", settings.update)
    runpy.run_path(str(REPO / "setup.py"))
    assert ("mmcv-lite" in str(settings["extras_require"])) == is_required


def test_commands_are_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert shell_command([r"C:\a\b.py", "my data"]) == r'C:\a\b.py "my data"'


def test_a_pipe_with_a_western_code_page_takes_any_name(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    with command_process():
        print("円盤", end="")
    assert pipe.buffer.getvalue().decode() == "円盤"
