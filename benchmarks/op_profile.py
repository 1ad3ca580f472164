"""Profiles backbones in ONNX Runtime, by kind of operator.

    python benchmarks/op_profile.py scformer_m fastvit_sa12 --size 512

The models are prepared as `mmscformer benchmark` prepares them, and their runs are interleaved. A
cell gives the sum of its nodes' median times in ms, and the number of nodes in brackets.
"""

import argparse
import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import onnxruntime
import torch

from mmscformer.experiments.benchmark_models import build_timed_model
from mmscformer.inference.onnx_export import to_onnx
from mmscformer.inference.runtimes import INPUT_NAME
from mmscformer.text import format_table

KINDS = ("1x1 conv", "other dense conv", "grouped conv", "GELU", "matrix product", "the rest")


def kind_of(node: dict[str, Any]) -> str:
    operator = node["op_name"]
    if operator.endswith("Conv"):
        (image,), (weight,) = (shapes.values() for shapes in node["input_type_shape"][:2])
        if 2 * weight[1] <= image[1]:
            return "grouped conv"
        return "1x1 conv" if weight[2:] == [1, 1] else "other dense conv"
    if "Gelu" in operator:
        return "GELU"
    return "matrix product" if "MatMul" in operator or "Gemm" in operator else "the rest"


def profiled_session(name: str, images: torch.Tensor, folder: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, name))
    graph = to_onnx(build_timed_model(name, None, None).optimised(), images)
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def cells(session: Any) -> list[str]:
    times = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event.get("cat") == "Node":
            times[kind_of(event["args"]), event["name"]].append(event["dur"] / 1000)
    counts = Counter(kind for kind, _ in times)
    sums = [sum(median(v) for (k, _), v in times.items() if k == kind) for kind in KINDS]
    row = [f"{total:.1f} ({counts[kind]})" for kind, total in zip(KINDS, sums, strict=True)]
    return [*row, f"{sum(sums):.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    images = torch.randn(1, 3, args.size, args.size)
    with tempfile.TemporaryDirectory() as folder:
        sessions = {name: profiled_session(name, images, folder) for name in args.models}
        for _ in range(args.rounds):
            for session in sessions.values():
                session.run(None, {INPUT_NAME: images.numpy()})
        rows = [[name, *cells(session)] for name, session in sessions.items()]
    print(format_table(["model", *KINDS, "total"], rows))


if __name__ == "__main__":
    main()
