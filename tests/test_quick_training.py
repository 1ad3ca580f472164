"""Each quicker part of a training step against the stock one that it stands in for."""

import copy
import sys
import time

import pytest
import torch
import torchvision
from mmdet.models.task_modules import BboxOverlaps2D
from mmengine.registry import DefaultScope
from torch import nn

from mmscformer.backbones import recompute
from mmscformer.compat import fallback_ops, roi_gradient
from mmscformer.det.overlaps import OverlapsByRows
from mmscformer.loading.from_config import build_model
from mmscformer.optim.adamw import AdamW
from mmscformer.process import crowding
from mmscformer.tasks import task_of

from .helpers import randomise, relative_error, run, tiny_backbone, tiny_config

WITH_DICE = dict(_delete_=True, type="CrossEntropyWithDice")


def boxes(count, reach, largest):
    corners = torch.rand(count, 2) * 1.4 * reach - 0.2 * reach
    return torch.cat([corners, corners + torch.rand(count, 2) ** 3 * largest], 1)


def gradient_of_fallback(grad, rois, shape, ratio, aligned):
    found, unused = torch.zeros(shape, dtype=grad.dtype), torch.empty(0)
    settings = *grad.shape[2:], 0.25, ratio, 1, aligned
    fallback_ops.roi_align_backward(grad, rois, unused, unused, found, *settings)
    return found


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("shape", [(3, 5, 19, 26), (1, 1, 1, 1)])
def test_roi_gradient_against_torchvision(aligned, ratio, shape, monkeypatch):
    monkeypatch.setattr(roi_gradient, "_ROIS_AT_ONCE", 32)
    reach = 4 * shape[3]
    rois = torch.cat([torch.randint(shape[0], (70, 1)), boxes(70, reach, 2 * reach)], 1).double()
    rois[0, 3:], rois[1, 1:] = rois[0, 1:3], torch.tensor([0, 0, reach, reach])  # Empty; whole.
    assert roi_gradient.can_be_sparse(rois, shape, 0.25)
    features = torch.randn(shape, dtype=torch.double, requires_grad=True)
    pooled = torchvision.ops.roi_align(features, rois, (3, 4), 0.25, ratio, aligned)
    pooled.backward(grad := torch.randn_like(pooled))
    found = gradient_of_fallback(grad, rois, shape, ratio, aligned)
    torch.testing.assert_close(found, features.grad)


@pytest.mark.parametrize("rois", [[], [[0.0, 4, 4, 4, 4]], [[0.0, 9000, 9000, 9010, 9010]]])
def test_rois_that_read_nothing_give_no_gradient(rois):
    rois = torch.tensor(rois).view(-1, 5)
    assert not gradient_of_fallback(
        torch.ones(len(rois), 2, 7, 7), rois, (1, 2, 8, 8), 0, True
    ).any()


@pytest.mark.parametrize("mode", ["iou", "iof", "giou"])
@pytest.mark.parametrize("counts", [(9, 40_000), (0, 5), (5, 0), (1, 1)])
def test_overlaps_are_mmdets_to_the_bit(mode, counts):
    ours, theirs = (boxes(count, 100, 80) for count in counts)
    ours[:1, 2:] = ours[:1, :2]
    assert torch.equal(OverlapsByRows()(ours, theirs, mode), BboxOverlaps2D()(ours, theirs, mode))


@pytest.mark.parametrize(
    "task, options",
    [
        ("det", {}),
        ("seg", {}),
        ("seg", {"model.decode_head.align_corners": True, "model.decode_head.ignore_index": 1}),
        ("seg", {"model.decode_head.loss_decode": WITH_DICE}),
    ],
)
@pytest.mark.filterwarnings("ignore:When align_corners=True")
def test_losses_and_gradients_are_the_stock_ones(task, options, shapes):
    # Dropout draws its mask in the order of memory.
    cfg = tiny_config(
        task, shapes, options | {"+model.decode_head.dropout_ratio": 0} if task == "seg" else {}
    )
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        stock = randomise(build_model(cfg))
        quick = copy.deepcopy(stock)
        task_of(cfg).quicken_training(quick)
        batch, _ = task_of(cfg).made_up_batches(stock, (3, 64, 64))
        logs, gradients = [], []
        for model in (stock, copy.deepcopy(quick)):  # As an average of the weights copies it.
            torch.manual_seed(0)
            inputs = model.data_preprocessor(copy.deepcopy(batch), True)
            loss, log = model.parse_losses(model(**inputs, mode="loss"))
            loss.backward()
            logs.append({name: value.item() for name, value in log.items()})
            gradients.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
    patched = quick.decode_head if task == "seg" else quick.roi_head.mask_head
    assert vars(patched).keys() & {"forward", "loss_by_feat"}
    assert logs[1] == pytest.approx(logs[0], rel=1e-3)
    assert relative_error(gradients[1:], gradients[:1]) < 1e-3


def test_adamw_is_pytorchs_and_resumes_from_a_state_in_another_layout():
    first = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3))
    second = copy.deepcopy(first)

    def optimiser(kind, model):
        groups = [
            dict(params=[each], lr=0.01 * (1 + i % 2), weight_decay=0.3 * (each.ndim > 1))
            for i, each in enumerate(model.parameters())
        ]
        return kind(groups)

    stock, ours = optimiser(torch.optim.AdamW, first), optimiser(AdamW, second)
    for step in range(6):
        for one, other in zip(first.parameters(), second.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        stock.step(), ours.step()
        if step == 2:
            state = copy.deepcopy(stock.state_dict())
            average = state["state"][0]["exp_avg"]
            state["state"][0]["exp_avg"] = average.contiguous(memory_format=torch.channels_last)
            ours.load_state_dict(state)
    torch.testing.assert_close(second.state_dict(), first.state_dict())
    assert ours.state_dict()["param_groups"] == stock.state_dict()["param_groups"]


@pytest.mark.parametrize("with_cp", [False, True])
@pytest.mark.parametrize("narrow", [0, 160])
def test_large_maps_keep_less_and_give_the_same_gradients(with_cp, narrow, monkeypatch):
    monkeypatch.setattr("mmscformer.backbones.sffn._NARROW", narrow)
    backbone, x = tiny_backbone("SCFormer", with_cp=with_cp), torch.randn(2, 3, 64, 96)

    def kept_and_results():
        model, kept = copy.deepcopy(backbone), {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            maps = model(x)
        sum(each.sin().sum() for each in maps).backward()
        return sum(kept.values()), [*(each.grad for each in model.parameters()), *model.buffers()]

    everything, expected = kept_and_results()
    monkeypatch.setattr(recompute, "LARGE_MAP", 0)
    less, results = kept_and_results()
    assert all(map(torch.equal, results, expected))
    if not with_cp:  # With it, the blocks keep only their inputs either way.
        assert less < 0.9 * everything


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("queued, holds", [(0.0, False), (1.0, True)])
def test_threads_stop_spinning_only_when_they_have_queued(queued, holds, monkeypatch):
    samples, held = [], []

    def sample():
        samples.append(None)
        return len(samples), queued * len(samples)

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(crowding, "_WATCH_SECONDS", 0.001)
    monkeypatch.setattr(crowding, "_running_and_queued", sample)
    monkeypatch.setattr(crowding, "_hold_spare_team", held.append)
    with crowding.sharing_cores():
        while len(samples) < 6:
            time.sleep(0.01)
    assert bool(held) == holds


@pytest.mark.process
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_spare_team_outnumbers_the_cores_and_then_goes():
    program = """
import os, threading, time, torch
from mmscformer.process import crowding
def await_threads(is_reached):
    for _ in range(3000):
        if is_reached(len(os.listdir("/proc/self/task"))):
            return print("reached")
        time.sleep(0.01)
before, done = len(os.listdir("/proc/self/task")), threading.Event()
threading.Thread(target=crowding._hold_spare_team, args=[done]).start()
await_threads(lambda count: count > before + len(os.sched_getaffinity(0)))
done.set()
await_threads(lambda count: count == before)
"""
    assert run(sys.executable, "-c", program).count("reached") == 2
