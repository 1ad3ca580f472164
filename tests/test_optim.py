import copy
from pathlib import Path

import pytest
import torch
from mmengine.optim import LinearLR
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mmscformer.errors import ConfigError
from mmscformer.inference.measure import OperatorCounter
from mmscformer.optim import (
    BFloat16OptimWrapper,
    HoldThenDecayLR,
    MergedAdamW,
    MuonWithAdamW,
    cpu_has_bfloat16,
    orthogonalised,
)


def by_singular_values(matrix):
    """Apply the five Newton-Schulz iterations to the singular values, in double precision."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (40, 40)])
@pytest.mark.parametrize("steepness", [0, 5])
def test_orthogonalising_against_an_svd(shape, steepness):
    matrices = torch.randn(3, *shape) * torch.logspace(0, -steepness, shape[1]) * 1e-6
    for actual, matrix in zip(orthogonalised(matrices), matrices, strict=True):
        expected = by_singular_values(matrix)
        assert (actual - expected).norm() < 0.01 * expected.norm()
    for size in (0.0, 2e-23):  # The momentum of a layer that has long had no gradient.
        assert orthogonalised(torch.full((1, *shape), size)).abs().max() < 1e-9


@pytest.mark.parametrize("rank", [1, 5, 48])
def test_orthogonalising_in_bfloat16_stays_near_and_bounded(rank):
    matrices = torch.randn(3, 48, rank) @ torch.randn(3, rank, 200)
    for actual, matrix in zip(orthogonalised(matrices, in_bfloat16=True), matrices, strict=True):
        expected = by_singular_values(matrix)
        assert torch.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.6 + rank / 125
        assert torch.linalg.matrix_norm(actual, 2) < 1.25


@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 8])
def test_no_update_explodes_where_a_few_rows_dominate(rank, in_bfloat16):
    torch.manual_seed(0)
    count, rows = 2000, 24  # An RPN's box regressor has such gradients.
    scales = torch.randn(count, rows, 1).exp() * torch.randn(count, 1, rank).exp()
    matrices = (torch.randn(count, rows, rank) * scales) @ torch.randn(count, rank, 64)
    updates = orthogonalised(matrices + 0.05 * torch.randn(count, rows, 64), in_bfloat16)
    assert torch.linalg.matrix_norm(updates, 2).max() < 1.25


def network():
    layers = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 16, 2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 2))


def test_two_steps_by_hand_for_the_matrix_and_adamw_for_the_rest(monkeypatch):
    monkeypatch.setattr("mmscformer.optim.cpu_has_bfloat16", lambda: False)
    ours = network()
    theirs = copy.deepcopy(ours)
    optimisers = MuonWithAdamW(ours.parameters(), 0.1), torch.optim.AdamW(theirs.parameters(), 0.1)
    expected, momentum = ours[2].weight.detach().flatten(1).clone(), 0
    for _ in range(2):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = other.grad = torch.randn_like(mine)
        gradient = ours[2].weight.grad.flatten(1)
        momentum = 0.9 * momentum + gradient
        update = by_singular_values(gradient + 0.9 * momentum)
        expected = expected * (1 - 0.1 * 0.01) - 0.1 * 0.2 * 32**0.5 * update
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours[2].weight.flatten(1), expected, atol=1e-4, rtol=0)
    differing = [
        k for k, v in ours.state_dict().items() if not v.allclose(theirs.state_dict()[k], atol=1e-6)
    ]
    assert differing == ["2.weight"]


def test_matrices_with_a_period_are_interleaved_and_move_as_far(monkeypatch):
    monkeypatch.setattr("mmscformer.optim.cpu_has_bfloat16", lambda: False)
    matrices = [nn.Parameter(torch.ones(8, 16)) for _ in range(4)]
    groups = [dict(params=matrices[:3], period=3), dict(params=matrices[3:])]
    optimiser = MuonWithAdamW(groups, 0.1)
    momentum = 0
    moved = []
    for _ in range(3):
        before = [matrix.detach().clone() for matrix in matrices]
        gradient = torch.randn(8, 16)
        for matrix in matrices:
            matrix.grad = gradient
        momentum = 0.9 * momentum + gradient
        optimiser.step()
        moved.append([i for i in range(4) if not matrices[i].equal(before[i])])
        expected = 1 - 0.3 * 0.01 - 0.3 * 0.2 * 16**0.5 * by_singular_values(momentum)
        torch.testing.assert_close(matrices[moved[-1][0]].detach(), expected, atol=1e-3, rtol=0)
    assert sorted(moved) == [[0, 3], [1, 3], [2, 3]]


@pytest.mark.parametrize("period", [1, 4])
def test_a_dead_units_momentum_ends_at_zero_without_becoming_subnormal(period):
    matrix = nn.Parameter(torch.ones(8, 16))
    optimiser = MuonWithAdamW([matrix], betas=(0.5, 0.999), period=period)
    matrix.grad = torch.full((8, 16), 1e-9)
    for _ in range(140):  # Halved so often, it would pass through every subnormal size.
        optimiser.step()
        matrix.grad[0] = 0
        momentum = optimiser.state[matrix]["momentum"]
        assert (momentum[momentum != 0].square() >= torch.finfo().tiny).all()
    assert not momentum[0].any()
    torch.testing.assert_close(momentum[1:], matrix.grad[1:], atol=0, rtol=1e-5)


@pytest.mark.parametrize("period", [0, 2.5, "4"])
def test_a_period_is_a_number_of_steps(period):
    with pytest.raises(ConfigError, match=f"period is {period!r}"):
        MuonWithAdamW([dict(params=network().parameters(), period=period)])


@pytest.mark.parametrize(("period", "was_saved_without"), [(1, False), (1, True), (2, False)])
def test_its_state_is_plain_data_from_which_it_continues_exactly(period, was_saved_without):
    def step(model, optimiser):
        optimiser.zero_grad()
        model(torch.arange(108.0).sin().view(1, 3, 6, 6)).square().sum().backward()
        optimiser.step()

    first = network()
    optimiser = MuonWithAdamW(first.parameters(), period=period)
    step(first, optimiser)
    state = copy.deepcopy(optimiser.state_dict())
    if was_saved_without:
        del state["param_groups"][0]["period"], state["state"][4]["gradients"]
    torch.save(state, "state.pth")
    second = copy.deepcopy(first)
    resumed = MuonWithAdamW(second.parameters())
    resumed.load_state_dict(torch.load("state.pth", weights_only=True))
    step(first, optimiser)
    step(second, resumed)
    assert all(map(torch.equal, first.parameters(), second.parameters()))


def test_the_learning_rate_warms_up_holds_and_falls():
    optimiser = torch.optim.SGD(network().parameters(), lr=6)
    schedulers = [
        LinearLR(optimiser, start_factor=0.5, by_epoch=False, end=2),
        HoldThenDecayLR(optimiser, by_epoch=False, end=10),
    ]
    lrs = []
    for _ in range(10):
        lrs.append(optimiser.param_groups[0]["lr"])
        optimiser.step()
        for scheduler in schedulers:
            scheduler.step()
    assert lrs == pytest.approx([3, 6, 6, 6, 6, 5, 4, 3, 2, 1])


@pytest.mark.parametrize(
    ("has_bfloat16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)]
)
def test_bfloat16_is_used_only_where_the_cpu_has_it(monkeypatch, has_bfloat16, dtype):
    monkeypatch.setattr("mmscformer.optim.cpu_has_bfloat16", lambda: has_bfloat16)
    model = network()
    with BFloat16OptimWrapper(MuonWithAdamW(model.parameters())).optim_context(model):
        assert model(torch.ones(1, 3, 6, 6)).dtype == dtype


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="not Linux")
@pytest.mark.skipif(torch.__version__ < "2.5", reason="this PyTorch does not tell")
def test_bfloat16_is_found_as_the_kernel_reports_it():
    assert cpu_has_bfloat16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


@pytest.mark.skipif(torch.__version__ < "2.5", reason="meta tensors lack the foreach kernels")
def test_muons_calls_follow_the_shapes_and_not_the_parameters():
    def calls_in_a_step(copies):
        shapes = [(16, 8), (16, 16, 3, 3), (32, 16, 1, 1)] * copies
        params = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
        optimizer = MuonWithAdamW([dict(params=[param]) for param in params])
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer.step()
        calls = []

        class Counter(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                calls.append(function)
                return function(*args, **(kwargs or {}))

        with Counter():
            optimizer.step()
        return len(calls)

    assert calls_in_a_step(2) == calls_in_a_step(20) > 0


def test_merged_adamw_is_adamw_in_fewer_calls():
    results, calls = [], []
    for optimizer_class in (torch.optim.AdamW, MergedAdamW):
        torch.manual_seed(0)
        params = [torch.randn(5, 3, requires_grad=True) for _ in range(30)]
        groups = [dict(params=[p], weight_decay=0.1 * (i % 2)) for i, p in enumerate(params)]
        optimizer = optimizer_class(groups, lr=0.1, foreach=True)
        for _ in range(3):
            for param in params:
                param.grad = torch.randn_like(param)
            with OperatorCounter() as counter:
                optimizer.step()
        results.append((params, optimizer.state_dict()))
        calls.append(counter.count)
    torch.testing.assert_close(results[1][0], results[0][0], rtol=0, atol=0)
    torch.testing.assert_close(results[1][1]["state"], results[0][1]["state"], rtol=0, atol=0)
    assert results[1][1]["param_groups"] == results[0][1]["param_groups"]
    assert calls[1] < calls[0] / 10
