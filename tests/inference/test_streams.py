"""Parallel streams and mixed precision give the same predictions as the plain model."""

import json
import sys
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope
from PIL import Image

import mmscformer
from mmscformer.errors import ConfigError
from mmscformer.inference.torch_backend import in_scope
from mmscformer.streams import choose_num_streams, ordered_map

from ..helpers import run
from .models import assert_alike, photo, save_model, small_config

IMAGES = [photo(90 + 7 * seed, 70, seed) for seed in range(5)]


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def models(tmp_path_factory, shapes):
    folder = tmp_path_factory.mktemp("streams")
    for task in ("det", "seg"):
        save_model(small_config(task, shapes), folder / f"{task}.pth")
    mmscformer.export(folder / "seg.pth", folder / "seg.onnx")
    return folder


@pytest.mark.parametrize(
    ("max_streams", "cores", "expected"),
    [(4, 1, 1), (4, 2, 2), (4, 6, 3), (4, 16, 4), (4, 10, 2), (4, 7, 3), (1, 8, 1), (2, 3, 2)],
)
def test_streams_leave_few_cores_idle(max_streams, cores, expected):
    assert choose_num_streams(max_streams, cores) == expected


def test_results_keep_their_order_and_jobs_are_taken_as_needed():
    second_is_done = threading.Event()
    taken = []

    def jobs():
        for job in range(100):
            taken.append(job)
            yield job

    def work(job):
        if job == 0:
            assert second_is_done.wait(20)
        second_is_done.set()
        return -job

    results = ordered_map(work, jobs(), 2)
    assert [next(results), next(results)] == [0, -1]
    results.close()
    assert len(taken) == 5


def test_one_scope_is_shared_and_another_waits():
    before = DefaultScope.get_current_instance()
    barrier = threading.Barrier(2)
    seen = []

    def use(name):
        with in_scope(name):
            seen.append((name, DefaultScope.get_current_instance().scope_name))
            if name == "mmseg":
                barrier.wait(20)

    with ThreadPoolExecutor(2) as pool:
        with in_scope("mmdet"):
            waiting = [pool.submit(use, "mmseg") for _ in range(2)]
            with pytest.raises(futures.TimeoutError):
                waiting[0].result(0.2)
            assert not seen
        for future in waiting:
            future.result()
    assert seen == [("mmseg", "mmseg")] * 2
    after = DefaultScope.get_current_instance()
    assert (after and after.scope_name) == (before and before.scope_name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("det.pth", {"score_threshold": 0.05}),
        ("seg.pth", {}),
        ("seg.pth", {"tile": 48}),
        ("seg.onnx", {"runtime": "onnxruntime"}),
        ("seg.onnx", {"runtime": "openvino"}),
    ],
)
def test_two_streams_give_what_the_plain_model_does(models, two_cores, name, options):
    predictor = mmscformer.Predictor(models / name, streams=2, **options)
    assert predictor.streams == 2
    expected = mmscformer.Predictor(models / name, fuse=False, **options)(IMAGES)
    assert all(prediction.objects for prediction in expected)
    for pair in zip(predictor(IMAGES), expected, strict=True):
        assert_alike(*pair)


def test_streams_run_at_once_split_the_threads_and_restore_them(models, two_cores):
    predictor = mmscformer.Predictor(models / "det.pth", streams=2)
    barrier = threading.Barrier(2)
    counts = []

    def meet(*_):
        barrier.wait(20)
        counts.append(torch.get_num_threads())

    predictor.model.backbone.register_forward_hook(meet)
    predictor.model = predictor.model  # Copies the hook to the other stream's model.
    predictor(IMAGES[:2])
    with ThreadPoolExecutor(1) as pool:
        later = pool.submit(torch.get_num_threads).result()
    assert (counts, torch.get_num_threads(), later) == ([1, 1], 2, 2)


def test_a_bad_file_does_not_fail_other_streams(models, two_cores):
    Path("in").mkdir()
    for number, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"in/{number}.png")
    Path("in/1.png").write_bytes(b"no image")
    result = mmscformer.predict(models / "seg.pth", "in", "out", batch_size=2)
    assert len(result.failures) == 1
    assert "1.png" in result.failures[0]
    images = json.loads(Path("out/predictions.json").read_text())["images"]
    assert [(image["file_name"], image["width"]) for image in images] == [
        (f"{number}.png", 90 + 7 * number) for number in (0, 2, 3, 4)
    ]


def test_a_segmentor_agrees_with_mmsegs_postprocessing(shapes):
    cfg = small_config("seg", shapes)
    pipeline = [dict(type="LoadImageFromFile"), dict(type="PackSegInputs")]
    padding = {"model.data_preprocessor.test_cfg": dict(size_divisor=32)}
    cfg.merge_from_dict({**padding, "test_dataloader.dataset.pipeline": pipeline})
    stock = mmscformer.Predictor(save_model(cfg), fuse=False)
    sample = stock._backend._preprocessor(np.ascontiguousarray(IMAGES[0][..., ::-1]))
    with torch.no_grad():
        (result,) = stock.model.test_step({key: [value] for key, value in sample.items()})
    expected = result.pred_sem_seg.data[0].numpy()
    assert len(np.unique(expected)) > 1
    assert (mmscformer.Predictor("m.pth")(IMAGES[0]).labels == expected).mean() > 0.999


@pytest.fixture
def conv_dtypes(monkeypatch):
    """Record the convs' output dtypes, on a CPU that claims bfloat16. PyTorch emulates it."""
    monkeypatch.setattr("mmscformer.optim.cpu_has_bfloat16", lambda: True)
    forward = torch.nn.Conv2d.forward
    seen = set()

    def record_dtype(*args):
        out = forward(*args)
        seen.add(out.dtype)
        return out

    monkeypatch.setattr(torch.nn.Conv2d, "forward", record_dtype)
    return seen


def test_amp_predicts_nearly_the_same(models, conv_dtypes):
    actual = mmscformer.Predictor(models / "seg.pth", amp=True)(IMAGES[0])
    assert torch.bfloat16 in conv_dtypes
    expected = mmscformer.Predictor(models / "seg.pth")(IMAGES[0])
    assert (actual.labels == expected.labels).mean() > 0.9


def test_amp_keeps_scores_more_precise_than_bfloat16(models, conv_dtypes):
    predictor = mmscformer.Predictor(models / "det.pth", amp=True, score_threshold=0.05)
    scores = torch.tensor([record["score"] for record in predictor(IMAGES[0]).objects])
    assert torch.bfloat16 in conv_dtypes
    assert (scores - scores.bfloat16()).abs().max() > 1e-4


@pytest.mark.parametrize("task", ["det", "seg"])
def test_amp_reaches_the_test_loop(models, shapes, conv_dtypes, task):
    mmscformer.test(small_config(task, shapes), models / f"{task}.pth", amp=True)
    assert torch.bfloat16 in conv_dtypes
    assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "runtime", "message"),
    [
        ("seg.pth", None, "CPU with bfloat16"),
        ("seg.onnx", "openvino", "CPU with bfloat16"),
        ("seg.onnx", None, "CPU with bfloat16"),  # With amp, the default runtime is OpenVINO.
        ("seg.onnx", "onnxruntime", "--runtime openvino"),
    ],
)
def test_amp_is_refused_where_it_would_be_slower(models, monkeypatch, name, runtime, message):
    monkeypatch.setattr("mmscformer.optim.cpu_has_bfloat16", lambda: False)
    monkeypatch.setattr("mmscformer.inference.runtimes._has_bfloat16", lambda core: False)
    with pytest.raises(ConfigError, match=message):
        mmscformer.Predictor(models / name, device="cpu", runtime=runtime, amp=True)


FIRST_CALLS_TOGETHER = """
import faulthandler, sys, threading
import numpy as np
from onnx import TensorProto, helper
from mmscformer.inference.runtimes import load_in_openvino

ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [2])] for name in "xy"]
graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", *ends)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
loaded = load_in_openvino(model.SerializeToString(), streams=8)
barrier = threading.Barrier(8)

def call():
    barrier.wait()
    sum(range(100_000))  # By its end, the other threads are queuing for the GIL.
    print(loaded.run(np.float32([-1, 2]))[0])

faulthandler.dump_traceback_later(60, exit=True)
sys.setswitchinterval(1e-4)
for _ in range(8):
    threading.Thread(target=call).start()
"""


def test_streams_that_make_their_first_calls_together_do_not_deadlock():
    for _ in range(6):  # The race can happen only once in a process, and does in about a third.
        assert run(sys.executable, "-c", FIRST_CALLS_TOGETHER).count("[0. 2.]") == 8
