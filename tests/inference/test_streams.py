"""Images side by side, and in mixed precision, give what they give one at a time."""

import json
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
from mmscformer.inference.streams import fitting_streams, ordered_map
from mmscformer.inference.torch_backend import in_scope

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
    ("most", "cores", "expected"),
    [(4, 1, 1), (4, 2, 2), (4, 6, 3), (4, 16, 4), (4, 10, 2), (4, 7, 3), (1, 8, 1), (2, 3, 2)],
)
def test_streams_leave_few_cores_idle(most, cores, expected):
    assert fitting_streams(most, cores) == expected


def test_results_keep_their_order_and_jobs_are_taken_as_needed():
    second_is_done, taken = threading.Event(), []

    def work(job):
        assert job or second_is_done.wait(20)
        second_is_done.set()
        return -job

    results = ordered_map(work, (taken.append(job) or job for job in range(100)), 2)
    assert [next(results), next(results)] == [0, -1]
    results.close()
    assert len(taken) == 5


def test_one_scope_is_shared_and_another_waits():
    before, together, seen = DefaultScope.get_current_instance(), threading.Barrier(2), []

    def use(name):
        with in_scope(name):
            seen.append((name, DefaultScope.get_current_instance().scope_name))
            if name == "mmseg":
                together.wait(20)

    with ThreadPoolExecutor(2) as pool:
        with in_scope("mmdet"):
            waiting = [pool.submit(use, "mmseg") for _ in range(2)]
            with pytest.raises(futures.TimeoutError):
                waiting[0].result(0.2)
            assert not seen
        [each.result() for each in waiting]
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
    assert all(each.objects for each in expected)
    for pair in zip(predictor(IMAGES), expected, strict=True):
        assert_alike(*pair)


def test_streams_overlap_on_their_share_of_the_threads_and_give_them_back(models, two_cores):
    predictor = mmscformer.Predictor(models / "det.pth", streams=2)
    together, counts = threading.Barrier(2), []

    def meet(*_):
        together.wait(20)
        counts.append(torch.get_num_threads())

    predictor.model.backbone.register_forward_hook(meet)
    predictor.model = predictor.model
    predictor(IMAGES[:2])
    with ThreadPoolExecutor(1) as pool:
        later = pool.submit(torch.get_num_threads).result()
    assert (counts, torch.get_num_threads(), later) == ([1, 1], 2, 2)


def test_a_bad_file_among_streams_costs_only_itself(models, two_cores):
    Path("in").mkdir()
    for number, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"in/{number}.png")
    Path("in/1.png").write_bytes(b"no image")
    result = mmscformer.predict(models / "seg.pth", "in", "out", batch_size=2)
    assert len(result.failures) == 1 and "1.png" in result.failures[0]
    images = json.loads(Path("out/predictions.json").read_text())["images"]
    assert [(each["file_name"], each["width"]) for each in images] == [
        (f"{number}.png", 90 + 7 * number) for number in (0, 2, 3, 4)
    ]


def test_a_segmentor_agrees_with_mmsegs_own_ending(shapes):
    cfg = small_config("seg", shapes)
    pipeline = [dict(type="LoadImageFromFile"), dict(type="PackSegInputs")]
    padding = {"model.data_preprocessor.test_cfg": dict(size_divisor=32)}
    cfg.merge_from_dict({**padding, "test_dataloader.dataset.pipeline": pipeline})
    stock = mmscformer.Predictor(save_model(cfg), fuse=False)
    sample = stock._backend._prepare(np.ascontiguousarray(IMAGES[0][..., ::-1]))
    with torch.no_grad():
        (result,) = stock.model.test_step({key: [value] for key, value in sample.items()})
    expected = result.pred_sem_seg.data[0].numpy()
    assert len(np.unique(expected)) > 1
    assert (mmscformer.Predictor("m.pth")(IMAGES[0]).labels == expected).mean() > 0.999


@pytest.fixture
def conv_types(monkeypatch):
    """On a CPU that claims bfloat16, which PyTorch then emulates."""
    monkeypatch.setattr("mmscformer.optim.cpu_has_bfloat16", lambda: True)
    seen, forward = set(), torch.nn.Conv2d.forward

    def noting(*given):
        out = forward(*given)
        seen.add(out.dtype)
        return out

    monkeypatch.setattr(torch.nn.Conv2d, "forward", noting)
    return seen


def test_amp_predicts_nearly_the_same(models, conv_types):
    actual = mmscformer.Predictor(models / "seg.pth", amp=True)(IMAGES[0])
    assert torch.bfloat16 in conv_types
    expected = mmscformer.Predictor(models / "seg.pth")(IMAGES[0])
    assert (actual.labels == expected.labels).mean() > 0.9


def test_amp_leaves_boxes_finer_than_bfloat16(models, conv_types):
    predictor = mmscformer.Predictor(models / "det.pth", amp=True, score_threshold=0.05)
    scores = torch.tensor([each["score"] for each in predictor(IMAGES[0]).objects])
    assert torch.bfloat16 in conv_types
    assert (scores - scores.bfloat16()).abs().max() > 1e-4


@pytest.mark.parametrize("task", ["det", "seg"])
def test_amp_reaches_the_test_loop(models, shapes, conv_types, task):
    mmscformer.test(small_config(task, shapes), models / f"{task}.pth", amp=True)
    assert torch.bfloat16 in conv_types and (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "runtime", "words"),
    [
        ("seg.pth", None, "CPU with bfloat16"),
        ("seg.onnx", "openvino", "CPU with bfloat16"),
        ("seg.onnx", None, "CPU with bfloat16"),  # So it has gone to OpenVINO.
        ("seg.onnx", "onnxruntime", "--runtime openvino"),
    ],
)
def test_amp_is_refused_where_it_would_be_slower(models, monkeypatch, name, runtime, words):
    monkeypatch.setattr("mmscformer.optim.cpu_has_bfloat16", lambda: False)
    monkeypatch.setattr("mmscformer.inference.runtimes._has_bfloat16", lambda core: False)
    with pytest.raises(ConfigError, match=words):
        mmscformer.Predictor(models / name, device="cpu", runtime=runtime, amp=True)
