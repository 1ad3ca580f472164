import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

import mmscformer
from mmscformer.errors import CheckpointError
from mmscformer.signals import TrainingStopped

from ..helpers import TEST_DATA, assert_same_tensors, run, saved, tiny_config
from .faults import fault, train_in_subprocess
from .toy import ToyData, toy_config

LAST = {"iter": "iter_12.pth", "epoch": "epoch_4.pth"}
both_loops = pytest.mark.parametrize("loop", LAST)
WORKERS = {"train_dataloader": dict(num_workers=2, persistent_workers=True)}


def assert_same_end(name, folders=("run", "whole")):
    resumed, whole = (saved(f"{folder}/{name}") for folder in folders)
    for part in {"state_dict", "ema_state_dict"} & set(whole):
        assert_same_tensors(resumed[part], whole[part])
    assert resumed["param_schedulers"] == whole["param_schedulers"]


def stop(cfg, **keywords):
    with pytest.raises(TrainingStopped) as stopped:
        mmscformer.train(cfg, **keywords)
    return stopped.value.checkpoint


@both_loops
@pytest.mark.parametrize(
    ("iteration", "when", "saved_at"),
    [
        (0, "before_train_iter", 1),
        (4, "before_train_iter", 5),
        (5, "before_train_iter", 6),  # An epoch's last step.
        (6, "after_val_iter", 6),  # With the EMA weights swapped in.
        (11, "before_train_iter", 12),
    ],
)
def test_stopping_anywhere_changes_nothing(loop, iteration, when, saved_at):
    expected = mmscformer.train(toy_config(loop), work_dir="whole").train_loop.metrics
    handler = signal.getsignal(signal.SIGTERM)
    checkpoint = stop(toy_config(loop, faults=[fault("sigterm", iteration, when=when)]))
    assert checkpoint.name == f"stopped_iter_{saved_at}.pth"
    assert signal.getsignal(signal.SIGTERM) == handler
    ToyData.loaded = 0
    # Without a seed in the config, the checkpoint's must be used.
    runner = mmscformer.train(toy_config(loop, {"randomness.seed": None}), resume=True)
    assert_same_end(LAST[loop])
    assert runner.train_loop.metrics == expected
    validations = sum(step >= saved_at for step in (3, 6, 9, 12))
    assert ToyData.loaded == 4 * (12 - saved_at) + 12 * validations


@pytest.mark.process
@both_loops
@pytest.mark.parametrize(
    ("action", "status"), [("sigterm_group", 143), ("ctrl_c", 130), ("sigkill", -9)]
)
def test_signals_to_a_job_with_workers(loop, action, status):
    options = WORKERS | {"train_dataloader.batch_size": 2, "train_dataloader.prefetch_factor": 1}
    if action == "sigkill":
        options = {}  # Workers outlive a killed parent for some seconds.
    assert train_in_subprocess(toy_config(loop, options), work_dir="whole") == 0
    assert train_in_subprocess(toy_config(loop, options, [fault(action, 7)])) == status
    assert Path("run/stopped_iter_8.pth").exists() == (action != "sigkill")
    assert (
        train_in_subprocess(
            toy_config(loop, options | {"train_dataloader.num_workers": 0}), resume=True
        )
        == 0
    )
    assert_same_end(LAST[loop])
    assert not list(Path("run").glob("stopped*"))


@pytest.mark.process
@both_loops
@pytest.mark.parametrize("when", ["before_train_iter", "before_val"])
def test_a_signal_to_one_rank_stops_and_resumes_all(loop, when):
    # On the CPU each rank has BatchNorm statistics of its own, and rank 0's are saved.
    options = {"train_dataloader.batch_size": 2, "randomness.diff_rank_seed": True}
    assert train_in_subprocess(toy_config(loop, options), ranks=2, work_dir="whole") == [0, 0]
    faults = [fault("sigterm", 6, rank=1, when=when)]
    assert train_in_subprocess(toy_config(loop, options, faults), ranks=2) == [143, 143]
    assert train_in_subprocess(toy_config(loop, options), ranks=2, resume=True) == [0, 0]
    assert_same_end(LAST[loop])


@pytest.mark.process
@pytest.mark.parametrize(("task", "last"), [("det", "epoch_2.pth"), ("seg", "iter_6.pth")])
def test_real_tasks_resume_bit_for_bit(shapes, task, last):
    cfg = tiny_config(task, shapes, WORKERS | {"model.backbone.drop_path_rate": 0.2})
    assert train_in_subprocess(cfg, work_dir="whole") == 0
    stopping = {"custom_hooks": [fault("sigterm_group", 3)]}
    assert train_in_subprocess(cfg, work_dir="run", cfg_options=stopping) == 143
    # Weights that have since gone must not block the resume.
    assert train_in_subprocess(cfg, work_dir="run", resume=True, pretrained="gone.pth") == 0
    assert_same_end(last)


def test_an_iteration_loop_over_a_finite_sampler_resumes_too():
    options = {"train_dataloader.sampler.type": "DefaultSampler"}
    mmscformer.train(toy_config("iter", options), work_dir="whole")
    stop(toy_config("iter", options, [fault("sigterm", 6)]))
    mmscformer.train(toy_config("iter", options), resume=True)
    assert_same_end("iter_12.pth")


def test_an_epoch_loop_that_saves_by_iteration_resumes_from_each_file():
    cfg = toy_config("epoch", {"default_hooks.checkpoint": dict(by_epoch=False, interval=2)})
    mmscformer.train(cfg, work_dir="whole")
    for step in (4, 6):  # Inside an epoch, and at one's end before its scheduler has stepped.
        mmscformer.train(cfg, work_dir=f"from{step}", resume=f"whole/iter_{step}.pth")
        assert_same_end("iter_12.pth", (f"from{step}", "whole"))


def test_a_late_resume_loads_no_earlier_batch():
    checkpoint = saved(stop(toy_config("iter", faults=[fault("sigterm", 0)])))
    checkpoint["meta"]["iter"] = 30_000
    torch.save(checkpoint, "run/iter_30000.pth")
    ToyData.loaded = 0
    options = {"train_cfg": dict(max_iters=30_002, val_begin=99_999)}
    assert mmscformer.train(toy_config("iter", options), resume=True).iter == 30_002
    assert ToyData.loaded == 2 * 4


@pytest.mark.parametrize("pointer", [None, "", "/gone/iter_3.pth"])
def test_the_newest_whole_checkpoint_is_found_in_a_moved_folder(log, pointer):
    mmscformer.train(toy_config(), work_dir="whole")
    shutil.copytree("whole", "run")
    Path("run/last_checkpoint").unlink()
    if pointer is not None:
        Path("run/last_checkpoint").write_text(pointer)
    Path("run/iter_12.pth").write_bytes(Path("run/iter_12.pth").read_bytes()[:-200])
    weights = saved("run/iter_9.pth")["state_dict"]["head.weight"].numpy().tobytes()
    Path("run/iter_9.pth").write_bytes(
        Path("run/iter_9.pth").read_bytes().replace(weights, weights[::-1])
    )
    Path("run/iter_3.pth").touch()
    mmscformer.train(toy_config(), resume=True)
    assert "iter_12.pth is truncated" in log()
    assert "iter_9.pth is corrupt" in log()
    assert "run/iter_6.pth after" in log()
    assert_same_end("iter_12.pth")


def test_nothing_to_resume_gives_a_warning(log):
    assert mmscformer.train(toy_config(), resume=True).iter == 12
    assert "WARNING There is no checkpoint to resume" in log()


def test_weights_only_files_are_refused_with_the_alternative():
    mmscformer.train(toy_config("iter", {"default_hooks.checkpoint.save_optimizer": False}))
    for resume in (True, "run/iter_6.pth"):
        with pytest.raises(CheckpointError, match=r"weights only.*load_from=FILE"):
            mmscformer.train(toy_config(), resume=resume)


def test_resuming_an_older_file_does_not_overwrite_later_ones():
    mmscformer.train(toy_config())
    with pytest.raises(CheckpointError, match=r"later than.*iter_12\.pth"):
        mmscformer.train(toy_config(), resume="run/iter_6.pth")
    mmscformer.train(toy_config(), resume="run/iter_6.pth", restart=True)
    assert sorted(path.name for path in Path("run").glob("before_*/*.pth")) == [
        "iter_12.pth",
        "iter_9.pth",
    ]


def test_resume_beside_load_from_continues_the_work_directory(log):
    """As mmseg's tool asks for it: resume=True, with the config's load_from left in place."""
    mmscformer.train(toy_config(), work_dir="base")
    options = {"load_from": "base/iter_3.pth"}
    mmscformer.train(toy_config("iter", options), work_dir="whole")
    stop(toy_config("iter", options, [fault("sigterm", 7)]), resume=True)
    RUNNERS.build(
        toy_config("iter", options | {"resume": True, "runner_type": "MMSCFormerRunner"})
    ).train()
    assert "stopped_iter_8.pth after" in log()
    assert_same_end("iter_12.pth")


@both_loops
def test_a_changed_schedule_takes_effect(loop, log):
    def options(lr):
        decay = dict(type="PolyLR", by_epoch=loop == "epoch", eta_min=0, end=20)
        return {"optim_wrapper.optimizer.lr": lr, "param_scheduler": [decay]}

    stop(toy_config(loop, options(0.05), [fault("sigterm", 6)]))
    runner = mmscformer.train(toy_config(loop, options(0.01)), resume=True)
    steps = 12 if loop == "iter" else 4
    assert runner.optim_wrapper.get_lr()["lr"] == [pytest.approx(0.01 * (1 - steps / 19))]
    assert "the run follows the config" in log()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_dataloader.batch_size": 2}, "total batch of 4, but this run has 2"),
        ({"train_dataloader.dataset.size": 20}, "not 5 iterations long"),
        ({"train_dataloader.dataset.classes": ["high", "low"]}, "other classes"),
        ({"optim_wrapper.optimizer.type": "SGD"}, "saved by AdamW"),
        ({"model.outputs": 3}, "head.weight"),
    ],
)
def test_a_checkpoint_of_a_different_run_is_refused(options, message):
    stop(toy_config("epoch", faults=[fault("sigterm", 4)]))
    with pytest.raises(CheckpointError, match=message):
        mmscformer.train(toy_config("epoch", options), resume=True)


@both_loops
def test_a_stock_mmengine_run_resumes_and_its_config_text_is_never_run(loop):
    Runner.from_cfg(toy_config(loop)).train()
    Path("run", LAST[loop]).unlink()
    newest = "run/iter_9.pth" if loop == "iter" else "run/epoch_3.pth"
    checkpoint = torch.load(newest, weights_only=False)
    program = "open('ran', 'w').close()"
    checkpoint["meta"].update(config=program, cfg=program)
    checkpoint["message_hub"]["runtime_info"]["cfg"] = program
    torch.save(checkpoint, newest)
    runner = mmscformer.train(toy_config(loop), resume=True)
    mmscformer.test(toy_config(loop), newest)
    assert not Path("ran").exists()
    assert program.encode() not in Path("run", LAST[loop]).read_bytes()
    assert runner.optim_wrapper.get_lr()["lr"] == [pytest.approx(0.05 * 0.01)]
    assert saved(f"run/{LAST[loop]}")["optimizer"]["state"][0]["step"] == 12


def test_format_1_still_resumes():
    """The file is frozen: if this fails, the code needs a migration."""
    from .format_1 import format_1_config

    runner = mmscformer.train(format_1_config(), resume=TEST_DATA / "format_1.pth")
    expected = saved(TEST_DATA / "format_1_end.pth")
    assert runner.iter == 6
    torch.testing.assert_close(
        dict(saved("run/epoch_2.pth")["state_dict"]), expected, atol=1e-4, rtol=1e-3
    )


def test_resume_on_the_first_start_of_a_fine_tuning_config_does_not_resume_its_source():
    mmscformer.train(toy_config(), work_dir="base")
    toy_config("iter", {"load_from": "base/iter_12.pth"}).dump("tune.py")
    mmscformer.train("tune.py", cfg_options={"resume": True})
    assert Path("run/iter_3.pth").exists()


def test_going_back_sets_the_abandoned_best_aside():
    options = {"default_hooks.checkpoint.save_best": "acc", "val_evaluator.scores": [(9, 1.0)]}
    mmscformer.train(toy_config("iter", options))
    options["val_evaluator.scores"] = [(12, 0.5)]
    mmscformer.train(toy_config("iter", options), resume="run/iter_6.pth", restart=True)
    assert [path.name for path in Path("run").glob("best*")] == ["best_acc_iter_12.pth"]
    assert [path.name for path in Path("run").glob("before_*/best*")] == ["best_acc_iter_9.pth"]


WORKER_WITH_A_THREAD = """
import faulthandler, multiprocessing, os, sys, threading, time
import mmscformer
from mmscformer.engine import MMSCFormerRunner

multiprocessing.set_start_method(sys.argv[1])
# Some libraries start a thread in each forked process, before a worker can prepare itself.
os.register_at_fork(
    after_in_child=lambda: threading.Thread(target=time.sleep, args=[99], daemon=True).start()
)
settings = dict(dataset=[1, 2], sampler=[0, 1], num_workers=1, persistent_workers=True)
loader = MMSCFormerRunner.build_dataloader(settings)
print(list(loader), flush=True)
if sys.argv[2] == "killed":
    os.kill(os.getpid(), 9)
faulthandler.dump_traceback_later(30, exit=True)
"""


@pytest.mark.process
@pytest.mark.parametrize(
    ("start_method", "end", "status"),
    [("fork", "exits", 0), ("forkserver", "exits", 0), ("forkserver", "killed", -9)],
)
def test_validation_workers_end_with_their_script(start_method, end, status):
    # A worker that lived on would keep the output open, and this would time out.
    output = run(sys.executable, "-c", WORKER_WITH_A_THREAD, start_method, end, status=status)
    assert "[[1], [2]]" in output
