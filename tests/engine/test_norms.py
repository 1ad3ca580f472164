"""BatchNorm's statistics with small batches, after an overflow, and on several processes."""

import json
from pathlib import Path

import pytest
import torch

import mmscformer
from mmscformer.checkpoint.writing import save_backbone
from mmscformer.errors import ConfigError
from mmscformer.signals import TrainingStopped

from ..helpers import assert_same_tensors, saved, tiny_backbone, tiny_config
from .faults import fault, train_in_subprocess
from .toy import toy_config

STEM, OUTPUT = "stem.0.norm.running_mean", "out_norms.0.running_mean"


@pytest.fixture
def weights():
    """A classifier's backbone, which has no output norms."""
    backbone = tiny_backbone("SCFormer", out_norm=False)
    save_backbone(backbone, Path("weights.pth"))
    return backbone.state_dict()


def recipe(shapes, options=None):
    """Two steps with a total batch of 8, in batches of 2."""
    settings = {"train_cfg": dict(max_iters=2, val_interval=9), "auto_scale_lr.base_batch_size": 8}
    return tiny_config("seg", shapes, settings | {"default_batch_size": 2} | (options or {}))


@pytest.mark.parametrize(
    ("options", "is_frozen"),
    [
        ({}, True),
        ({"train_dataloader.batch_size": 8}, False),
        ({"model.backbone.norm_eval": False}, False),
        ({"auto_scale_lr": None}, False),
    ],
)
def test_pre_trained_statistics_are_kept_where_batches_are_small(
    shapes, weights, options, is_frozen
):
    cfg = recipe(shapes)
    cfg.merge_from_dict(options)
    runner = mmscformer.train(cfg, pretrained="weights.pth")
    state = runner.model.backbone.state_dict()
    assert torch.equal(state[STEM], weights[STEM]) == is_frozen
    assert runner.run_record["frozen_statistics"] == is_frozen
    assert state[OUTPUT].any()
    assert not torch.equal(state["stem.0.norm.weight"], weights["stem.0.norm.weight"])


def test_random_weights_collect_statistics(shapes):
    assert mmscformer.train(recipe(shapes)).model.backbone.state_dict()[STEM].any()


def test_a_resumed_run_freezes_the_same_norms(shapes, weights):
    mmscformer.train(recipe(shapes), pretrained="weights.pth", work_dir="whole")
    stopping = recipe(shapes, {"custom_hooks": [fault("sigterm", 0)]})
    with pytest.raises(TrainingStopped):
        mmscformer.train(stopping, pretrained="weights.pth", work_dir="run")
    mmscformer.train(recipe(shapes), work_dir="run", resume=True)
    assert_same_tensors(*(saved(f"{run}/iter_2.pth")["state_dict"] for run in ("run", "whole")))


def test_no_pretrained_unfreezes_also_on_a_resume_and_nothing_random_stays_frozen(shapes):
    options = {"model.backbone.frozen_stages": 1, "model.backbone.norm_eval": True}
    options["optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult"] = 0.1
    with pytest.raises(ConfigError, match="--no-pretrained"):
        mmscformer.train(recipe(shapes, options), work_dir="run")
    stopping = recipe(shapes, options | {"custom_hooks": [fault("sigterm", 0)]})
    with pytest.raises(TrainingStopped) as stopped:
        mmscformer.train(stopping, pretrained=False, work_dir="run")
    first = saved(stopped.value.checkpoint)["state_dict"]
    runner = mmscformer.train(recipe(shapes, options), work_dir="run", resume=True)
    second = runner.model.state_dict()
    for key in ("backbone.stem.0.conv.weight", f"backbone.{STEM}"):
        assert not torch.equal(first[key], second[key])
    assert len({group["initial_lr"] for group in runner.optim_wrapper.param_groups}) == 1


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no loss scaler for the CPU")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_overflow_costs_one_step(accumulate):
    options = {"optim_wrapper.type": "CpuScalerWrapper", "default_hooks.checkpoint.interval": 1}
    cfg = toy_config("iter", options, [fault("nan_input", 1)])
    cfg.custom_hooks = cfg.custom_hooks[1:]  # Without the EMA, checkpoints hold the raw weights.
    assert mmscformer.train(cfg, accumulate=accumulate).iter == 12
    before, skipped, after = (saved(f"run/iter_{n}.pth")["state_dict"] for n in (1, 2, 3))
    for key in ("backbone.0.weight", "backbone.1.running_mean", "backbone.1.running_var"):
        assert torch.equal(skipped[key], before[key])
        assert not torch.equal(after[key], before[key])


@pytest.mark.process
def test_validation_on_two_processes_equals_a_test_of_the_checkpoint():
    cfg = toy_config("iter", {"train_dataloader.batch_size": 2})
    assert train_in_subprocess(cfg, ranks=2) == [0, 0]
    validated = json.loads(Path("run/run.json").read_text())["metrics"]["logit"]
    assert mmscformer.test(cfg, "run/iter_12.pth")["logit"] == pytest.approx(validated, abs=1e-6)
