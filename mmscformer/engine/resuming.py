"""Puts a run back in the state that a checkpoint records."""

from typing import Any

from mmengine.runner import EpochBasedTrainLoop, Runner

from ..errors import CheckpointError
from ..weights.records import Meta
from .checkpoint_format import TRANSIENT_INFO
from .mmengine_private import set_position
from .parts import total_batch

_FINE_TUNE = "To start a new run from its weights, use --cfg-options load_from=FILE."


def restore_position(runner: Runner, meta: Meta, name: str) -> None:
    """Move the loop to the checkpoint's step, if a step still means what it did."""
    loop = runner.train_loop
    if meta.get("total_batch") not in (None, total_batch(runner)):
        raise CheckpointError(
            f"{name} was trained at a total batch of {meta['total_batch']}, and this run has "
            f"{total_batch(runner)}, so the schedule would no longer fit. Restore that total with "
            f"--accumulate, the batch size or the number of GPUs. {_FINE_TUNE}"
        )
    if isinstance(loop, EpochBasedTrainLoop):
        length = len(runner.train_dataloader)
        if (start := meta.get("epoch_start_iter")) is not None:
            fits = meta["iters_per_epoch"] == length
        else:
            start = meta["epoch"] * length
            fits = start <= meta["iter"] <= start + length
        if not fits:
            raise CheckpointError(
                f"{name} is at iteration {meta['iter']} after {meta['epoch']} epochs, from a run "
                f"whose epochs were not {length} iterations long as they are now: the training "
                f"set or the total batch has changed. Restore it. {_FINE_TUNE}"
            )
        loop.epoch_start_iter = start
        is_finished = meta["epoch"] >= loop.max_epochs
    else:
        is_finished = meta["iter"] >= loop.max_iters
    set_position(loop, meta["epoch"], meta["iter"])
    loop.is_restored = True
    if is_finished:
        runner.logger.warning(f"{name} is at the end of the schedule: nothing is left to train.")
    is_pending = is_finished or meta.get("validation_pending", False)
    loop.validation_pending = is_pending and runner.val_loop is not None


def restore_message_hub(runner: Runner, checkpoint: dict[str, Any]) -> None:
    for key, value in checkpoint.get("message_hub", {}).get("runtime_info", {}).items():
        if key not in TRANSIENT_INFO:
            runner.message_hub.update_info(key, value)
