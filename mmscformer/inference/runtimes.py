"""Runs ONNX graphs, without torch."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import NO_MIXED_PRECISION, ConfigError
from ..extras import require
from ..streams import Pool

INPUT_NAME = "pixels"
GRAPH_FORMAT = 1  # The version of the metadata: see docs/shipping.md.
_CUDA_PROVIDER = "CUDAExecutionProvider"
_TELEMETRY = "openvino_telemetry"
Session = Callable[[np.ndarray], Sequence[np.ndarray]]


class LoadedGraph(NamedTuple):
    run: Session
    metadata: Mapping[str, str]


def import_runtime(name: str) -> Any:
    """Import a runtime without its telemetry, which would send its maker a usage report."""
    if name == "onnxruntime":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        runtime = require(name)
        runtime.disable_telemetry_events()  # For older versions, or one that is imported already.
        return runtime
    if _TELEMETRY in sys.modules:
        return require(name)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return require(name)
    finally:
        sys.modules.pop(_TELEMETRY, None)


def load_in_onnxruntime(
    graph: bytes,
    threads: int = 0,
    streams: int = 1,
    amp: bool = False,
    output_name: str = "",
    device: str = "cpu",
) -> LoadedGraph:
    """Load a graph for ``streams`` concurrent callers, which share ``threads``.

    With 0 threads, the runtime chooses the number. If the graph has an output called
    ``output_name``, only that one is returned.
    """
    if amp:
        raise ConfigError(
            "ONNX Runtime has no bfloat16 for CPUs. For --amp, give --runtime openvino."
        )
    runtime = import_runtime("onnxruntime")
    options = runtime.SessionOptions()
    # The calling threads compute too, alongside the session's single thread pool.
    options.intra_op_num_threads = threads - streams + 1 if threads else 0
    options.log_severity_level = 3
    # Its threads would otherwise keep the cores busy after a call, and slow whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    kind, _, index = device.partition(":")
    if kind == "cuda" and _CUDA_PROVIDER in runtime.get_available_providers():
        if hasattr(runtime, "preload_dlls"):  # It finds the CUDA libraries that pip installed.
            runtime.preload_dlls()
        # By default, cuDNN would try every algorithm for each new image size.
        settings = {"device_id": index or "0", "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, (_CUDA_PROVIDER, settings))
    session = runtime.InferenceSession(graph, options, providers)
    if device != "cpu" and _CUDA_PROVIDER not in session.get_providers():  # It falls back silently.
        raise ConfigError(
            f"ONNX Runtime cannot use {device} here. For CUDA, replace onnxruntime with the "
            "onnxruntime-gpu that fits your CUDA version. Otherwise give the checkpoint."
        )
    metadata = session.get_modelmeta().custom_metadata_map
    wanted = [output.name for output in session.get_outputs() if output.name == output_name] or None
    return LoadedGraph(lambda pixels: session.run(wanted, {INPUT_NAME: pixels}), metadata)


def optimized_by_onnxruntime(graph: bytes, level: str = "ORT_ENABLE_ALL") -> Any:
    """Return the ONNX model as ONNX Runtime rewrites it for the CPU."""
    runtime = import_runtime("onnxruntime")
    with tempfile.TemporaryDirectory() as folder:
        options = runtime.SessionOptions()
        options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
        options.optimized_model_filepath = path = str(Path(folder, "graph.onnx"))
        options.log_severity_level = 3
        runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        return require("onnx").load(path)


def load_in_openvino(
    graph: bytes,
    threads: int = 0,
    streams: int = 1,
    amp: bool = False,
    output_name: str = "",
    device: str = "cpu",
) -> LoadedGraph:
    """Like ``load_in_onnxruntime``. It uses bfloat16 only with ``amp``, not by default."""
    if device != "cpu":
        raise ConfigError(f"We run OpenVINO on the CPU. For {device}, give --runtime onnxruntime.")
    core = shared_core(import_runtime("openvino"))
    if amp and not _has_bfloat16(core):
        raise ConfigError(NO_MIXED_PRECISION)
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if amp else "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": str(streams),
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    model = core.read_model(graph)
    metadata = {}
    if model.has_rt_info("framework"):
        metadata = model.get_rt_info(["framework"]).astype(dict)
    others = [result for result in model.get_results() if output_name not in result.output(0).names]
    if len(others) < len(model.outputs):  # Nodes that feed only these outputs are then skipped.
        for result in others:
            model.remove_result(result)
    compiled = core.compile_model(model, "CPU", settings)
    requests = Pool(compiled.create_infer_request() for _ in range(streams))

    def run(pixels: np.ndarray) -> Sequence[np.ndarray]:
        with requests.acquire() as request:
            return request.infer(pixels, share_inputs=True).to_tuple()

    return LoadedGraph(run, {key: value.astype(str) for key, value in metadata.items()})


@cache
def shared_core(openvino: Any) -> Any:
    """Keep one Core alive. After one is destroyed, a signal such as Ctrl-C can crash Python."""
    # OpenVINO sets itself up for NumPy at the first array, and deadlocks if two threads do that.
    openvino.Tensor(np.zeros(1, np.float32), shared_memory=True)
    return openvino.Core()


def _has_bfloat16(core: Any) -> bool:
    return "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


RUNTIMES = {"onnxruntime": load_in_onnxruntime, "openvino": load_in_openvino}


def installed_runtimes() -> list[str]:
    return list(filter(find_spec, RUNTIMES))


def choose_runtime(name: str | None, amp: bool = False) -> str:
    """Validate ``name``. The default is OpenVINO for ``amp``, else the first installed runtime."""
    name = name or ("openvino" if amp else next(iter(installed_runtimes()), "onnxruntime"))
    if name not in RUNTIMES:
        raise ConfigError(f"The runtime must be {' or '.join(RUNTIMES)}, not {name!r}.")
    return name
