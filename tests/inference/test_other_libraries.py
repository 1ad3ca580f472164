"""Our models in other people's tools, as docs/shipping.md shows it."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import mmscformer
from mmscformer.errors import ConfigError

from ..helpers import REPO, saved
from .models import photo, save_model, small_config


def run_example(word):
    blocks = re.findall(r"```python\n(.*?)```", (REPO / "docs/shipping.md").read_text(), re.S)
    names = {}
    exec(next(block for block in blocks if word in block), names)
    return names


@pytest.fixture
def expected(shapes):
    cfg = small_config("det", shapes)
    cfg.dump("mine.py")
    Image.fromarray(photo(128, 96)).save("image.png")
    contents = saved(save_model(cfg, "whole.pth"))
    contents["state_dict"]["roi_head.mask_head.conv_logits.bias"] += 50  # SAHI needs real areas.
    torch.save(contents, "whole.pth")
    mmscformer.export("whole.pth", "model.pth")
    prediction = mmscformer.Predictor("model.pth")("image.png")
    assert len(prediction.objects) > 2
    return prediction


def test_det_inferencer(expected):
    found = run_example("DetInferencer")["result"]
    np.testing.assert_allclose(found["bboxes"][: len(expected.boxes)], expected.boxes, atol=0.1)


def test_sahi(expected):
    found = run_example("sahi")["result"].object_prediction_list
    assert max(obj.score.value for obj in found) == pytest.approx(expected.scores[0], abs=1e-3)


def test_supervision(expected):
    detections = run_example("supervision")["detections"]
    assert detections.area.tolist() == [obj["area"] for obj in expected.objects]


def test_no_nms_threshold_is_negative_as_opencv_refuses_that(expected):
    mmscformer.export("model.pth", "model.onnx")
    graph = onnx.load("model.onnx").graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    nodes = [node for node in graph.node if node.op_type == "NonMaxSuppression"]
    assert min(onnx.numpy_helper.to_array(tensors[node.input[4]])[0] for node in nodes) == 0


def test_an_onnx_file_from_the_hub_and_on_cuda(shapes, monkeypatch):
    mmscformer.export(save_model(small_config("seg", shapes)), "m.onnx")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, file: Path(file).absolute())
    assert mmscformer.Predictor("hf://owner/repo/m.onnx").task == "segmentor"

    asked = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers):
            asked.append(providers[0])
            super().__init__(graph, options, providers[-1:])

    available = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: asked.append("preload"))
    with pytest.raises(ConfigError, match="onnxruntime-gpu"):  # It fell back to the CPU.
        mmscformer.Predictor("m.onnx", device="cuda:1")
    assert asked == [
        "preload",
        ("CUDAExecutionProvider", {"device_id": "1", "cudnn_conv_algo_search": "HEURISTIC"}),
    ]
