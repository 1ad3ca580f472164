"""Our SyncBatchNorm against BatchNorm on the whole batch, in two real processes."""

import copy
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mmscformer.apis.self_test import _check_sync_norm
from mmscformer.engine.sync_norm import AllRanksBatchNorm, replace_sync_batchnorm
from mmscformer.inference.measure import OperatorCounter

from ..helpers import REPO, finish, start, tiny_backbone

HOST_READS = {"_local_scalar_dense", "nonzero", "index", "masked_select"}


class Calls(OperatorCounter):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, operator, *args, **kwargs):
        self.names[operator.overloadpacket.__name__] += 1
        return super().__torch_dispatch__(operator, *args, **kwargs)


def compare(rank, with_cp):
    torch.manual_seed(0)
    whole = tiny_backbone("SCFormer", with_cp=with_cp).double()
    shared = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
    replace_sync_batchnorm(shared)
    images = torch.randn(5, 3, 40, 56).double()
    mine = (slice(0, 2), slice(2, 5))[rank]
    expected = whole(images)
    sum(x.sin().sum() for x in expected).backward()
    with Calls() as calls:
        outputs = shared(images[mine])
        sum(x.sin().sum() for x in outputs).backward()
    torch.testing.assert_close(outputs, [x[mine] for x in expected])
    torch.testing.assert_close(shared.state_dict(), whole.state_dict())
    for param, reference in zip(shared.parameters(), whole.parameters(), strict=True):
        dist.all_reduce(param.grad)
        torch.testing.assert_close(param.grad, reference.grad)
    layers = sum(isinstance(module, AllRanksBatchNorm) for module in shared.modules())
    assert layers > 20
    assert not HOST_READS & set(calls.names)
    assert with_cp or calls.names["allgather_"] == calls.names["allreduce_"] == layers


def compare_in_bfloat16(rank):
    torch.manual_seed(0)
    x = (30 + torch.randn(4, 6, 5, 5)).bfloat16().requires_grad_()
    grad = torch.randn(x.shape).bfloat16()
    mine = slice(2 * rank, 2 * rank + 2)
    with torch.autocast("cpu"):
        expected, output = torch.nn.BatchNorm2d(6)(x), AllRanksBatchNorm(6)(x[mine])
    torch.testing.assert_close(output, expected[mine], atol=0.02, rtol=0.02)
    gradients = torch.autograd.grad(output, x, grad[mine]) + torch.autograd.grad(expected, x, grad)
    torch.testing.assert_close(*(g[mine] for g in gradients), atol=0.02, rtol=0.02)


def worker(rank):
    dist.init_process_group("gloo", store=dist.FileStore("group", 2), rank=rank, world_size=2)
    compare(rank, with_cp=False)
    compare(rank, with_cp=True)
    compare_in_bfloat16(rank)
    dist.destroy_process_group()


@pytest.mark.process
def test_two_processes_compute_what_one_does_with_all_the_images():
    code = f"from {__name__} import worker; worker({{}})"
    ranks = [start(sys.executable, "-c", code.format(r), PYTHONPATH=str(REPO)) for r in (0, 1)]
    for process in ranks:
        finish(process)


def test_the_check_that_a_gpu_gets_finds_a_wrong_norm(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert "BatchNorm" in _check_sync_norm(Path.cwd(), "cpu")
    Path("again").mkdir()
    doubling = mock.patch.object(dist, "all_reduce", lambda sums: sums.mul_(2))
    with doubling, pytest.raises(AssertionError):
        _check_sync_norm(Path("again"), "cpu")
