"""Turns a graph's convolutions to int8, in the form that one runtime runs fastest."""

import logging
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..extras import require
from .runtimes import INPUT_NAME

# By their names in the graph. They cost little, and lose most by rounding: the stems, SCA's
# descriptors, and the layers that give the predictions.
_KEPT_IN_FLOAT = (
    "/stem/",
    "/patch_embed/",
    "/descriptors/",
    "/conv_seg",
    "/rpn_cls",
    "/rpn_reg",
    "/conv_logits",
)
_GELU_FLOOR = -3.5  # Below it GELU is within 0.001 of 0, so no levels need be spent there.


class _Calibration:
    def __init__(self, inputs: Iterator[np.ndarray]) -> None:
        self.inputs = inputs

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({INPUT_NAME: pixels} for pixels in self.inputs), None)


def quantize(graph: bytes, inputs: Iterator[np.ndarray], runtime: str) -> bytes:
    """Static QDQ: weights by channel, and activations by their mean range over ``inputs``."""
    tools = require("onnxruntime.quantization")
    options: dict[str, Any] = {"CalibMovingAverage": True}
    with tempfile.TemporaryDirectory() as folder, _library_advice_hidden():
        path = Path(folder, "graph.onnx")
        model = _simplified(graph, path)
        convs = [
            node
            for node in model.graph.node
            if node.op_type == "Conv" and not any(part in node.name for part in _KEPT_IN_FLOAT)
        ]
        if runtime == "openvino":
            # Its kernels can give floats, and then apply GELU and shortcuts in the same pass.
            options["OpTypesToExcludeOutputQuantization"] = ["Conv"]
        else:
            # Its kernels round their outputs too. In depthwise ones that is all loss and no gain.
            convs = [conv for conv in convs if not _is_grouped(conv)]
            outputs = {conv.output[0] for conv in convs}
            options["TensorQuantOverrides"] = {
                name: [{"rmin": np.float32(_GELU_FLOOR)}]
                for name in _fuse_gelus(model)
                if name in outputs
            }
        names = [conv.name for conv in convs]
        _give_inputs_of_their_own(model, names)
        require("onnx").save(model, path)
        tools.quantize_static(
            path,
            path,
            _Calibration(inputs),
            op_types_to_quantize=["Conv"],
            nodes_to_quantize=names,
            per_channel=True,
            reduce_range=True,  # Or the sums overflow on a CPU without VNNI.
            activation_type=tools.QuantType.QUInt8,
            extra_options=options,
        )
        return path.read_bytes()


def _simplified(graph: bytes, path: Path) -> Any:
    """With constants folded, so that each conv has its weights at hand, and with shapes."""
    runtime, onnx = require("onnxruntime"), require("onnx")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return onnx.shape_inference.infer_shapes(onnx.load(path))


def _is_grouped(conv: Any) -> bool:
    return any(each.name == "group" and each.i > 1 for each in conv.attribute)


def _fuse_gelus(model: Any) -> list[str]:
    """ONNX Runtime no longer finds them once their inputs are quantised. Returns those inputs."""
    editor = require("onnxruntime.quantization.onnx_model").ONNXModel(model)
    require("onnxruntime.quantization.fusions").FusionGelu(editor).apply()
    editor.topological_sort()
    return [node.input[0] for node in model.graph.node if node.op_type == "Gelu"]


def _give_inputs_of_their_own(model: Any, convs: Collection[str]) -> None:
    """The library rounds a tensor for all its readers, and shortcuts must stay exact."""
    graph, helper = model.graph, require("onnx").helper
    readers = Counter(name for node in graph.node for name in node.input)
    for place, node in reversed(list(enumerate(graph.node))):
        if node.name in convs and readers[node.input[0]] > 1:
            shared, node.input[0] = node.input[0], f"{node.name}/input"
            own = node.input[0]
            graph.node.insert(place, helper.make_node("Identity", [shared], [own], own))


@contextmanager
def _library_advice_hidden() -> Iterator[None]:
    """It tells the root logger to simplify the graph first, which we have."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    root = logging.getLogger()
    handlers = root.handlers[:]
    root.addFilter(is_error)
    try:
        yield
    finally:
        root.removeFilter(is_error)
        root.handlers[:] = handlers  # Its first message adds one, which would double every log.
