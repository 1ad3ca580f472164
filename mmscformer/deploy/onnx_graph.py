"""Writes a module as ONNX, and runs ONNX in the runtimes."""

import io
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..extras import require

INPUT_NAME = "pixels"
_OPSET = 17  # The first with LayerNorm. The runtimes find GELU in its erf form.
Session = Callable[[np.ndarray], Sequence[np.ndarray]]


class _AdaptivePool(nn.Module):
    """AdaptiveAvgPool2d as two matrix products: ONNX has no such pool for a free input size."""

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        self.size = (size, size) if isinstance(size, int) else tuple(size)

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (self._averager(n, x.shape[2 + i]) for i, n in enumerate(self.size))
        return rows @ x @ columns.T

    @staticmethod
    def _averager(bins: int, length: int) -> Tensor:
        places, starts = torch.arange(length) * bins, torch.arange(bins)[:, None] * length
        inside = ((places + bins > starts) & (places < starts + length)).float()
        return inside / inside.sum(1, keepdim=True)


def _make_traceable(parent: nn.Module) -> None:
    for name, child in parent.named_children():
        if isinstance(child, nn.AdaptiveAvgPool2d) and child.output_size not in (1, (1, 1)):
            setattr(parent, name, _AdaptivePool(child.output_size))  # type: ignore[arg-type]
        _make_traceable(child)
    if hasattr(parent, "memory_format"):  # ONNX knows one layout, and would get transposes.
        parent.memory_format = torch.contiguous_format  # type: ignore[assignment]


def to_onnx(
    module: nn.Module, example: Tensor, outputs: Sequence[str] | None = None, dynamic: bool = False
) -> bytes:
    """Trace ``module``, which is changed. ``dynamic`` frees the batch, height and width."""
    require("onnx")
    _make_traceable(module)
    module.to(memory_format=torch.contiguous_format)
    axes = {INPUT_NAME: {0: "batch", 2: "height", 3: "width"}}
    buffer = io.BytesIO()
    # The tracing exporter takes seconds where the newer one takes minutes, and torch 2.1 has it.
    tracer = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # What they fear, `export` checks at other sizes.
        if dynamic and outputs:
            for name, output in zip(outputs, module(example), strict=True):
                sides = {output.ndim - 2: f"{name}_height", output.ndim - 1: f"{name}_width"}
                axes[name] = {0: "batch", **(sides if output.ndim > 2 else {})}
        torch.onnx.export(
            module.eval(),
            (example,),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT_NAME],
            output_names=outputs,
            dynamic_axes=axes if dynamic else None,
            opset_version=_OPSET,
            **tracer,  # type: ignore[arg-type]
        )
    return buffer.getvalue()


def onnxruntime_session(graph: bytes) -> Session:
    """On the CPU, with as many threads as PyTorch uses."""
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Its threads would otherwise keep the cores busy after a call, and slow whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {INPUT_NAME: pixels})


def openvino_session(graph: bytes) -> Session:
    """The same, in float32: left to itself it uses bfloat16 where the CPU has it."""
    core = require("openvino").Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(core.read_model(graph), "CPU", settings).create_infer_request()
    return lambda pixels: request.infer(pixels, share_inputs=True).to_tuple()
