"""A GPU idles whenever the host waits for it, so our code must add no such wait to a step."""

import runpy

import pytest
import torch

from ..helpers import REPO, tiny_config

step_calls = runpy.run_path(REPO / "benchmarks/step_calls.py")


def test_the_counter_by_hand():
    weights, on_host = torch.ones(3), torch.ones(3)
    with step_calls["SyncCounter"]([weights]) as syncs:
        doubled = weights * 2 + weights.new_zeros(3)
        on_host.sum().item()
        assert not syncs.counts
        assert doubled.cpu()[0].item() == 2  # One wait, for the copy.
        assert doubled[doubled > 0].all()  # Two: the shape, and the truth value.
        on_host.to(weights.device).tolist()  # Two: there and back.
    assert syncs.counts.total() == 5


@pytest.mark.parametrize("task", ["det", "seg"])
@pytest.mark.parametrize("optimizer", ["AdamW", "MuonWithAdamW"])
def test_a_step_waits_less_often_than_under_mmengines_runner(shapes, task, optimizer):
    options = {"optim_wrapper.optimizer.type": optimizer}
    ours = step_calls["count_step"](tiny_config(task, shapes, options)).syncs.counts
    cfg = tiny_config(task, shapes)
    cfg.runner_type = "Runner"
    stock = step_calls["count_step"](cfg).syncs.counts
    assert ours["mmscformer"] == 1  # All the logged values at once.
    assert stock["mmscformer"] == 0  # So the backbone and our heads' parts have none.
    assert ours["mmscformer"] + ours["mmengine"] < stock["mmengine"]
