import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import mmscformer
from mmscformer.backbones.norms import PooledLayerNorm
from mmscformer.checkpoint.loading import load_backbone
from mmscformer.cli import main
from mmscformer.errors import ConfigError, ExportError
from mmscformer.inference.load_model import load_trained
from mmscformer.inference.onnx_export import onnxruntime_session, openvino_session

from ..cls.folders import tiny_classifier
from ..helpers import (
    TINY_IFORMER,
    assert_same_tensors,
    config,
    randomise,
    relative_error,
    tiny_config,
)
from .models import read_metadata


def with_weights(cfg):
    model = randomise(load_trained(cfg, None).model)
    torch.save({"state_dict": model.state_dict()}, "w.pth")
    return model


def tiny_upernet():
    options = {
        "model.backbone.arch._delete_": True,
        "model.backbone.arch": TINY_IFORMER,
        "model.decode_head": dict(in_channels=list(TINY_IFORMER["channels"]), channels=8),
        "model.auxiliary_head": dict(in_channels=TINY_IFORMER["channels"][2], channels=8),
    }
    return config("upernet_iformer_s_160k_ade20k", options)


@pytest.mark.parametrize("kind", ["fpn", "upernet"])
def test_a_segmentors_graph_matches_predict_in_both_runtimes(shapes, kind):
    cfg = tiny_config("seg", shapes) if kind == "fpn" else tiny_upernet()
    cfg.test_dataloader.dataset.pipeline = [
        dict(type="LoadImageFromFile"),
        dict(type="PackSegInputs"),
    ]
    model = with_weights(cfg)
    torch.nn.init.normal_(model.decode_head.conv_seg.weight)
    torch.save(model.state_dict(), "w.pth")
    written = mmscformer.export(cfg, "w.pth", "m.onnx")
    assert written.smallest_side == (1 if kind == "fpn" else 33)
    assert len(written.errors) == 2
    image = np.asarray(Image.open(next(shapes.glob("images/val/*"))).resize((149, 90)))
    expected = mmscformer.Predictor(cfg, "w.pth")(image).labels
    assert len(np.unique(expected)) > 1
    for session in (onnxruntime_session, openvino_session):
        pixels = np.stack([image.transpose(2, 0, 1)] * 3).astype(np.float32)
        _, labels = session(Path("m.onnx").read_bytes())(pixels)
        assert (labels == expected).mean() > 0.999


def test_a_classifier_at_dynamic_sizes_and_at_a_small_fixed_one(capsys):
    cfg = tiny_classifier()
    cfg.dump("tiny.py")
    model = with_weights(cfg)
    assert main(["export", "tiny.py", "w.pth", "-o", "free.onnx"]) == 0
    assert "any size from 1x1" in capsys.readouterr().out
    metadata = read_metadata("free.onnx")
    assert metadata["smallest_side"] == 1
    mmscformer.export(cfg, "w.pth", "fixed.onnx", fixed_size=(32, 40))
    for name, size in (("free", (224, 224)), ("free", (1, 9)), ("fixed", (32, 40))):
        rgb = 255 * torch.rand(1, 3, *size)
        with torch.no_grad():
            expected = model(model.data_preprocessor({"inputs": rgb.flip(1)})["inputs"])
        actual = onnxruntime_session(Path(f"{name}.onnx").read_bytes())(rgb.numpy())
        assert relative_error(actual, [expected]) < 1e-4


def test_a_detectors_backbone_alone(shapes, monkeypatch):
    cfg = tiny_config("det", shapes)
    model = with_weights(cfg)
    written = mmscformer.export(cfg, "w.pth", "m.onnx", backbone=True)
    assert written.outputs == ["stride4", "stride8", "stride16", "stride32"]

    monkeypatch.setitem(sys.modules, "onnx", None)
    mmscformer.export(cfg, "w.pth", "slim.safetensors")
    fresh = mmscformer.SCFormer(cfg.model.backbone.arch)
    load_backbone(fresh, "slim.safetensors")
    assert_same_tensors(fresh.state_dict(), model.backbone.state_dict())
    with pytest.raises(ConfigError, match="would replace the checkpoint"):
        mmscformer.export(cfg, "slim.safetensors", "./slim.safetensors")


def test_a_graph_that_is_right_only_at_the_traced_size_is_not_written(monkeypatch):
    def mean_with_a_traced_area(self, maps):
        height, width = map(int, maps[-1].shape[2:])
        return (maps[-1].sum((2, 3)) / (height * width),)

    monkeypatch.setattr(PooledLayerNorm, "forward", mean_with_a_traced_area)
    cfg = tiny_classifier()
    with_weights(cfg)
    with pytest.raises(ExportError, match="is off by"):
        mmscformer.export(cfg, "w.pth", "m.onnx")
    assert not Path("m.onnx").exists()


def test_a_dilated_backbones_outputs_have_distinct_names(shapes):
    cfg = tiny_config("seg", shapes, {"model.backbone.output_stride": 8})
    with_weights(cfg)
    written = mmscformer.export(cfg, "w.pth", "m.onnx", backbone=True)  # It checks two other sizes.
    names = ["stride4", "stride8", "stride8_stage2", "stride8_stage3"]
    assert [output.name for output in onnx.load("m.onnx").graph.output] == names
    assert len(written.errors) == 2
