"""Quantises a graph's convolutions to int8, in the form that the chosen runtime runs fastest."""

import logging
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..extras import require
from .runtimes import INPUT_NAME, import_runtime, optimized_by_onnxruntime

# Parts of node names. These convs are cheap and the most sensitive to quantisation: the stems,
# SCA's descriptors, and the layers that give the predictions.
_KEPT_IN_FLOAT = (
    "/stem/",
    "/patch_embed/",
    "/descriptors/",
    "/conv_seg",
    "/rpn_cls",
    "/rpn_reg",
    "/conv_logits",
    *("/retina_", "/conv_cls", "/conv_reg", "/conv_centerness", "/atss_", "/gfl_", "/rtm_"),
    "/multi_level_conv_",
)
_GELU_MIN_INPUT = -3.5  # GELU is within 0.001 of 0 below this, so the range can be clipped there.


class _CalibrationReader:
    def __init__(self, inputs: Iterator[np.ndarray]) -> None:
        self.inputs = inputs

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({INPUT_NAME: pixels} for pixels in self.inputs), None)


def quantize(graph: bytes, inputs: Iterator[np.ndarray], runtime: str) -> bytes:
    """Return the graph with static QDQ quantisation.

    Weights are quantised per channel, and activations by their mean range over ``inputs``.
    """
    import_runtime("onnxruntime")
    quantization = require("onnxruntime.quantization")
    options: dict[str, Any] = {"CalibMovingAverage": True}
    with tempfile.TemporaryDirectory() as folder, _hide_quantizer_warnings():
        path = Path(folder, "graph.onnx")
        # Folding constants makes every conv's weights initialisers.
        folded = optimized_by_onnxruntime(graph, "ORT_ENABLE_BASIC")
        model = require("onnx").shape_inference.infer_shapes(folded)
        convs = [
            node
            for node in model.graph.node
            if node.op_type == "Conv" and not any(part in node.name for part in _KEPT_IN_FLOAT)
        ]
        if runtime == "openvino":
            # OpenVINO's kernels can output floats, and then fuse the GELU and the residual add.
            options["OpTypesToExcludeOutputQuantization"] = ["Conv"]
        else:
            # ONNX Runtime's kernels quantise their outputs too. In depthwise convs that loses
            # accuracy and gains no speed.
            convs = [conv for conv in convs if not _is_grouped(conv)]
            outputs = {conv.output[0] for conv in convs}
            options["TensorQuantOverrides"] = {
                name: [{"rmin": np.float32(_GELU_MIN_INPUT)}]
                for name in _fuse_gelus(model)
                if name in outputs
            }
        names = [conv.name for conv in convs]
        _separate_shared_inputs(model, names)
        require("onnx").save(model, path)
        quantization.quantize_static(
            path,
            path,
            _CalibrationReader(inputs),
            op_types_to_quantize=["Conv"],
            nodes_to_quantize=names,
            per_channel=True,
            reduce_range=True,  # Otherwise the sums overflow on a CPU without VNNI.
            activation_type=quantization.QuantType.QUInt8,
            extra_options=options,
        )
        return path.read_bytes()


def _is_grouped(conv: Any) -> bool:
    return any(attribute.name == "group" and attribute.i > 1 for attribute in conv.attribute)


def _fuse_gelus(model: Any) -> list[str]:
    """Fuse the GELUs and return their inputs. ONNX Runtime cannot fuse them after quantisation."""
    editor = require("onnxruntime.quantization.onnx_model").ONNXModel(model)
    require("onnxruntime.quantization.fusions").FusionGelu(editor).apply()
    editor.topological_sort()
    return [node.input[0] for node in model.graph.node if node.op_type == "Gelu"]


def _separate_shared_inputs(model: Any, convs: Collection[str]) -> None:
    """Give every conv its own copy of a shared input, so that residuals stay in float.

    The quantiser would otherwise quantise the tensor for all of its consumers.
    """
    helper = require("onnx").helper
    nodes = model.graph.node
    consumers = Counter(name for node in nodes for name in node.input)
    for index, node in reversed(list(enumerate(nodes))):
        if node.name in convs and consumers[node.input[0]] > 1:
            shared = node.input[0]
            node.input[0] = private = f"{node.name}/input"
            nodes.insert(index, helper.make_node("Identity", [shared], [private], private))


@contextmanager
def _hide_quantizer_warnings() -> Iterator[None]:
    """Hide the quantiser's advice to simplify the graph first, which we have already done."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    root = logging.getLogger()
    handlers = root.handlers[:]
    root.addFilter(is_error)
    try:
        yield
    finally:
        root.removeFilter(is_error)
        root.handlers[:] = handlers  # Its first message adds a handler that duplicates all logs.
