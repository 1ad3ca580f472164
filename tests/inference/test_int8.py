"""An int8 graph stays close to its model, and export reports what was gained and lost."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import mmscformer
from mmscformer.apis import export_int8
from mmscformer.apis.export_onnx import Int8Trial
from mmscformer.cli import main
from mmscformer.errors import ConfigError, DataError
from mmscformer.inference.runtimes import RUNTIMES

from ..cls.folders import draw_folders
from .models import photo, save_model, small_config


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(export_int8, "_TIMING_ROUNDS", 1)


@pytest.fixture
def perfect_segmentor(shapes):
    """Its validation masks are its own predictions, so float32 scores 100."""
    cfg = small_config("seg", shutil.copytree(shapes, "data"))
    predictor = mmscformer.Predictor(save_model(cfg))
    folders = cfg.test_dataloader.dataset.data_prefix
    for image in Path("data", folders.img_path).iterdir():
        mask = Image.fromarray(predictor(image).labels.astype(np.uint8))
        mask.save(Path("data", folders.seg_map_path, f"{image.stem}.png"))
    return cfg


def outputs(path, runtime, image):
    pixels = np.ascontiguousarray(image.transpose(2, 0, 1)[None], "f")
    return RUNTIMES[runtime](Path(path).read_bytes()).run(pixels)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_segmentor_stays_close_to_float32(perfect_segmentor, runtime, log):
    trial = mmscformer.export(perfect_segmentor, "m.pth", "q.onnx", int8=True, runtime=runtime).int8
    mmscformer.export("m.pth", "f.onnx")
    image = np.asarray(Image.open(next(Path("data/images/val").iterdir())))[:61]
    actual, expected = (outputs(name, runtime, image)[0] for name in ("q.onnx", "f.onnx"))
    assert 1e-5 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.15
    scored = mmscformer.test(perfect_segmentor, "q.onnx")["mIoU"]
    assert trial.scores == {"mIoU": pytest.approx((100, scored), abs=0.1)}
    assert trial.images == 6  # The training images. There are 3 others.

    weights = [
        onnx.numpy_helper.to_array(tensor)
        for tensor in onnx.load("q.onnx").graph.initializer
        if tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) == 4
    ]
    # Two products of 255 and 64 still fit the 16 bits in which AVX2 adds them.
    assert len(weights) > 20
    assert max(np.abs(weight).max() for weight in weights) <= 64

    assert mmscformer.Predictor("q.onnx")._backend.runtime == runtime
    assert "may be slower" not in log()
    mmscformer.Predictor("q.onnx", runtime=next(name for name in RUNTIMES if name != runtime))
    assert f"is in int8 for {runtime}" in log()


def test_a_badly_calibrated_graph_gives_a_warning(perfect_segmentor, monkeypatch, log, capsys):
    quantize = export_int8.quantize
    monkeypatch.setattr(
        export_int8,
        "quantize",
        lambda graph, inputs, runtime: quantize(graph, (1e4 * x for x in inputs), runtime),
    )
    perfect_segmentor.dump("mine.py")
    main(["export", "mine.py", "m.pth", "--int8", "-o", "q.onnx"])
    assert "points of mIoU, from 100.0 to" in log()
    assert "mIoU: 100.0 in float32" in capsys.readouterr().out


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_detector_keeps_its_scores_and_masks(shapes, runtime):
    cfg = small_config("det", shapes)
    trial = mmscformer.export(cfg, save_model(cfg), "q.onnx", int8=True, runtime=runtime).int8
    assert list(trial.scores) == ["coco/bbox_mAP", "coco/segm_mAP"]
    actual, expected = (
        mmscformer.Predictor(name, score_threshold=0.05)(photo(150, 97)).objects
        for name in ("q.onnx", "m.pth")
    )
    scores = [[record["score"] for record in objects[:3]] for objects in (actual, expected)]
    assert len(actual) > 3
    assert scores[0] == pytest.approx(scores[1], abs=0.1)
    assert all(record["segmentation"] for record in actual)


def test_a_classifier_whose_data_has_moved(shapes):
    draw_folders("moved")
    cfg = small_config("cls", shapes)
    save_model(cfg)
    with pytest.raises(DataError, match="--data-root"):
        mmscformer.export(cfg, "m.pth", "q.onnx", int8=True)
    trial = mmscformer.export(cfg, "m.pth", "q.onnx", int8=True, data_root="moved").int8
    expected = mmscformer.test(cfg, "m.pth", data_root="moved")["accuracy/top1"]
    assert trial.scores["accuracy/top1"][0] == pytest.approx(expected)
    assert trial.images == 12


@pytest.mark.parametrize(
    ("scores", "milliseconds", "phrases"),
    [
        ({"mIoU": (60.0, 59.1)}, (10, 6), []),
        ({"a_mAP": (30.0, 30.4), "b_mAP": (25.0, 23.8)}, (10, 6), ["loses 1.2 points of b_mAP"]),
        ({"mIoU": (60.0, 60.0)}, (10, 11), ["no faster here: 11.0 ms, against 10.0"]),
        ({"mIoU": (0.0, 0.0)}, (10, 6), ["may have lost any amount"]),
        ({}, (10, 10), ["may have lost any amount", "no faster"]),
    ],
)
def test_drawbacks(scores, milliseconds, phrases):
    found = export_int8.drawbacks(Int8Trial("openvino", 1, scores, milliseconds))
    for text, expected in zip(found, phrases, strict=True):
        assert expected in text


def test_what_cannot_be_scored_is_refused(shapes):
    cfg = small_config("seg", shapes)
    save_model(cfg)
    for arguments, options, message in [
        (("m.pth", "q.onnx"), dict(int8=True), "give the config before the checkpoint"),
        ((cfg, "m.pth", "q.pth"), dict(int8=True), "for the .onnx file of a whole model"),
        ((cfg, "m.pth", "q.onnx"), dict(int8=True, backbone=True), "of a whole model"),
        ((cfg, "m.pth", "q.onnx"), dict(runtime="openvino"), "are for --int8"),
    ]:
        with pytest.raises(ConfigError, match=message):
            mmscformer.export(*arguments, **options)
    assert not list(Path().glob("q.*"))
