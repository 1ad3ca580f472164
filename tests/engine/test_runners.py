"""Our loops and hook under mmengine's Runner, and mmengine's arguments to ours."""

from pathlib import Path

import pytest
import torch
from mmengine.registry import LOOPS
from mmengine.runner import IterBasedTrainLoop, Runner

import mmscformer
from mmscformer.engine.runner import MMSCFormerRunner
from mmscformer.errors import CheckpointError, ConfigError
from mmscformer.signals import TrainingStopped

from ..helpers import assert_same_tensors, saved
from .faults import fault
from .test_accumulation import RECIPE, assert_same_run
from .test_resuming import LAST, assert_same_end, both_loops
from .toy import ToyModel, toy_config


def config_with_our_types(loop, options=None, faults=()):
    cfg = toy_config(loop, options, faults)
    cfg.train_cfg.pop("by_epoch", None)
    cfg.train_cfg.type = f"Resumable{loop.title()}Loop"
    cfg.default_hooks.checkpoint.type = "SafeCheckpointHook"
    return cfg


@both_loops
def test_the_stock_runner_stops_and_resumes_as_ours_does(loop):
    best = {"default_hooks.checkpoint.save_best": "acc", "val_evaluator.scores": [(9, 1.0)]}
    # By default our Runner picks the fused kernel, which rounds differently.
    best["optim_wrapper.optimizer"] = dict(type="AdamW", lr=0.05, foreach=False, _delete_=True)
    mmscformer.train(toy_config(loop, best), work_dir="whole")
    with pytest.raises(TrainingStopped):
        Runner.from_cfg(config_with_our_types(loop, best, [fault("sigterm", 4)])).train()
    assert saved("run/stopped_iter_5.pth")["meta"]["format_version"] == 1
    Runner.from_cfg(
        config_with_our_types(loop, best | {"resume": True, "randomness.seed": None})
    ).train()
    assert_same_end(LAST[loop])
    names = [sorted(path.name for path in Path(run).glob("*.pth")) for run in ("run", "whole")]
    assert names[0] == names[1]
    assert names[0][0].startswith("best_acc")


def test_a_new_stock_run_leaves_anothers_best_alone():
    for step, score in ((3, 0.9), (6, 0.5), (9, 0.95)):
        best = {"default_hooks.checkpoint.save_best": "acc", "train_cfg.val_begin": step}
        Runner.from_cfg(
            config_with_our_types("iter", best | {"val_evaluator.scores": [(step, score)]})
        ).train()
    assert len(list(Path("run").glob("best_*"))) == 3


@both_loops
@pytest.mark.parametrize("runner_class", [Runner, MMSCFormerRunner])
def test_our_loops_accumulate_when_named(loop, runner_class):
    mmscformer.train(toy_config(loop, RECIPE), work_dir="whole")
    options = {"train_dataloader.batch_size": 2, "accumulate": "auto", "auto_scale_lr.enable": True}
    runner_class.from_cfg(config_with_our_types(loop, RECIPE | options)).train()
    assert_same_run(("run", "whole"), LAST[loop])


@LOOPS.register_module()
class SomeoneElsesLoop(IterBasedTrainLoop):
    pass


def test_a_loop_that_cannot_accumulate_is_refused():
    with pytest.raises(ConfigError, match="--accumulate needs"):
        mmscformer.train(toy_config("iter", {"train_cfg.type": "SomeoneElsesLoop"}), accumulate=2)


def test_intervals_may_change_and_the_best_metric_be_left_to_the_hook():
    options = {"train_cfg": dict(val_interval=6, dynamic_intervals=[(8, 2)])}
    options["default_hooks.checkpoint"] = dict(save_best="auto", rule="less")
    validated = []
    runner = MMSCFormerRunner.from_cfg(toy_config("iter", options))
    runner.checkpoint_hook.before_val = lambda runner: validated.append(runner.iter)
    runner.train()
    assert validated == [6, 8, 10, 12]
    assert list(runner.checkpoint_hook.best) == ["logit"]


@pytest.mark.parametrize(
    ("arguments", "optimiser_steps", "last_lr"),
    [
        ({}, 12, 0.05 * 0.01),
        (dict(resume_optimizer=False), 6, 0.05 * 0.01),
        (dict(resume_param_scheduler=False), 12, 0.05 * 0.1),  # Six steps from its start.
    ],
)
def test_resume_takes_only_what_it_is_asked_to(arguments, optimiser_steps, last_lr):
    mmscformer.train(toy_config(), work_dir="first")
    if not arguments.get("resume_optimizer", True):
        contents = saved("first/iter_6.pth")
        del contents["optimizer"]
        torch.save(contents, "first/iter_6.pth")
    runner = MMSCFormerRunner.from_cfg(toy_config())
    runner.resume("first/iter_6.pth", **arguments)
    runner.train()
    assert not Path("run/iter_6.pth").exists()
    assert saved("run/iter_12.pth")["optimizer"]["state"][0]["step"] == optimiser_steps
    assert runner.optim_wrapper.get_lr()["lr"] == [pytest.approx(last_lr)]


def test_load_checkpoint_revises_keys_and_maps_locations():
    state = ToyModel().state_dict()
    torch.save({key.replace("head", "fc"): tensor for key, tensor in state.items()}, "w.pth")
    runner = MMSCFormerRunner.from_cfg(toy_config("iter", {"custom_hooks": []}))
    locations = set()
    with pytest.raises(CheckpointError, match=r"fc\.weight"):
        runner.load_checkpoint("w.pth")
    runner.load_checkpoint(
        "w.pth",
        lambda storage, location: locations.add(location) or storage,
        revise_keys=[("^fc", "head")],
    )
    assert_same_tensors(runner.model.state_dict(), state)
    assert locations == {"cpu"}


def test_save_checkpoint_goes_through_a_backend_that_is_named(monkeypatch):
    from mmengine.fileio import LocalBackend

    runner = mmscformer.train(toy_config())
    stored = []
    monkeypatch.setattr(LocalBackend, "put", lambda self, data, path: stored.append(path))
    runner.save_checkpoint("bucket", "a.pth", backend_args=dict(backend="local"))
    assert stored == ["bucket/a.pth"]


@pytest.mark.parametrize("resume", [True, "run/iter_12.pth"])
def test_a_resume_reads_its_checkpoint_once(resume, files_read):
    mmscformer.train(toy_config())
    mmscformer.train(toy_config(), resume=resume)
    assert files_read == ["iter_12.pth"]
