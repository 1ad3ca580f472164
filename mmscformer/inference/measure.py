"""Measures a model: parameters, MACs, time and memory."""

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
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ..console import with_progress

Call = Callable[[], object]
Key = TypeVar("Key")
_TURN_MS = 100  # A quick model is called several times in its turn.
_SETTLING_MS = 1000  # What the turn before left in the caches does not count in a longer call.
_MATRIX_MS = 20  # Long enough for the cost of a call not to count.


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _attention_flops(
    query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: object, **__: object
) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def count_macs(run: Callable[[], object]) -> int:
    """Of the convs, linear layers and attention products that ``run`` calls, unfused."""
    # PyTorch's counter knows the fused attention of GPUs only.
    cpu_attention = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
    extra = {cpu_attention: _attention_flops} if cpu_attention else {}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=extra) as counter:
        run()
    return counter.get_total_flops() // 2


def time_ms(call: Call, device: torch.device, count: int = 1) -> float:
    """The mean time of a call. On CUDA the device's own clock is read."""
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
    """Each warmed-up call's quartiles in ms, or its error.

    The calls take turns, so that a slow spell of the machine hits them all. A turn opens with an
    untimed call, in which the last runtime's threads stop spinning and the caches fill.
    """
    counts = dict.fromkeys(calls, 1)
    times: dict[Key, list[float]] = {key: [] for key in calls}
    errors: dict[Key, Exception] = {}
    for _ in with_progress(range(rounds), "Timing"):
        for key in list(times):
            try:
                if min(times[key], default=0) < _SETTLING_MS:
                    calls[key]()
                times[key].append(time_ms(calls[key], device, counts[key]))
                counts[key] = max(1, round(_TURN_MS / times[key][-1]))
            except RuntimeError as error:  # Out of memory, now that all the models are loaded.
                errors[key] = error.with_traceback(None)
                del times[key]
    return {key: _quartiles(values) for key, values in times.items()}, errors


def _quartiles(values: list[float]) -> tuple[float, float, float]:
    low, median, high = statistics.quantiles(
        values * 2 if len(values) < 2 else values, method="inclusive"
    )
    return low, median, high


def matrix_product(device: torch.device, dtype: torch.dtype) -> tuple[Call, int]:
    """A call that runs the device at its peak, and its MACs."""
    side = 192
    while True:
        left, right, out = (torch.rand(side, side, device=device, dtype=dtype) for _ in range(3))
        calls: list[Call] = [partial(torch.mm, left, right, out=out)]
        if device.type == "cpu" and dtype == torch.float32:
            # Through oneDNN. On AMD's CPUs the MKL of torch.mm reaches half of the peak.
            calls.append(partial(F.linear, left.to_mkldnn(), right.to_mkldnn()))
        times = [min(time_ms(call, device) for _ in range(3)) for call in calls]
        if min(times) > _MATRIX_MS:
            return calls[times.index(min(times))], side**3
        side *= 2


def peak_memory_mb(call: Call, device: torch.device) -> float:
    """The most that PyTorch allocates during a call, over what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler reports on itself.
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        call()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
        events = [
            e for e in json.loads(trace.read_text())["traceEvents"] if e["name"] == "[memory]"
        ]
    held = peak = 0
    for event in sorted(events, key=lambda event: event["ts"]):
        held += event["args"]["Bytes"]
        peak = max(peak, held)
    return peak / 1e6


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{next(iter(names), platform.machine())}, {torch.get_num_threads()} threads"
