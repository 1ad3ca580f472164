"""The settings that the benchmark knows."""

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
    describe_device,
    matrix_product,
    peak_memory_mb,
    time_interleaved,
)
from .benchmark_models import GROUPS, Backbone, Setting, build_timed_model
from .benchmark_report import BenchmarkReport, Row
from .loaded_model import names_config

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
    batches: Sequence[int] = (1,),
    dtypes: Sequence[str] = ("float32",),
    runtimes: Sequence[str] = ("eager",),
    device: str | None = None,
    train: bool = False,
    with_cp: bool = False,
    rounds: int = 15,
    checkpoint: PathLike | None = None,
    out_dir: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> BenchmarkReport:
    """Time models in turns, at every combination of the settings. docs/speed.md has the method.

    Args:
        models: Backbones such as scformer_m, timm models and configs. By default every SCFormer,
            with its peers.
        peers: Add the models that the paper compares each variant with.
        sizes: Sides, or (height, width). By default the paper's for each variant, or else 512.
        batches: Images in a call.
        dtypes: float32, float16, bfloat16.
        runtimes: plain, eager, compile; on a CPU onnxruntime and openvino; on CUDA cuda-graphs
            and compile-graphs.
        device: By default a GPU if there is one, else the CPU.
        train: Also time a training step.
        with_cp: Recompute activations in that step.
        rounds: Turns for each model.
        checkpoint: Weights for the one config. Without them a detector of the R-CNN kind
            finds its most objects.
        out_dir: For benchmark.json and benchmark.png.
        cfg_options: For the configs.
    """
    names = [models] if isinstance(models, str) else list(models or GROUPS)
    target = checked_device(device)
    _check(target, dtypes, runtimes, rounds, train, with_cp)
    if (checkpoint or cfg_options) and sum(map(names_config, names)) != 1:
        raise ConfigError(
            "--checkpoint and --cfg-options need exactly one config among the models."
        )
    path = output_file(Path(out_dir, "benchmark.json"), ".json") if out_dir else None
    if path:
        check_overwrite(path, json_matching(lambda earlier: BenchmarkReport(**earlier)))
        check_overwrite_images([] if path.exists() else [path.with_suffix(".png")])
    # Many models in turns would push each other's kernels out of oneDNN's cache.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16384")
    if target.type == "cuda":
        torch.cuda.set_device(target.index or 0)
    pairs = [(size, size) if isinstance(size, int) else size for size in sizes]
    lineups: dict[tuple[int, int], dict[str, None]] = {}
    for name in names:
        side, group = GROUPS.get(name, (_DEFAULT_SIDE, ()))
        for size in pairs or [(side, side)]:
            lineup = [name, *(group if peers or not models else ())]
            lineups.setdefault(size, {}).update(dict.fromkeys(lineup))
    everyone = dict.fromkeys(name for lineup in lineups.values() for name in lineup)
    contenders = {name: build_timed_model(name, checkpoint, cfg_options) for name in everyone}

    report = BenchmarkReport(describe_device(target), str(torch.__version__), with_cp, target.type)
    # Matrix products are not in TF32 either, so float32 means the same for every model.
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        for size, batch, dtype in itertools.product(lineups, batches, dtypes):
            setting = Setting(size, batch, getattr(torch, dtype), target)
            entered = [contenders[name] for name in lineups[size]]
            report.add(_time_models(entered, setting, runtimes, rounds, with_cp if train else None))
            if path:
                write_json(path, asdict(report))
    if path:
        report.plot(path.with_suffix(".png"))
    return report


def _check(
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
        if unknown := [each for each in given if each not in known]:
            raise ConfigError(
                f"There is no {kind} {unknown[0]!r} on {device.type}. Use {', '.join(known)}."
            )
    if {"onnxruntime", "openvino"} & set(runtimes) and set(dtypes) != {"float32"}:
        raise ConfigError("onnxruntime and openvino are timed in float32 only.")
    if rounds < 1:
        raise ConfigError(f"rounds must be 1 or more, not {rounds}.")
    if with_cp and not train:
        raise ConfigError("--with-cp changes the training step. Add --train.")


def _time_models(
    contenders: Sequence[Backbone],
    setting: Setting,
    runtimes: Sequence[str],
    rounds: int,
    with_cp: bool | None,
) -> list[Row]:
    """One row for each contender and runtime. ``with_cp`` is None if training is not timed."""
    rows: list[Row] = []
    calls: dict[tuple[int, str], Call] = {}
    height, width = setting.size
    if any(runtime.startswith("compile") for runtime in runtimes):
        torch.compiler.reset()  # Past its limit on graphs, PyTorch would silently stop compiling.
        check_compiler(setting.device)
    for contender in with_progress(contenders, f"Preparing for {height}x{width}"):
        try:
            parameters, macs = contender.counts(setting.size)
        except (AssertionError, RuntimeError) as error:
            raise ConfigError(
                f"{contender.name} cannot run at {height}x{width}: {error} Give another --size."
            ) from error
        for runtime in runtimes:
            row: Row = dict(model=contender.name, runtime=runtime, parameters=parameters, macs=macs)
            row |= dict(size=[height, width], batch=setting.batch)
            row["dtype"] = str(setting.dtype).removeprefix("torch.")
            makers = {"latency": partial(contender.inference, runtime, setting)}
            if with_cp is not None and runtime in TRAINING_RUNTIMES:
                makers["training"] = partial(contender.training, runtime, setting, with_cp)
            for job, make in makers.items():
                if call := _warmed_up(make, row, job, setting.device):
                    calls[len(rows), job] = call
            rows.append(row)

    calls[-1, "peak"], peak_macs = matrix_product(setting.device, setting.dtype)
    times, errors = time_interleaved(calls, setting.device, rounds)
    for (index, job), failure in errors.items():
        rows[index][f"{job}_error"] = _described(failure)
    macs_per_ms = peak_macs / times.pop((-1, "peak"))[1]
    for (index, job), (low, median, high) in times.items():
        rows[index] |= {f"{job}_ms": median, f"{job}_quartiles_ms": [low, high]}
    for row in rows:
        row["floor_ms"] = setting.batch * row["macs"] / macs_per_ms
        if "latency_ms" in row:
            row["over_floor"] = row["latency_ms"] / row["floor_ms"]
            row["pictures_per_s"] = 1000 * setting.batch / row["latency_ms"]
    return rows


def _warmed_up(make: Callable[[], Call], row: Row, job: str, device: torch.device) -> Call | None:
    """A model that fails, say for want of memory, must not cost the others their figures."""
    try:
        call = make()
        call()
        if row["runtime"] in TRAINING_RUNTIMES:  # The others keep memory of their own.
            row[f"{job}_memory_mb"] = peak_memory_mb(call, device)
        else:
            call()
    except MissingDependencyError:
        raise
    except Exception as error:  # Each runtime and compiler has its own kinds.
        row[f"{job}_error"] = _described(error)
        return None
    return call


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:300]}"
