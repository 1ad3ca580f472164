import signal
from pathlib import Path

import pytest
import torch

import mmscformer
from mmscformer.errors import CheckpointError, ConfigError, DivergenceError
from mmscformer.signals import TrainingStopped

from ..helpers import assert_same_tensors, saved
from .faults import fault, train_in_subprocess
from .toy import toy_config

KEEP_ONE = {"default_hooks.checkpoint.max_keep_ckpts": 1}
BEST = {
    "default_hooks.checkpoint.save_best": "acc",
    "val_evaluator.scores": [(3, 0.5), (6, 0.9), (9, 0.7), (12, 0.8)],
}


def files(folder="run"):
    return sorted(path.name for path in Path(folder).glob("*.pth"))


def test_rotation_and_best():
    mmscformer.train(toy_config("iter", BEST | {"default_hooks.checkpoint.max_keep_ckpts": 2}))
    assert files() == ["best_acc_iter_6.pth", "iter_12.pth", "iter_9.pth"]
    assert Path("run/last_checkpoint").read_text() == str(Path("run/iter_12.pth").absolute())
    best = saved("run/best_acc_iter_6.pth")
    assert best["meta"]["best"]["score"] == pytest.approx(0.9)
    assert "optimizer" not in best


@pytest.mark.process
@pytest.mark.parametrize(
    ("action", "status", "left"),
    [
        ("sigkill_while_writing", -signal.SIGKILL, ["iter_3.pth"]),
        ("sigkill_after_rename", -signal.SIGKILL, ["iter_3.pth", "iter_6.pth"]),
        ("fill_disk", 1, ["iter_3.pth"]),
    ],
)
def test_a_failed_save_leaves_the_last_good_checkpoint(action, status, left):
    faults = [fault(action, 5, when="after_train_iter")]
    assert train_in_subprocess(toy_config("iter", KEEP_ONE, faults)) == status
    assert files() == left
    assert saved("run/iter_3.pth")["meta"]["iter"] == 3
    if action == "fill_disk":
        assert "iter_6.pth" in Path("error.txt").read_text()
        assert "File too large" in Path("error.txt").read_text()
    assert mmscformer.train(toy_config("iter", KEEP_ONE), resume=True).iter == 12
    assert files() == ["iter_12.pth"]
    assert not list(Path("run").glob(".*.partial"))


@pytest.mark.process
@pytest.mark.parametrize("action", ["sigkill_while_writing", "fill_disk"])
def test_a_failed_save_of_the_best_keeps_the_previous_best_and_the_latest(action):
    faults = [fault(action, 6, when="before_val")]
    assert train_in_subprocess(toy_config("iter", BEST | KEEP_ONE, faults)) != 0
    assert files() == ["best_acc_iter_3.pth", "iter_6.pth"]
    assert [saved(f"run/{name}")["meta"]["iter"] for name in files()] == [3, 6]


def test_the_best_score_survives_a_resume_in_a_moved_folder():
    with pytest.raises(TrainingStopped):
        mmscformer.train(toy_config("iter", BEST | KEEP_ONE, [fault("sigterm", 7)]))
    Path("run").rename("moved")
    mmscformer.train(toy_config("iter", BEST | KEEP_ONE), work_dir="moved", resume=True)
    assert files("moved") == ["best_acc_iter_6.pth", "iter_12.pth"]


@pytest.mark.parametrize(
    ("injected", "message"),
    [
        (fault("nan_input", 4), r"iteration 5: the loss is not finite \(loss, loss_cls\)"),
        (fault("nan_input", 5), "iteration 6: the loss"),
        (
            fault("nan_gradient", 5),
            "iteration 6: there are non-finite weights in backbone.0.weight",
        ),
    ],
)
def test_divergence_stops_the_run_and_keeps_the_good_checkpoint(injected, message):
    with pytest.raises(DivergenceError, match=f"(?s){message}.*learning rate"):
        mmscformer.train(toy_config("iter", KEEP_ONE, [injected]))
    assert files() == ["iter_3.pth"]
    assert all(tensor.isfinite().all() for tensor in saved("run/iter_3.pth")["state_dict"].values())


@pytest.mark.process
@pytest.mark.parametrize(
    "injected",
    [fault("nan_input", 4, rank=1), fault("nan_weight", 5, rank=1, when="after_train_iter")],
)
def test_divergence_on_one_rank_stops_all(injected):
    assert train_in_subprocess(toy_config("iter", KEEP_ONE, [injected]), ranks=2) == [1, 1]
    assert "another process" in Path("error0.txt").read_text()
    assert files() == ["iter_3.pth"]


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no loss scaler for the CPU")
def test_steps_that_the_loss_scaler_skips_are_no_failure_unless_they_persist():
    options = {"optim_wrapper.type": "CpuScalerWrapper", "model.norm": False}
    runner = mmscformer.train(toy_config("iter", options, [fault("nan_input", 4, steps=2)]))
    assert runner.iter == 12
    assert runner.optim_wrapper.loss_scaler.get_scale() == 2**14
    options["train_cfg"] = dict(max_iters=99, val_interval=99)
    cfg = toy_config("iter", options, [fault("nan_input", 4, steps=99)])
    with pytest.raises(DivergenceError, match="30 steps in a row"):
        mmscformer.train(cfg, restart=True)


def test_a_fresh_start_leaves_earlier_checkpoints_alone():
    mmscformer.train(toy_config())
    before = {path: path.read_bytes() for path in Path("run").glob("*.p*")}
    other = toy_config("iter", {"randomness.seed": 4})
    with pytest.raises(CheckpointError, match=r"already holds.*--resume.*--restart"):
        mmscformer.train(other)
    assert {path: path.read_bytes() for path in Path("run").glob("*.p*")} == before
    mmscformer.train(other, restart=True)
    (kept,) = Path("run").glob("before_*")
    assert (kept / "iter_12.pth").read_bytes() == before[Path("run/iter_12.pth")]
    assert saved("run/iter_12.pth")["meta"]["seed"] == 4


def test_weights_kept_in_the_work_directory_are_not_in_the_way():
    Path("run").mkdir()
    weights = mmscformer.train(toy_config(), work_dir="first").model.state_dict()
    torch.save(weights, "run/start.pth")
    mmscformer.train(toy_config("iter", KEEP_ONE | {"load_from": "run/start.pth"}))
    assert files() == ["iter_12.pth", "start.pth"]
    assert_same_tensors(saved("run/start.pth"), weights)


def test_weights_with_a_checkpoints_name_are_in_the_way():
    Path("run").mkdir()
    torch.save({"weight": torch.ones(1)}, "run/iter_3.pth")
    with pytest.raises(CheckpointError, match="already holds"):
        mmscformer.train(toy_config())


def test_a_config_in_the_work_directory_is_not_overwritten():
    text = f"# my notes\n{toy_config().pretty_text}"
    Path("mine.py").write_text(text)
    mmscformer.train("mine.py", work_dir=".")
    assert Path("mine.py").read_text() == text


def test_a_mistyped_hook_argument_fails_before_the_first_step():
    with pytest.raises(ConfigError, match="no option intervall"):
        mmscformer.train(toy_config("iter", {"+default_hooks.checkpoint.intervall": 1}))
