"""The ``benchmark`` command: measures the latency, training time and memory of models."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..console import with_progress
from ..data.drawing import check_overwrite_images
from ..device import checked_device
from ..engine.compile import check_compiler
from ..errors import ConfigError, MissingDependencyError
from ..fileio import PathLike, check_overwrite, expands_home, json_matching, output_file, write_json
from ..inference.measure import (
    Call,
    OperatorCounter,
    count_graph_nodes,
    describe_device,
    matrix_product,
    peak_memory_mb,
    time_interleaved,
)
from ..inference.opening import is_config, is_timm_model
from ..inference.runtimes import RUNTIMES
from .benchmark_models import PAPER_PEERS, Setting, TimedBackbone, build_timed_model
from .benchmark_report import BenchmarkReport, Row

DTYPES = ("float32", "float16", "bfloat16")
TRAINING_RUNTIMES = ("plain", "eager", "compile")
CPU_RUNTIMES = (*TRAINING_RUNTIMES, "onnxruntime", "openvino")
CUDA_RUNTIMES = (*TRAINING_RUNTIMES, "cuda-graphs", "compile-graphs")
_DEFAULT_SIDE = 512


@expands_home
def benchmark(
    models: str | Sequence[str] = (),
    *,
    peers: bool = False,
    sizes: Sequence[int | tuple[int, int]] = (),
    batches: Sequence[int] = (),
    dtypes: Sequence[str] = (),
    runtimes: Sequence[str] = (),
    device: str | None = None,
    train: bool = False,
    with_cp: bool = False,
    rounds: int = 15,
    checkpoint: PathLike | None = None,
    out_dir: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> BenchmarkReport:
    """Time models, interleaved, at every combination of settings. docs/speed.md has the method.

    On CUDA, without ``models`` or ``train``, the defaults add a batch of 32, float16 and
    cuda-graphs, which gives the paper's latency column.

    Args:
        models: Backbones such as scformer_m, timm models and configs. By default every SCFormer,
            with its peers.
        peers: Add the models that the paper compares each variant with.
        sizes: Side lengths, or (height, width). By default the paper's size for each variant,
            and 512 for other models.
        batches: The batch sizes, by default 1.
        dtypes: float32 (the default), float16, bfloat16.
        runtimes: eager (the default), plain, compile; on a CPU onnxruntime and openvino; on CUDA
            cuda-graphs and compile-graphs.
        device: By default a GPU if there is one, else the CPU.
        train: Also time a training step.
        with_cp: Use gradient checkpointing in the training step.
        rounds: How many times each model is measured.
        checkpoint: Weights for the config, of which there must be exactly one. Without weights,
            an R-CNN detector is made to return its maximum number of detections.
        out_dir: The folder for benchmark.json and benchmark.png.
        cfg_options: Overrides for the config, by dotted key.
    """
    names = [models] if isinstance(models, str) else list(models or PAPER_PEERS)
    target = checked_device(device)
    is_paper_column = target.type == "cuda" and not models and not train
    batches = batches or ((1, 32) if is_paper_column else (1,))
    dtypes = dtypes or (("float32", "float16") if is_paper_column else ("float32",))
    runtimes = runtimes or (("eager", "cuda-graphs") if is_paper_column else ("eager",))
    _check_arguments(target, dtypes, runtimes, rounds, train, with_cp)
    is_whole = is_config if checkpoint else lambda name: not is_timm_model(name)
    if (checkpoint or cfg_options) and sum(map(is_whole, names)) != 1:
        raise ConfigError(
            "--checkpoint and --cfg-options need exactly one config among the models."
        )
    path = output_file(Path(out_dir, "benchmark.json"), ".json") if out_dir else None
    if path:
        check_overwrite(path, json_matching(lambda saved: BenchmarkReport(**saved)))
        check_overwrite_images([] if path.exists() else [path.with_suffix(".png")])
    # At its default size, interleaved models would evict each other's kernels from oneDNN's cache.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16384")
    if target.type == "cuda":
        torch.cuda.set_device(target.index or 0)
    shapes = [(size, size) if isinstance(size, int) else size for size in sizes]
    groups: dict[tuple[tuple[int, int], str], list[str]] = {}  # The models to interleave.
    for name in names:
        side, peer_names = PAPER_PEERS.get(name, (_DEFAULT_SIDE, ()))
        group = [name, *peer_names] if peers or not models else [name]
        for size in shapes or [(side, side)]:
            # All the variants and their peers would not fit into a GPU's memory at once.
            groups.setdefault((size, "" if models else name), []).extend(group)
    all_names = dict.fromkeys(itertools.chain(*groups.values()))
    built = {name: build_timed_model(name, checkpoint, cfg_options) for name in all_names}

    report = BenchmarkReport(describe_device(target), str(torch.__version__), with_cp, target.type)
    # Matmuls do not use TF32, so convs must not either: float32 then means the same for all models.
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        for batch, dtype, ((size, _), group) in itertools.product(batches, dtypes, groups.items()):
            setting = Setting(size, batch, getattr(torch, dtype), target)
            timed = [built[name] for name in dict.fromkeys(group)]
            report.add(_time_models(timed, setting, runtimes, rounds, with_cp if train else None))
            if path:
                write_json(path, asdict(report))
    if path:
        report.plot(path.with_suffix(".png"))
    return report


def _check_arguments(
    device: torch.device,
    dtypes: Sequence[str],
    runtimes: Sequence[str],
    rounds: int,
    train: bool,
    with_cp: bool,
) -> None:
    allowed = {"cpu": CPU_RUNTIMES, "cuda": CUDA_RUNTIMES}.get(device.type)
    if allowed is None:
        raise ConfigError(f"The benchmark can time cpu and cuda, not {device.type}.")
    for given, known, kind in ((runtimes, allowed, "runtime"), (dtypes, DTYPES, "dtype")):
        unknown = [name for name in given if name not in known]
        if unknown:
            raise ConfigError(
                f"There is no {kind} {unknown[0]!r} on {device.type}. Use {', '.join(known)}."
            )
    if {"onnxruntime", "openvino"} & set(runtimes) and set(dtypes) != {"float32"}:
        raise ConfigError("onnxruntime and openvino are timed in float32 only.")
    if rounds < 1:
        raise ConfigError(f"rounds must be 1 or more, not {rounds}.")
    if with_cp and not train:
        raise ConfigError("--with-cp only affects the training step. Add --train.")


def _time_models(
    models: Sequence[TimedBackbone],
    setting: Setting,
    runtimes: Sequence[str],
    rounds: int,
    with_cp: bool | None,
) -> list[Row]:
    """Return a row for each model and runtime. With ``with_cp=None``, training is not timed."""
    rows: list[Row] = []
    calls: dict[tuple[int, str], Call] = {}
    height, width = setting.size
    if any(runtime.startswith("compile") for runtime in runtimes):
        torch.compiler.reset()  # PyTorch silently stops compiling at its recompilation limit.
        check_compiler(setting.device)
    for model in with_progress(models, f"Preparing for {height}x{width}"):
        try:
            parameters, macs = model.counts(setting.size)
        except (AssertionError, RuntimeError) as error:
            raise ConfigError(
                f"{model.name} cannot run at {height}x{width}: {error} Give another --size."
            ) from error
        for runtime in runtimes:
            row: Row = dict(model=model.name, runtime=runtime, parameters=parameters, macs=macs)
            row |= dict(size=[height, width], batch=setting.batch)
            row["dtype"] = str(setting.dtype).removeprefix("torch.")
            factories = {"latency": partial(model.inference, runtime, setting)}
            if with_cp is not None and runtime in TRAINING_RUNTIMES:
                factories["training"] = partial(model.training, runtime, setting, with_cp)
            for job, make in factories.items():
                call = _warm_up(make, row, job, setting.device)
                if call:
                    calls[len(rows), job] = call
            if "latency_error" not in row:
                row |= _count_nodes(model, runtime, setting, calls[len(rows), "latency"])
            rows.append(row)

    # A large matrix product measures the device's peak speed, from which floor_ms follows.
    calls[-1, "peak"], peak_macs = matrix_product(setting.device, setting.dtype)
    times, errors = time_interleaved(calls, setting.device, rounds)
    for (index, job), failure in errors.items():
        rows[index][f"{job}_error"] = _error_text(failure)
    macs_per_ms = peak_macs / times.pop((-1, "peak"))[1]
    for (index, job), (low, median, high) in times.items():
        rows[index] |= {f"{job}_ms": median, f"{job}_quartiles_ms": [low, high]}
    for row in rows:
        row["floor_ms"] = setting.batch * row["macs"] / macs_per_ms
        if "latency_ms" in row:
            row["over_floor"] = row["latency_ms"] / row["floor_ms"]
            row["pictures_per_s"] = 1000 * setting.batch / row["latency_ms"]
    return rows


def _count_nodes(model: TimedBackbone, runtime: str, setting: Setting, call: Call) -> Row:
    """Count the operators that a call runs. Those of a compiled or captured graph are hidden."""
    if runtime in RUNTIMES:
        return dict(nodes=count_graph_nodes(model.onnx_graph(setting), runtime))
    if runtime not in ("plain", "eager"):
        return {}
    with OperatorCounter() as counter:
        call()
    return dict(nodes=counter.count)


def _warm_up(make: Callable[[], Call], row: Row, job: str, device: torch.device) -> Call | None:
    """Build and warm up a call, and record its peak memory in ``row``.

    An error, such as running out of memory, is recorded in ``row`` and gives None, so that the
    other models are still timed.
    """
    try:
        call = make()
        call()
        if row["runtime"] in TRAINING_RUNTIMES:  # The other runtimes manage their own memory.
            row[f"{job}_memory_mb"] = peak_memory_mb(call, device)
        else:
            call()
    except MissingDependencyError:
        raise
    except Exception as error:  # Each runtime and compiler raises its own types.
        row[f"{job}_error"] = _error_text(error)
        return None
    return call


def _error_text(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:300]}"
