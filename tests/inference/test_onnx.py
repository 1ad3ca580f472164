"""An ONNX file predicts and scores as its checkpoint does, in both runtimes."""

import json
import sys
from pathlib import Path

import onnx
import pytest
import torch
from PIL import Image

import mmscformer
from mmscformer.det.export import _without_min_score
from mmscformer.det.export.two_stage import _decode_boxes
from mmscformer.errors import CheckpointError, ConfigError, ExportError

from ..cls.folders import draw_folders
from ..helpers import TINY_BACKBONE, config, run, saved
from ..user_data.test_planning import init, instances
from .models import assert_alike, photo, read_metadata, save_model, small_config

RUNTIMES = ["onnxruntime", "openvino"]
IMAGES = [photo(150, 97), photo(61, 200, 1), photo(400, 45, 2)]


def assert_predicts_alike(images=IMAGES, runtimes=RUNTIMES):
    expected = mmscformer.Predictor("m.pth", score_threshold=0.05)(images)
    for runtime in runtimes:
        actual = mmscformer.Predictor("m.onnx", score_threshold=0.05, runtime=runtime)(images)
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    return expected


@pytest.fixture(scope="module")
def detector(tmp_path_factory, shapes):
    folder = tmp_path_factory.mktemp("detector")
    cfg = small_config("det", shapes)
    mmscformer.export(save_model(cfg, folder / "m.pth"), folder / "m.onnx")
    return cfg, folder


def test_a_mask_rcnn(detector, monkeypatch):
    monkeypatch.chdir(detector[1])
    for prediction in assert_predicts_alike():
        assert len(prediction.objects) > 3
        assert prediction.labels.any()
    metadata = read_metadata("m.onnx")
    assert metadata["task"] == "detector"
    assert metadata["classes"][0] == "circle"
    assert metadata["padding"] is False
    assert metadata["resizing"][0]["step"] == "fit"


def test_the_papers_heads_and_inits_faster_rcnn(dummy_starter):
    few_boxes = {"model.test_cfg.rpn.max_per_img": 20, "model.test_cfg.rcnn.max_per_img": 4}
    paper = few_boxes | {
        "model.roi_head.bbox_head.fc_out_channels": 16,
        "model.roi_head.mask_head.num_convs": 1,
        "test_dataloader.dataset.pipeline.1.scale": (100, 64),
    }
    instances()
    data = mmscformer.DetectionData(train_ann="labels.json", train_images="images", masks=False)
    planned, _ = init(data, arch="xxs")
    assert planned.model.roi_head.bbox_head.reg_class_agnostic
    for cfg in (
        config("maskrcnn_scformer_xxs_1x_coco", TINY_BACKBONE | paper),
        mmscformer.load_config(planned, TINY_BACKBONE | few_boxes),
    ):
        mmscformer.export(save_model(cfg), "m.onnx")
        assert assert_predicts_alike(IMAGES[:1])[0].objects


def test_a_graph_traced_with_no_objects_finds_none_or_many(shapes):
    save_model(small_config("det", shapes))
    mmscformer.export("m.pth", "m.onnx", cfg_options={"model.test_cfg.rcnn.score_thr": 1.0})
    for runtime in RUNTIMES:
        found = mmscformer.Predictor("m.onnx", runtime=runtime, score_threshold=1)(IMAGES[0])
        assert found.objects == []
        assert not found.labels.any()
        assert found.draw()
    Path("m.onnx").write_bytes(_without_min_score(Path("m.onnx").read_bytes()))
    assert all(len(prediction.objects) > 3 for prediction in assert_predicts_alike())


def test_a_wrong_graph_is_not_written_though_it_finds_nothing(shapes, monkeypatch):
    monkeypatch.setattr(
        "mmscformer.det.export.two_stage._decode_boxes", lambda *args: _decode_boxes(*args) + 0.5
    )
    save_model(small_config("det", shapes, {"model.test_cfg.rcnn.score_thr": 1.0}))
    with pytest.raises(ExportError, match="agree"):
        mmscformer.export("m.pth", "m.onnx")
    assert not Path("m.onnx").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.test_cfg.rcnn.nms.type": "soft_nms"}, "MaskRCNN with rcnn.nms=.*soft_nms"),
        ({"model.type": "PointRend"}, "A whole PointRend cannot"),
        ({"model.roi_head.bbox_roi_extractor.roi_layer.pool_mode": "max"}, "RoIAlign in its"),
    ],
)
def test_other_detectors_are_refused_by_name(shapes, options, message):
    cfg = small_config("det", shapes)
    cfg.merge_from_dict(options)
    with pytest.raises(ConfigError, match=message):
        mmscformer.export(save_model(cfg), "m.onnx")


FIT = dict(type="Resize", scale=(120, 70), keep_ratio=True)
SEGMENTORS = {
    "multiples": ({}, [FIT, dict(type="ResizeToMultiple", size_divisor=32)]),
    "windows": ({"model.test_cfg": dict(mode="slide", crop_size=(48, 64), stride=(30, 40))}, [FIT]),
    "padded_and_aligned": (
        {
            "model.data_preprocessor.test_cfg": dict(size_divisor=32),
            "model.decode_head.align_corners": True,
        },
        [FIT],
    ),
}


@pytest.mark.filterwarnings("ignore:When align_corners=True")
@pytest.mark.parametrize("kind", SEGMENTORS)
def test_a_segmentor(shapes, kind):
    options, steps = SEGMENTORS[kind]
    pipeline = [dict(type="LoadImageFromFile"), *steps, dict(type="PackSegInputs")]
    cfg = small_config("seg", shapes)
    cfg.merge_from_dict({**options, "test_dataloader.dataset.pipeline": pipeline})
    mmscformer.export(save_model(cfg), "m.onnx")
    assert len(assert_predicts_alike()[0].objects) > 1


@pytest.mark.parametrize("task", ["seg", "cls"])
def test_the_files_score_is_the_checkpoints(task, shapes):
    draw_folders()
    cfg = small_config(task, shapes)
    mmscformer.export(save_model(cfg), "m.onnx")
    assert_predicts_alike(runtimes=RUNTIMES[:1])
    expected, actual = (mmscformer.test(cfg, name) for name in ("m.pth", "m.onnx"))
    assert actual
    assert actual == pytest.approx({key: expected[key] for key in actual}, abs=0.05)


def test_a_detector_scores_perfectly_on_its_checkpoints_predictions(detector, shapes):
    cfg, folder = detector
    coco = mmscformer.predict(
        folder / "m.pth", shapes / "images/val", "out", score_threshold=0.05
    ).coco
    Path("own.json").write_text(json.dumps(coco | {"info": {}}))
    options = {"test_dataloader.dataset.ann_file": str(Path("own.json").absolute())}
    cfg = mmscformer.load_config(cfg, options | {"test_evaluator.metric": ["bbox"]})
    cfg.test_evaluator.ann_file = None
    cfg.test_dataloader.dataset.pipeline[2].with_mask = False
    assert mmscformer.test(cfg, folder / "m.onnx", runtime="openvino")["coco/bbox_mAP"] > 0.99
    cfg.test_dataloader.dataset.metainfo.classes = ["square", "circle", "triangle"]
    with pytest.raises(ConfigError, match="has the classes circle, square"):
        mmscformer.test(cfg, folder / "m.onnx")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_files_that_cannot_be_used(detector, runtime):
    whole = (detector[1] / "m.onnx").read_bytes()
    Path("cut.onnx").write_bytes(whole[: len(whole) // 2])
    model = onnx.load_from_string(whole)
    onnx.helper.set_model_props(model, {"input": '"RGB, 0 to 255"'})
    onnx.save(model, "old.onnx")
    messages = {"cut": "truncated", "old": "earlier release", "missing": "Check the path"}
    for name, message in messages.items():
        with pytest.raises(CheckpointError, match=message):
            mmscformer.Predictor(f"{name}.onnx", runtime=runtime)


def test_an_unsupported_pipeline_is_exported_but_not_for_predict(shapes):
    cfg = small_config("seg", shapes)
    cfg.test_dataloader.dataset.pipeline.insert(1, dict(type="CLAHE"))
    torch.save(saved(save_model(cfg))["state_dict"], "bare.pth")
    mmscformer.export(cfg, "bare.pth", "m.onnx")
    with pytest.raises(CheckpointError, match="has CLAHE"):
        mmscformer.Predictor("m.onnx")


WITHOUT_TORCH = """
import sys
from mmscformer.cli import main
assert main(["predict", sys.argv[1], "a.png", "--out-dir", "out", "--tile", "64"]) == 0
print("imported:", {"torch", "mmengine", "mmcv", "mmdet"} & set(sys.modules))
from mmengine.registry import MODELS, OPTIMIZERS
print("SCFormer" in MODELS.module_dict, "MuonWithAdamW" in OPTIMIZERS.module_dict)
"""


@pytest.mark.process
def test_it_needs_no_torch_and_the_backbones_still_register(detector):
    Image.fromarray(IMAGES[0]).save("a.png")
    output = run(sys.executable, "-c", WITHOUT_TORCH, detector[1] / "m.onnx")
    assert "imported: set()\n" in output
    assert "True True" in output
    assert json.loads(Path("out/predictions.json").read_text())["annotations"]


@pytest.mark.process
def test_openvino_telemetry_is_not_imported(detector):
    Path("openvino_telemetry.py").write_text("print('reached'); raise ImportError")
    assert "reached" in run(sys.executable, "-c", "import openvino")
    code = f"import mmscformer; mmscformer.Predictor({str(detector[1] / 'm.onnx')!r}, "
    code += "runtime='openvino'); import openvino; print(openvino.convert_model.__name__)"
    output = run(sys.executable, "-c", code)
    assert "reached" not in output
    assert "convert_model" in output


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_predict_does_not_ask_for_a_segmentors_labels(shapes, runtime):
    mmscformer.export(save_model(small_config("seg", shapes)), "m.onnx")
    run_graph = mmscformer.Predictor("m.onnx", runtime=runtime)._backend.model
    outputs = run_graph(torch.zeros(1, 3, 64, 96).numpy())
    assert [output.shape for output in outputs] == [(1, 4, 16, 24)]
