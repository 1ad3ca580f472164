"""Tests what the benchmark counts and compares. Nothing here depends on the machine's speed."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mmscformer
from mmscformer.cli import main
from mmscformer.errors import ConfigError
from mmscformer.experiments.benchmark_models import build_peer, reparameterised, with_norms_folded
from mmscformer.experiments.benchmark_report import BenchmarkReport
from mmscformer.inference.measure import (
    OperatorCounter,
    count_graph_nodes,
    count_macs,
    peak_memory_mb,
    time_interleaved,
)
from mmscformer.inference.onnx_export import to_onnx

from ..helpers import randomise, relative_error, tiny_config

CPU = torch.device("cpu")


def test_macs_by_hand_with_the_attention_products():
    x = torch.zeros(2, 3, 10, 8)  # Two images, three heads, ten tokens of eight channels.
    assert count_macs(lambda: F.scaled_dot_product_attention(x, x, x)) == 2 * (2 * 3 * 10 * 10 * 8)
    assert count_macs(lambda: nn.Conv2d(3, 5, 3, padding=1)(x)) == 2 * 80 * 5 * 27


def test_operators_by_hand_without_views():
    x = torch.ones(2, 3)
    with OperatorCounter() as counter:
        (x.t().reshape(3, 2)[1:] @ x + 1).flatten()
    assert counter.count == 2


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_nodes_are_counted_after_the_runtime_has_fused_them(runtime):
    def nodes(*layers):
        return count_graph_nodes(to_onnx(nn.Sequential(*layers), torch.ones(1, 32, 8, 8)), runtime)

    first, second = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1)
    assert nodes(first, nn.ReLU()) == nodes(first) == nodes(first, nn.ReLU(), second) - 1


def test_on_cuda_the_defaults_are_the_papers_setting(monkeypatch):
    module = sys.modules[mmscformer.benchmark.__module__]
    timed = []

    def record(models, setting, runtimes, *_):
        timed.append((models[0], setting.size, setting.batch, setting.dtype, tuple(runtimes)))
        return []

    monkeypatch.setattr(module, "checked_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(module, "describe_device", str)
    monkeypatch.setattr(module, "build_timed_model", lambda name, *_: name)
    monkeypatch.setattr(module, "_time_models", record)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    mmscformer.benchmark()
    assert {job[1:] for job in timed if job[0] == "scformer_l"} == {
        ((512, 512), batch, dtype, ("eager", "cuda-graphs"))
        for batch in (1, 32)
        for dtype in (torch.float32, torch.float16)
    }
    timed.clear()
    mmscformer.benchmark("scformer_l")
    assert timed == [("scformer_l", (512, 512), 1, torch.float32, ("eager",))]


def test_peak_memory_by_hand():
    def call():
        for _ in range(3):
            torch.ones(1_000_000) + torch.ones(1_000_000)

    assert peak_memory_mb(call, CPU) == pytest.approx(12, abs=0.01)


def test_models_are_interleaved_and_the_quartiles_are_returned(monkeypatch):
    order, clock = [], [0.0]
    # An untimed call precedes each measurement, unless the model takes over a second.
    durations = {"a": iter([7, 0.3, 7, 0.9, 7, 0.2]), "b": iter([7, 1.5, 1.5, 1.5])}

    def call(name):
        order.append(name)
        clock[0] += next(durations[name])

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    times, _ = time_interleaved({name: lambda n=name: call(n) for name in "ab"}, CPU, 3)
    assert "".join(order) == "aabbaabaab"
    assert times == {"a": pytest.approx((250, 300, 600)), "b": pytest.approx((1500,) * 3)}


def test_the_ratio_is_to_the_fastest_peer_in_the_same_runtime():
    times = {"eager": (90, 100, 120), "openvino": (60, 80, 40)}
    names = ("scformer_l", "poolformer_s36", "fastvit_sa36")
    report = BenchmarkReport("cpu", "2")
    report.add(
        [
            dict(model=name, runtime=runtime, latency_ms=times[runtime][i])
            for i, name in enumerate(names)
            for runtime in times
        ]
    )
    assert [row["over_fastest_peer"] for row in report.rows[::3]] == [0.9, 1.5]


def test_the_headline_is_fastest_path_against_fastest_path():
    times = {"eager": (50, 100, 120), "openvino": (60, 80, 40)}
    names = ("scformer_l", "poolformer_s36", "fastvit_sa36")
    report = BenchmarkReport("cpu", "2")
    for dtype, factor in (("float32", 1), ("bfloat16", 0.5)):
        setting = dict(size=(8, 8), batch=1, dtype=dtype)
        report.add(
            [
                dict(setting, model=name, runtime=runtime, latency_ms=factor * times[runtime][i])
                for i, name in enumerate(names)
                for runtime in times
            ]
        )
    paths = report.fastest_paths
    assert [row["runtime"] for row in paths] == ["eager", "openvino", "openvino"] * 2
    assert [(row["latency_ms"], row["over_fastest_peer"]) for row in paths[::3]] == [
        (50, 1.25),
        (25, 1.25),
    ]
    assert str(report).count("fastest path") == 2


@pytest.mark.parametrize("name", ["resnet18", "swiftformer_xs", "fastvit_t8"])
def test_peers_lose_their_norms_and_keep_their_function(name):
    model = randomise(build_peer(name)).eval()
    fast = with_norms_folded(reparameterised(model), torch.randn(1, 3, 64, 64))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fast.modules())
    x = torch.randn(1, 3, 96, 96)
    with torch.no_grad():
        assert relative_error(fast(x), model(x)) < 1e-3


def test_the_command_writes_a_table_json_and_a_plot(capsys):
    words = "benchmark scformer_xxs --size 64x96 --batch 2 --rounds 1 --train --out-dir out"
    assert main([*words.split(), "--runtime", "plain", "eager", "onnxruntime"]) == 0
    plain, eager, onnx = json.loads(Path("out/benchmark.json").read_text())["rows"]
    assert plain["parameters"] == 1_746_237 + 2 * (24 + 48 + 120 + 192)
    assert (eager["size"], eager["batch"], eager["macs"]) == ([64, 96], 2, onnx["macs"])
    assert eager["pictures_per_s"] == pytest.approx(2000 / eager["latency_ms"])
    assert eager["training_memory_mb"] > 3 * eager["latency_memory_mb"] > 0
    assert "training_ms" not in onnx
    assert plain["nodes"] > eager["nodes"] > 77 < onnx["nodes"]  # It has 77 convs, once fused.
    assert Path("out/benchmark.png").stat().st_size
    assert "64x96, batch 2, float32, onnxruntime" in capsys.readouterr().out


@pytest.mark.parametrize("task", ["det", "seg"])
def test_a_config_is_timed_whole(shapes, task):
    tiny_config(task, shapes).dump("tiny.py")
    report = mmscformer.benchmark("tiny.py", sizes=[96], rounds=1, train=True, with_cp=True)
    (row,) = report.rows
    assert not report.failures
    assert {"latency_ms", "training_ms"} <= set(row)
    assert row["macs"] > 20_000_000  # The tiny backbone alone has under 2 million.


def test_one_failure_leaves_the_other_measurements():
    # At 32x32 and a batch of 1, BatchNorm cannot train.
    report = mmscformer.benchmark("scformer_xxs", sizes=[32], rounds=1, train=True)
    assert "latency_ms" in report.rows[0]
    assert "more than 1 value per channel" in report.failures[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (dict(models="scformer_xl"), "scformer_xl is no config"),
        (dict(runtimes=["cuda-graphs"], device="cpu"), "no runtime 'cuda-graphs' on cpu"),
        (dict(dtypes=["int8"]), "no dtype"),
        (dict(with_cp=True), "Add --train"),
        (dict(checkpoint="w.pth"), "exactly one config"),
    ],
)
def test_mistakes(keywords, message):
    with pytest.raises(ConfigError, match=message):
        mmscformer.benchmark(**keywords)
