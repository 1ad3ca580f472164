"""Measures a model: parameters, MACs, operators, time and memory."""

import json
import math
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from ..console import with_progress
from .runtimes import import_runtime, optimized_by_onnxruntime, shared_core

Call = Callable[[], object]
Key = TypeVar("Key")
_SAMPLE_MS = 100  # A fast call is repeated until one timing sample takes about this long.
_MAX_WARM_UP_MS = 1000  # A slower call needs no warm-up, as cold caches hardly affect it.
_WITHOUT_KERNEL = (
    *("_unsafe_view", "_local_scalar_dense", "promote_types"),
    *("empty", "empty_like", "new_empty", "new_empty_strided"),
)
_MIN_MATMUL_MS = 20  # Long enough to make the overhead of a call negligible.


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _attention_flops(
    query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: object, **__: object
) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def count_macs(run: Callable[[], object]) -> int:
    """Return the MACs of the convs, linear layers and attention in ``run``, of an unfused model."""
    # PyTorch's counter knows only the fused attention kernels for GPUs.
    cpu_attention = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
    extra = {cpu_attention: _attention_flops} if cpu_attention else {}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=extra) as counter:
        run()
    return counter.get_total_flops() // 2


class OperatorCounter(TorchDispatchMode):
    """Counts calls of PyTorch's operators, except views. On a GPU, each launches a kernel."""

    count = 0

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = operator.overloadpacket.__name__
        is_free = operator.is_view or name in _WITHOUT_KERNEL or operator.namespace == "profiler"
        self.count += not is_free
        return operator(*args, **(kwargs or {}))


def count_graph_nodes(graph: bytes, runtime_name: str) -> int:
    """Return the number of nodes in an ONNX graph, once the runtime has optimised it."""
    if runtime_name == "onnxruntime":
        return len(optimized_by_onnxruntime(graph).graph.node)
    core = shared_core(import_runtime(runtime_name))
    model = core.compile_model(core.read_model(graph), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    computed: set[str] = set()  # Nodes that only rearrange weights run once, on loading.
    for node in model.get_runtime_model().get_ordered_ops():
        sources = {value.get_node().name for value in node.input_values()}
        if sources & computed or node.get_type_name() == "Parameter":
            computed.add(node.name)
    return len(computed) - len(model.inputs) - len(model.outputs)


def time_ms(call: Call, device: torch.device, count: int = 1) -> float:
    """Return the mean time of ``count`` calls. On CUDA it is measured with device events."""
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / count
    started = time.perf_counter()
    for _ in range(count):
        call()
    return 1000 * (time.perf_counter() - started) / count


def time_interleaved(
    calls: Mapping[Key, Call], device: torch.device, rounds: int
) -> tuple[dict[Key, tuple[float, float, float]], dict[Key, Exception]]:
    """Time warmed-up calls. Return their quartiles in ms, and the errors of those that failed.

    The calls are interleaved, so that a slow period of the machine affects them all. Every sample
    starts with an untimed call, in which the previous runtime's threads stop spinning and the
    caches fill.
    """
    counts = dict.fromkeys(calls, 1)
    times: dict[Key, list[float]] = {key: [] for key in calls}
    errors: dict[Key, Exception] = {}
    for _ in with_progress(range(rounds), "Timing"):
        for key in list(times):
            try:
                if min(times[key], default=0) < _MAX_WARM_UP_MS:
                    calls[key]()
                times[key].append(time_ms(calls[key], device, counts[key]))
                counts[key] = max(1, round(_SAMPLE_MS / times[key][-1]))
            except RuntimeError as error:  # Out of memory, now that all the models are loaded.
                errors[key] = error.with_traceback(None)
                del times[key]
    return {key: _quartiles(values) for key, values in times.items()}, errors


def _quartiles(values: list[float]) -> tuple[float, float, float]:
    if len(values) == 1:
        return values[0], values[0], values[0]
    low, median, high = statistics.quantiles(values, method="inclusive")
    return low, median, high


def matrix_product(device: torch.device, dtype: torch.dtype) -> tuple[Call, int]:
    """Return a matrix product that runs the device at its peak throughput, and its MACs."""
    side = 192
    while True:
        left, right, out = (torch.rand(side, side, device=device, dtype=dtype) for _ in range(3))
        calls: list[Call] = [partial(torch.mm, left, right, out=out)]
        if device.type == "cpu" and dtype == torch.float32:
            # This uses oneDNN. torch.mm uses MKL, which reaches only half the peak on AMD CPUs.
            calls.append(partial(F.linear, left.to_mkldnn(), right.to_mkldnn()))
        times = [min(time_ms(call, device) for _ in range(3)) for call in calls]
        if min(times) > _MIN_MATMUL_MS:
            return calls[times.index(min(times))], side**3
        side *= 2


def peak_memory_mb(call: Call, device: torch.device) -> float:
    """Return the peak memory that PyTorch allocates during a call, above what it already had."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Silences the profiler's own log.
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        call()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        trace = json.loads(path.read_text())
    events = [event for event in trace["traceEvents"] if event["name"] == "[memory]"]
    allocated = peak = 0
    for event in sorted(events, key=lambda event: event["ts"]):
        allocated += event["args"]["Bytes"]
        peak = max(peak, allocated)
    return peak / 1e6


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{next(iter(names), platform.machine())}, {torch.get_num_threads()} threads"
