import pytest
import torch

import mmscformer
from mmscformer.engine import TrainingStopped
from mmscformer.errors import ConfigError

from ..helpers import assert_same_tensors, saved
from .faults import fault, train_apart
from .toy import toy_config

# Without BatchNorm and dropout, a batch's gradient is exactly the mean of its pieces'. Fourteen
# samples end each epoch on a short update.
RECIPE = {
    "model": dict(norm=False, dropout=0.0),
    "train_dataloader.dataset.size": 14,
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

    def note(module, inputs):
        if isinstance(module, torch.nn.Tanh) and module.training:
            sizes.add(len(inputs[0]))

    cfg = toy_config(loop, RECIPE | {"train_dataloader.batch_size": batch})
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        mmscformer.train(cfg, accumulate=accumulate, auto_scale_lr=True)
    assert sizes == {batch}
    assert_same_run(("run", "whole"), last)


@pytest.mark.process
def test_a_run_moves_from_two_processes_to_one():
    options = RECIPE | {"train_dataloader.dataset.noise": 0}
    mmscformer.train(toy_config("iter", options), work_dir="whole")
    options["train_dataloader.batch_size"] = 1
    cfg = toy_config("iter", options, [fault("sigterm", 4)])
    assert train_apart(cfg, ranks=2, accumulate="auto") == [143, 143]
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
        ({"auto_scale_lr.base_batch_size": 6}, "auto", "6, is not a multiple of this run's 4"),
        ({}, 0, "positive integer"),
        ({"optim_wrapper.accumulative_counts": 2}, 2, "one or the other"),
    ],
)
def test_impossible_accumulation_is_refused(options, accumulate, message):
    with pytest.raises(ConfigError, match=message):
        mmscformer.train(toy_config("iter", options), accumulate=accumulate)
