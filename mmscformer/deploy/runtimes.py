"""Runs ONNX graphs on the CPU, without torch."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from ..errors import ConfigError
from ..extras import require

INPUT_NAME = "pixels"
GRAPH_FORMAT = 1  # Of the metadata: see docs/shipping.md.
Session = Callable[[np.ndarray], Sequence[np.ndarray]]


class Loaded(NamedTuple):
    run: Session
    metadata: Mapping[str, str]


def in_onnxruntime(graph: bytes, threads: int = 0) -> Loaded:
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Its threads would otherwise keep the cores busy after a call, and slow whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    return Loaded(lambda pixels: session.run(None, {INPUT_NAME: pixels}), metadata)


def in_openvino(graph: bytes, threads: int = 0) -> Loaded:
    """In float32: left to itself it uses bfloat16 where the CPU has it."""
    core = require("openvino").Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    model = core.read_model(graph)
    notes = model.get_rt_info(["framework"]).astype(dict) if model.has_rt_info("framework") else {}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    metadata = {key: value.astype(str) for key, value in notes.items()}
    return Loaded(lambda pixels: request.infer(pixels, share_inputs=True).to_tuple(), metadata)


RUNTIMES = {"onnxruntime": in_onnxruntime, "openvino": in_openvino}


def chosen_runtime(name: str | None) -> str:
    """By default, the first that is installed."""
    name = name or next(filter(find_spec, RUNTIMES), "onnxruntime")
    if name not in RUNTIMES:
        raise ConfigError(f"The runtime must be {' or '.join(RUNTIMES)}, not {name!r}.")
    return name
