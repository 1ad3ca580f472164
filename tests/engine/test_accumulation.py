from types import SimpleNamespace

import pytest
import torch
from mmengine.config import Config
from mmpretrain.datasets import RepeatAugSampler
from torch.utils.data import DataLoader

import mmscformer
from mmscformer.engine.batches import endless_indices, load_batches, with_accumulation
from mmscformer.errors import ConfigError
from mmscformer.signals import TrainingStopped

from ..helpers import assert_same_tensors, saved
from .faults import fault, train_in_subprocess
from .toy import toy_config

# Without BatchNorm and dropout, a batch's gradient is exactly the mean over its micro-batches.
# Fourteen samples end each epoch on a short update.
RECIPE = {
    "model": dict(norm=False, dropout=0.0),
    "train_dataloader.dataset": dict(size=14, noise=0),
    "auto_scale_lr": dict(base_batch_size=4),
    "optim_wrapper.optimizer.type": "SGD",
}


def assert_same_run(folders, name):
    actual, expected = (saved(f"{folder}/{name}") for folder in folders)
    for part in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(dict(actual[part]), dict(expected[part]))
    assert actual["meta"]["iter"] == expected["meta"]["iter"]
    assert actual["param_schedulers"] == expected["param_schedulers"]


@pytest.mark.parametrize(("loop", "last"), [("iter", "iter_12.pth"), ("epoch", "epoch_4.pth")])
@pytest.mark.parametrize(("batch", "accumulate"), [(2, 2), (1, "auto")])
def test_accumulation_gives_the_recipes_weights_schedule_and_ema(loop, last, batch, accumulate):
    mmscformer.train(toy_config(loop, RECIPE), work_dir="whole")
    sizes = set()

    def record(module, inputs):
        if isinstance(module, torch.nn.Tanh) and module.training:
            sizes.add(len(inputs[0]))

    cfg = toy_config(loop, RECIPE | {"train_dataloader.batch_size": batch})
    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        mmscformer.train(cfg, accumulate=accumulate, auto_scale_lr=True)
    assert sizes == {batch}
    assert_same_run(("run", "whole"), last)


def test_uneven_micro_batches_count_by_their_samples():
    options = RECIPE | {"auto_scale_lr.base_batch_size": 5, "train_dataloader.batch_size": 5}
    mmscformer.train(toy_config("iter", options), work_dir="whole")
    options["train_dataloader.batch_size"] = 2  # So the micro-batches have 2, 2 and 1 samples.
    mmscformer.train(toy_config("iter", options), accumulate="auto")
    assert_same_run(("run", "whole"), "iter_12.pth")


@pytest.mark.process
def test_a_run_moves_from_two_processes_to_one():
    options = dict(RECIPE)
    mmscformer.train(toy_config("iter", options), work_dir="whole")
    options["train_dataloader.batch_size"] = 1
    cfg = toy_config("iter", options, [fault("sigterm", 4)])
    assert train_in_subprocess(cfg, ranks=2, accumulate="auto") == [143, 143]
    mmscformer.train(toy_config("iter", options), accumulate="auto", resume=True)
    assert_same_run(("run", "whole"), "iter_12.pth")


@pytest.mark.filterwarnings("ignore:Detected call of `scheduler.step")  # It steps every batch.
def test_mmengines_own_accumulation_is_flagged_and_saves_between_updates(log):
    options = {"optim_wrapper.accumulative_counts": 2}
    mmscformer.train(toy_config("iter", options), work_dir="whole")
    assert "--accumulate keeps the recipe" in log()
    assert saved("whole/iter_4.pth")["meta"]["iter"] == 4
    with pytest.raises(TrainingStopped) as stopped:
        mmscformer.train(toy_config("iter", options, [fault("sigterm", 6)]))
    assert stopped.value.checkpoint.name == "stopped_iter_8.pth"
    mmscformer.train(toy_config("iter", options), resume=True)
    assert_same_tensors(*(saved(f"{run}/iter_12.pth")["state_dict"] for run in ("run", "whole")))


@pytest.mark.parametrize(
    ("options", "accumulate", "message"),
    [
        ({}, "auto", "base_batch_size"),
        ({}, 0, "positive integer"),
        ({"optim_wrapper.accumulative_counts": 2}, 2, "one or the other"),
    ],
)
def test_impossible_accumulation_is_refused(options, accumulate, message):
    with pytest.raises(ConfigError, match=message):
        mmscformer.train(toy_config("iter", options), accumulate=accumulate)


@pytest.mark.parametrize(
    ("gpus", "per_process", "micro_batches"),
    [(1, 2048, 16), (3, 683, 6), (5, 410, 4), (6, 341, 3), (7, 293, 3)],
)
def test_auto_comes_as_near_to_imagenets_batch_as_the_gpus_divide_it(
    gpus, per_process, micro_batches
):
    cfg = Config(dict(accumulate="auto", optim_wrapper={}))
    runner = SimpleNamespace(cfg=cfg, world_size=gpus, auto_scale_lr=dict(base_batch_size=2048))
    runner.model = torch.nn.Identity()
    assert with_accumulation(runner, dict(batch_size=128)) == (
        dict(batch_size=per_process),
        micro_batches,
    )


def test_a_micro_batch_has_no_image_twice_and_is_loaded_on_its_own(monkeypatch):
    images = range(5000)
    sent = []
    loader = DataLoader(images, 2048, sampler=RepeatAugSampler(images, seed=0), collate_fn=list)
    monkeypatch.setattr("mmscformer.engine.batches._identity", lambda b: sent.append(b) or b)
    step = next(load_batches(loader, endless_indices(loader), 0, seed=0, accumulate=16))
    assert [len(set(batch)) for batch in step] == [128] * 16
    assert len(sent) == 16
    assert len({index for batch in step for index in batch}) == 683
