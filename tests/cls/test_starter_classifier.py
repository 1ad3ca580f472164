"""Starter weights, and other files from ``warm-start``, that hold an ImageNet classifier."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

import mmscformer
import mmscformer.timm_models
from mmscformer.checkpoint import starter
from mmscformer.checkpoint.state import quantise
from mmscformer.checkpoint.writing import save_weights
from mmscformer.cli import main
from mmscformer.errors import CheckpointError, DataError
from mmscformer.inference.load_model import load_trained

from ..helpers import config, randomise, saved, tiny_config
from .folders import draw_folders, small_run

IMAGENET = "scformer_xxs_300e_in1k"
GOLDFISH, STINGRAY, OSTRICH = "n01443537", "n01498041", "n01518878"  # Labels 1, 6 and 9.

pytestmark = pytest.mark.usefixtures("dummy_starter")


def write_starter_with_classifier():
    """Replace XXS's dummy starter weights with a classifier that always says stingray."""
    backbone = randomise(mmscformer.SCFormer("xxs"))
    state = {f"backbone.{key}": tensor for key, tensor in backbone.state_dict().items()}
    state["neck.norm.weight"] = torch.rand(192)
    state["neck.norm.bias"] = torch.rand(192)
    state["head.fc.weight"] = 0.02 * torch.randn(1000, 192)
    state["head.fc.bias"] = 10.0 * (torch.arange(1000) == 6)
    path = starter.FOLDER / "scformer_xxs.pth"
    assert "mmscformer" not in path.parts[-3:], "This needs the dummy_starter fixture."
    record = dict(teacher="convnext_tiny", pictures=10, crop_size=64, steps=1)
    save_weights(
        quantise(state), path, arch=backbone.arch_record, warm_start=record, format_version=2
    )
    return path


@pytest.fixture
def file():
    return write_starter_with_classifier()


def test_timm_and_the_config_classify_the_feature_map_before_its_output_norm(file, log):
    stored = saved(file)["state_dict"]
    backbone = mmscformer.SCFormer("xxs", init_cfg=dict(type="Pretrained", checkpoint=str(file)))
    backbone.init_weights()
    x = torch.randn(2, 3, 64, 64)
    *_, last = backbone.eval().forward_stages(backbone.forward_stem(x))
    norm = stored["neck.norm.weight"], stored["neck.norm.bias"]
    pooled = F.layer_norm(last.mean((2, 3)), (192,), *norm)
    weight = stored["head.fc.weight"] * stored["head.fc.weight.int8_scale"]
    expected = F.linear(pooled, weight, stored["head.fc.bias"])

    model = timm.create_model("scformer_xxs", pretrained=True).eval()
    torch.testing.assert_close(model(x), expected)
    assert timm.data.infer_imagenet_subset(model) == "imagenet-1k"
    torch.testing.assert_close(load_trained(config(IMAGENET), "starter").model(x), expected)
    other = timm.create_model("scformer_xxs", pretrained=True, num_classes=3).eval()
    torch.testing.assert_close(other.forward_head(last, pre_logits=True), pooled)
    features = timm.create_model("scformer_xxs", pretrained=True, features_only=True).eval()
    torch.testing.assert_close(features(x)[-1], last)
    assert "WARNING" not in log()


@pytest.mark.parametrize("by_path", [False, True])
def test_a_folder_with_some_of_the_classes_is_scored_by_imagenets_labels(file, by_path):
    draw_folders("data", [GOLDFISH, STINGRAY, OSTRICH], [("val", 1)])
    shutil.copyfile(f"data/val/{STINGRAY}/0.png", f"data/val/{STINGRAY}/1.png")
    options = dict(data="data/val") if by_path else dict(data_root="data")
    cfg = config(IMAGENET, small_run())
    metrics = mmscformer.test(cfg, file if by_path else "starter", **options)
    assert metrics["accuracy/top1"] == 50


def test_a_folder_of_other_classes_is_refused(file):
    draw_folders("data", [STINGRAY, "red"], [("val", 1)])
    with pytest.raises(DataError, match="'red'"):
        mmscformer.test(config(IMAGENET, small_run()), "starter", data_root="data")


def test_predictions_name_the_classes_also_after_an_export(file, capsys):
    Image.new("RGB", (64, 48)).save("photo.png")
    assert main(["export", IMAGENET, "starter", "-o", "slim.pth"]) == 0
    for model in ([IMAGENET, "starter"], ["slim.pth"]):
        assert main(["predict", *model, "photo.png", "--out-dir", model[-1] + "_out"]) == 0
        assert f"photo.png: {STINGRAY} stingray" in capsys.readouterr().out
        records = json.loads(Path(model[-1] + "_out", "predictions.json").read_text())
        assert records["annotations"][0]["category_id"] == 6


def test_starter_weights_without_a_classifier_say_so(log):
    draw_folders("data", [GOLDFISH, STINGRAY], [("val", 1)])
    with pytest.raises(CheckpointError, match="but no classifier"):
        mmscformer.test(config(IMAGENET), "starter", data_root="data")
    with pytest.raises(CheckpointError, match="but no classifier"):
        mmscformer.Predictor(IMAGENET, "starter")
    timm.create_model("scformer_xxs", pretrained=True)
    assert "WARNING These start new" in log()


def test_other_models_refuse_them(file, shapes):
    with pytest.raises(CheckpointError, match="not this config's heads"):
        mmscformer.test(tiny_config("det", shapes), file)
    resnet = config(IMAGENET)
    resnet.model.backbone = dict(type="ResNet", depth=18)
    with pytest.raises(CheckpointError, match="for SCFormer"):
        load_trained(resnet, "starter")


def test_init_takes_only_the_backbone_of_such_a_file(file):
    draw_folders()
    arguments = ["classes", "--data", "data", "--from", str(file), "--no-timing", "-o", "mine.py"]
    assert main(["init", *arguments]) == 0
    cfg = mmscformer.load_config("mine.py")
    assert cfg.model.backbone.init_cfg.checkpoint == str(file)
    assert not cfg.get("load_from")
