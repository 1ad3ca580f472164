"""Prints the first table of docs/speed.md: each job's cost over that of its peer in the same run.

    python benchmarks/speed_table.py data/coco OUT_DIR --detector mine.py BEST SMALL.jpg LARGE.jpg

Every job runs in new processes, from the command line and from a plain Python script where both
exist. The command line asks for huge memory pages, and a script does not. Finished parts are kept
in OUT_DIR, so it can resume. Run nothing else beside it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from mmengine.hub import get_config
from read_coco import seconds_to_read
from step_calls import count_calls
from training_memory import training_gibibytes

import mmscformer

MAIN_JOB = "maskrcnn_scformer_l_1x_coco"
STOCK_JOB = "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
PEERS = {
    "scformer_s": ["swiftformer_s", "fastvit_t12"],
    "scformer_m": ["poolformer_s12", "fastvit_sa12", "swiftformer_l1"],
    "scformer_l": ["poolformer_s36", "fastvit_sa36"],
}
SIDES = [224, 512]
COCO_SIZES = [(5_000, 36_000), (118_000, 860_000)]  # Images and objects.
COMMAND = str(Path(sys.executable).with_name("mmscformer"))
Rows = dict[str, list[float]]  # By title, the ratios on a small and on a large input.


def run_benchmark(is_command: bool, models: list[str], **options: Any) -> list[dict[str, Any]]:
    """Return the rows of ``mmscformer.benchmark``, from a new process."""
    with tempfile.TemporaryDirectory() as folder:
        if is_command:
            command = [
                COMMAND,
                "benchmark",
                *models,
                "--out-dir",
                folder,
                "--size",
                *map(str, SIDES),
            ]
            command += ["--runtime", *options["runtimes"], "--rounds", str(options["rounds"])]
            command += ["--train", "--batch", "2"] if options.get("train") else []
        else:
            options |= dict(sizes=SIDES, batches=[2 if options.get("train") else 1], out_dir=folder)
            code = f"import mmscformer; mmscformer.benchmark({models}, **{options})"
            command = [sys.executable, "-c", code]
        subprocess.run(command, check=True, capture_output=True)
        return json.loads(Path(folder, "benchmark.json").read_text())["rows"]


def over_best(rows: list[dict[str, Any]], name: str, peers: list[str], key: str) -> list[float]:
    """Return, for each size, a model's figure over the lowest of its peers'."""
    ratios = []
    for side in SIDES:
        values = {row["model"]: row[key] for row in rows if row["size"] == [side, side]}
        ratios.append(values[name] / min(values[peer] for peer in peers))
    return ratios


def latency(name: str, is_command: bool) -> Rows:
    runtimes = ["eager", "openvino"] if is_command else ["eager"]
    rows = run_benchmark(is_command, [name, *PEERS[name]], runtimes=runtimes, rounds=7)
    interface = "command" if is_command else "Python"
    ratios = {}
    for runtime in runtimes:
        of_runtime = [row for row in rows if row["runtime"] == runtime]
        title = f"{name} in {runtime}, {interface}"
        ratios[title] = over_best(of_runtime, name, PEERS[name], "latency_ms")
    return ratios


def training(name: str, is_command: bool) -> Rows:
    peers = PEERS[name][:2]
    rows = run_benchmark(is_command, [name, *peers], runtimes=["eager"], rounds=5, train=True)
    interface = "command" if is_command else "Python"
    ratios = {}
    for peer in peers:
        for word, key in (("time", "training_ms"), ("memory", "training_memory_mb")):
            ratios[f"{name} training {word} over {peer}, {interface}"] = over_best(
                rows, name, [peer], key
            )
    return ratios


def main_job(coco: str) -> Rows:
    ours, stock = (mmscformer.load_config(cfg) for cfg in (MAIN_JOB, get_config(STOCK_JOB)))
    calls = [count_calls(name, coco).in_step.count for name in (MAIN_JOB, STOCK_JOB)]
    return {
        "main job's memory": [training_gibibytes(ours) / training_gibibytes(stock)],
        f"main job's operator calls, {calls[0]:,} over {calls[1]:,}": [calls[0] / calls[1]],
    }


def reading(coco: str) -> Rows:
    seconds = [seconds_to_read(Path(coco), *size) for size in COCO_SIZES]
    return {
        "reading COCO, first time": [first / stock for stock, first, _ in seconds],
        "reading COCO, later": [later / stock for stock, _, later in seconds],
    }


def first_result(config: str, checkpoint: str, *images: str) -> Rows:
    """Time whole processes that predict on one image. The peer is mmdet's DetInferencer."""
    ratios: Rows = {}
    with tempfile.TemporaryDirectory() as folder:
        graph = str(Path(folder, "model.onnx"))
        mmscformer.export(checkpoint, graph)
        for image in images:
            stock = (
                "import mmscformer; from mmdet.apis import DetInferencer; "
                f"DetInferencer({config!r}, {checkpoint!r}, device='cpu')({image!r})"
            )
            script = f"import mmscformer; mmscformer.Predictor({checkpoint!r})({image!r})"
            commands = {
                "stock": [sys.executable, "-c", stock],
                "checkpoint, command": [COMMAND, "predict", checkpoint, image, "--out-dir", folder],
                "checkpoint, Python": [sys.executable, "-c", script],
                "ONNX, command": [COMMAND, "predict", graph, image, "--out-dir", folder],
                "imports alone": [sys.executable, "-c", "import torchvision, mmengine.model"],
            }
            rounds = [{name: seconds_of(c) for name, c in commands.items()} for _ in range(3)]
            times = {name: median(seconds[name] for seconds in rounds) for name in commands}
            print(f"{image}: {times}", file=sys.stderr)
            for name in list(commands)[1:]:
                ratios.setdefault(f"first result, {name}", []).append(times[name] / times["stock"])
    return ratios


def seconds_of(command: list[str]) -> float:
    started = time.perf_counter()
    # DetInferencer cannot read a checkpoint's metadata otherwise.
    environment = {**os.environ, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    subprocess.run(command, check=True, capture_output=True, env=environment)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", help="a folder with COCO, or a sample of it")
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--detector", nargs=4, metavar=("CONFIG", "CHECKPOINT", "SMALL", "LARGE"))
    args = parser.parse_args()
    parts: dict[str, Callable[[], Rows]] = {"reading": partial(reading, args.coco)}
    for job, names in ((latency, list(PEERS)), (training, ["scformer_m", "scformer_l"])):
        for name in names:
            for is_command in (True, False):
                parts[f"{job.__name__}_{name}_{is_command}"] = partial(job, name, is_command)
    parts["main_job"] = partial(main_job, args.coco)
    if args.detector:
        parts["first_result"] = partial(first_result, *args.detector)
    args.out_dir.mkdir(parents=True, exist_ok=True)
    print("| Job | Small | Large |\n|---|---|---|")
    for name, measure in parts.items():
        file = args.out_dir / f"{name}.json"
        if not file.exists():
            file.write_text(json.dumps(measure()))
        for title, ratios in json.loads(file.read_text()).items():
            cells = [""] * (2 - len(ratios)) + [f"{ratio:.2f}" for ratio in ratios]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
