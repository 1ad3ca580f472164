"""Runs ONNX graphs on the CPU, without torch."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from ..errors import NO_MIXED_PRECISION, ConfigError
from ..extras import require
from .streams import Pool

INPUT_NAME = "pixels"
GRAPH_FORMAT = 1  # Of the metadata: see docs/shipping.md.
_TELEMETRY = "openvino_telemetry"
Session = Callable[[np.ndarray], Sequence[np.ndarray]]


class Loaded(NamedTuple):
    run: Session
    metadata: Mapping[str, str]


def import_runtime(name: str) -> Any:
    """Importing OpenVINO sends Intel a usage report, unless its telemetry package is missing."""
    if name != "openvino" or _TELEMETRY in sys.modules:
        return require(name)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return require(name)
    finally:
        sys.modules.pop(_TELEMETRY, None)


def in_onnxruntime(
    graph: bytes, threads: int = 0, streams: int = 1, amp: bool = False, only: str = ""
) -> Loaded:
    """``threads`` are shared between ``streams`` callers at once. 0 is the runtime's own choice.

    If the graph has an output named ``only``, no other is returned.
    """
    if amp:
        raise ConfigError(
            "ONNX Runtime has no bfloat16 for CPUs. For --amp, give --runtime openvino."
        )
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    # Each caller works too, beside the session's one pool.
    options.intra_op_num_threads = threads and threads - streams + 1
    options.log_severity_level = 3
    # Its threads would otherwise keep the cores busy after a call, and slow whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    wanted = [output.name for output in session.get_outputs() if output.name == only] or None
    return Loaded(lambda pixels: session.run(wanted, {INPUT_NAME: pixels}), metadata)


def in_openvino(
    graph: bytes, threads: int = 0, streams: int = 1, amp: bool = False, only: str = ""
) -> Loaded:
    """In float32 unless asked: left to itself it uses bfloat16 where the CPU has it."""
    core = _lasting_core(import_runtime("openvino"))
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
    notes = model.get_rt_info(["framework"]).astype(dict) if model.has_rt_info("framework") else {}
    others = [each for each in model.get_results() if only not in each.output(0).names]
    if len(others) < len(model.outputs):  # What leads only to them is then not computed.
        for result in others:
            model.remove_result(result)
    compiled = core.compile_model(model, "CPU", settings)
    requests = Pool(compiled.create_infer_request() for _ in range(streams))

    def run(pixels: np.ndarray) -> Sequence[np.ndarray]:
        with requests.borrowed() as request:
            return request.infer(pixels, share_inputs=True).to_tuple()

    return Loaded(run, {key: value.astype(str) for key, value in notes.items()})


@cache
def _lasting_core(openvino: Any) -> Any:
    """Once cores have come and gone, the process's next signal, such as Ctrl-C, can crash it."""
    return openvino.Core()


def _has_bfloat16(core: Any) -> bool:
    return "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


RUNTIMES = {"onnxruntime": in_onnxruntime, "openvino": in_openvino}


def installed_runtimes() -> list[str]:
    return list(filter(find_spec, RUNTIMES))


def choose_runtime(name: str | None, amp: bool = False) -> str:
    """By default, the first that is installed; for ``amp``, the only one that has it."""
    name = name or ("openvino" if amp else next(iter(installed_runtimes()), "onnxruntime"))
    if name not in RUNTIMES:
        raise ConfigError(f"The runtime must be {' or '.join(RUNTIMES)}, not {name!r}.")
    return name
