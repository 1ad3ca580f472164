"""Traces a module to ONNX, replacing the layers that ONNX cannot express, or runs slowly."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.fuse import IN_PLACE_LAYERS
from ..backbones.scformer import PooledDescriptors, SpatialCoordinationAttention
from ..extras import require
from .runtimes import INPUT_NAME, Session, load_in_onnxruntime, load_in_openvino

_OPSET = 17  # The first opset with LayerNorm. The runtimes recognise GELU in its erf form.


class _AdaptivePool(nn.Module):
    """AdaptiveAvgPool2d as two matrix products: ONNX has no such pool for dynamic sizes."""

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        self.size = (size, size) if isinstance(size, int) else tuple(size)

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (self._pooling_matrix(n, x.shape[2 + i]) for i, n in enumerate(self.size))
        return rows @ x @ columns.T

    @staticmethod
    def _pooling_matrix(bins: int, length: int) -> Tensor:
        positions = torch.arange(length) * bins
        starts = torch.arange(bins)[:, None] * length
        inside = ((positions + bins > starts) & (positions < starts + length)).float()
        return inside / inside.sum(1, keepdim=True)


class _CeilModeAvgPool(torch.autograd.Function):
    """Average pooling that keeps the windows which reach past the edge of the feature map."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: list[int]) -> Tensor:
        return F.avg_pool2d(x, size, ceil_mode=True)

    @staticmethod
    def symbolic(graph: Any, x: Any, size: list[int]) -> Any:
        pads = [0, 0, *(side - 1 for side in size)]
        return graph.op("AveragePool", x, kernel_shape_i=size, strides_i=size, pads_i=pads)


def _pool_any_size(x: Tensor, window: list[int]) -> Tensor:
    """Apply SCA's pool, whose window shrinks on small inputs, without branching on their size."""
    if max(window) == 1:
        return x
    rows, columns = ((torch.as_tensor(x.shape[2 + i]) // window[i]).clamp(min=1) for i in (0, 1))
    return _CeilModeAvgPool.apply(x, window)[:, :, :rows, :columns]


def _attend_channels_last(attention: Tensor, value: Tensor) -> Tensor:
    """SCA's ``attend`` in the layout of OpenVINO's convs, which saves it two slow reorderings."""
    pixels = value.permute(0, 2, 3, 1)
    heads = pixels.reshape(pixels.shape[0], -1, *attention.shape[1:3]).transpose(1, 2)
    attended = (heads @ attention.transpose(2, 3)).transpose(1, 2)
    return attended.reshape(pixels.shape).permute(0, 3, 1, 2)


def _make_traceable(parent: nn.Module) -> None:
    if isinstance(parent, IN_PLACE_LAYERS):  # A runtime plans its own memory.
        parent.inplace = False
    if isinstance(parent, SpatialCoordinationAttention):
        parent.attend = _attend_channels_last  # type: ignore[method-assign]
    for name, child in parent.named_children():
        if isinstance(child, nn.AdaptiveAvgPool2d) and child.output_size not in (1, (1, 1)):
            setattr(parent, name, _AdaptivePool(child.output_size))  # type: ignore[arg-type]
        _make_traceable(child)
    if hasattr(parent, "channels_last"):  # ONNX has one layout, so any other would add transposes.
        parent.channels_last = False  # type: ignore[assignment]


def to_onnx(
    module: nn.Module, example: Tensor, outputs: Sequence[str] | None = None, dynamic: bool = False
) -> bytes:
    """Trace ``module`` and return the serialised graph. This modifies the module.

    With ``dynamic``, the graph takes any batch size, height and width. A detector sets the
    attribute ``outputs_detections``: it takes one image, and its outputs have one row per object.
    """
    require("onnx")
    _make_traceable(module)
    module.to(memory_format=torch.contiguous_format)
    is_detector = any(getattr(layer, "outputs_detections", False) for layer in module.modules())
    axes: dict[str, dict[int, str]] = {INPUT_NAME: {}}
    if dynamic:
        axes[INPUT_NAME] = {2: "height", 3: "width"} | ({} if is_detector else {0: "batch"})
        for layer in module.modules():
            if isinstance(layer, PooledDescriptors):
                layer.pool = _pool_any_size  # type: ignore[method-assign]
    buffer = io.BytesIO()
    # The tracing exporter takes seconds where the newer one takes minutes, and torch 2.1 has it.
    tracer = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # The tracer warns of baked-in sizes; `export` tests that.
        if is_detector:
            axes |= {name: {0: "objects"} for name in outputs or ()}
        elif dynamic and outputs:
            for name, output in zip(outputs, module(example), strict=True):
                sides = {output.ndim - 2: f"{name}_height", output.ndim - 1: f"{name}_width"}
                axes[name] = {0: "batch", **(sides if output.ndim > 2 else {})}
        torch.onnx.export(
            module.eval(),
            (example,),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT_NAME],
            output_names=outputs,
            dynamic_axes=axes if dynamic or is_detector else None,
            opset_version=_OPSET,
            **tracer,  # type: ignore[arg-type]
        )
    return buffer.getvalue()


def onnxruntime_session(graph: bytes) -> Session:
    """Load a graph in ONNX Runtime on the CPU, with as many threads as PyTorch uses."""
    return load_in_onnxruntime(graph, torch.get_num_threads()).run


def openvino_session(graph: bytes) -> Session:
    """Load a graph in OpenVINO on the CPU in float32, with as many threads as PyTorch uses."""
    return load_in_openvino(graph, torch.get_num_threads()).run
