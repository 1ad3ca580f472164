"""What a run of days meets: too little memory, long waits, and trackers across a resume."""

import json
import re
import resource
import shlex
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from mmengine.registry import DATASETS
from torch.utils.data import get_worker_info

import mmscformer
from mmscformer.cli import main
from mmscformer.errors import DataError, ResourceError

from ..helpers import REPO, run
from .faults import fault, torchrun_variables
from .toy import ToyData, toy_config


@DATASETS.register_module()
class LargeToyData(ToyData):
    """Shared memory is a file, so a limit on file sizes makes a worker run out of it."""

    def __getitem__(self, index):
        if get_worker_info():
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        return super().__getitem__(index) | dict(ballast=torch.zeros(10_000))


def advice_in(error):
    """Return the flags in an error's message, as words."""
    return shlex.split(
        " ".join(re.findall(r"--accumulate \d+|--cfg-options(?: \S+=\w+)+", str(error)))
    )


@pytest.mark.parametrize("collate", ["default_collate", "pseudo_collate"])
def test_too_little_shared_memory_is_an_error_and_not_a_hang(collate):
    loader = dict(num_workers=1, timeout=60, collate_fn=dict(type=collate))
    options = {"train_dataloader": loader, "train_dataloader.dataset.type": "LargeToyData"}
    with pytest.raises(ResourceError, match="--shm-size"):
        mmscformer.train(toy_config("iter", options))


def test_running_out_of_memory_gives_advice_that_keeps_the_total_batch():
    with pytest.raises(ResourceError) as failure:
        mmscformer.train(toy_config("iter", faults=[fault("exhaust_memory", 4)]))
    toy_config().dump("toy.py")
    assert main(["train", "toy.py", "--resume", *advice_in(failure.value)]) == 0
    record = json.loads(Path("run/run.json").read_text())
    assert (record["total_batch"], record["accumulate"], record["finished"]) == (4, 2, True)


def test_the_advice_for_a_set_smaller_than_the_batch_works():
    cfg = toy_config("epoch", {"train_dataloader": dict(batch_size=128, drop_last=True)})
    cfg.merge_from_dict(dict(accumulate="auto", auto_scale_lr=dict(base_batch_size=2048)))
    with pytest.raises(DataError) as failure:
        mmscformer.train(cfg)
    cfg.dump("toy.py")
    assert main(["train", "toy.py", *advice_in(failure.value)]) == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_processes_wait_hours_for_each_other(monkeypatch, device):
    def join(backend=None, timeout=None, **_):
        raise InterruptedError(timeout)

    for name, value in torchrun_variables(2)[0].items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("mmscformer.engine.runner.device_type", lambda: device)
    monkeypatch.setattr("torch.cuda.set_device", lambda _: None)
    monkeypatch.setattr("torch.distributed.init_process_group", join)
    with pytest.raises(InterruptedError) as joined:
        mmscformer.train(toy_config(), launcher="pytorch")
    assert joined.value.args[0] >= timedelta(hours=2)


@pytest.mark.process
def test_a_resumed_run_continues_its_wandb_and_mlflow_runs(other_libraries):
    backends = [dict(type="WandbVisBackend"), dict(type="MLflowVisBackend", run_name="mine")]
    options = {"visualizer": dict(type="Visualizer", vis_backends=backends)}
    options["default_hooks.logger"] = dict(type="LoggerHook", interval=1)
    toy_config("iter", options, [fault("sigterm", 4)]).dump("stopping.py")
    toy_config("iter", options).dump("toy.py")
    env = dict(PYTHONPATH=f"{REPO}:{other_libraries}", HOME=str(Path.cwd()))
    env |= dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    env |= dict(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true")
    run(sys.executable, "-m", "mmscformer", "train", "stopping.py", status=143, **env)
    run(sys.executable, "-m", "mmscformer", "train", "toy.py", "--resume", **env)
    wandb_runs = [path.name for path in Path("run").glob("*/vis_data/wandb/offline-*/run-*.wandb")]
    assert len(wandb_runs) == 2
    assert len(set(wandb_runs)) == 1
    (losses,) = Path("run").glob("*/vis_data/*/*/metrics/loss")
    steps = [int(line.split()[2]) for line in losses.read_text().splitlines()]
    assert steps == list(range(1, 13))
