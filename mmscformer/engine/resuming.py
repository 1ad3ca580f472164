"""Puts a run back in the state that a checkpoint records."""

from typing import Any

from mmengine.runner import EpochBasedTrainLoop

from ..errors import CheckpointError
from .checkpoint_format import TRANSIENT_INFO

_FINE_TUNE = "To start a new run from its weights, use --cfg-options load_from=FILE."


def restore_position(runner: Any, meta: dict[str, Any], name: str) -> None:
    """Move the loop to the checkpoint's step, if a step still means what it did."""
    loop = runner.train_loop
    if meta.get("total_batch") not in (None, runner.total_batch):
        raise CheckpointError(
            f"{name} was trained at a total batch of {meta['total_batch']}, and this run has "
            f"{runner.total_batch}, so the schedule would no longer fit. Restore that total with "
            f"--accumulate, the batch size or the number of GPUs. {_FINE_TUNE}"
        )
    if isinstance(loop, EpochBasedTrainLoop):
        length = len(runner.train_dataloader)
        if meta.get("epoch_start_iter") is not None:
            start, fits = meta["epoch_start_iter"], meta["iters_per_epoch"] == length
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
    loop._epoch, loop._iter = meta["epoch"], meta["iter"]
    if is_finished:
        runner.logger.warning(f"{name} is at the end of the schedule: nothing is left to train.")
    is_pending = is_finished or meta.get("validation_pending", False)
    loop.validation_pending = is_pending and runner.val_loop is not None


def restore_message_hub(runner: Any, checkpoint: dict[str, Any]) -> None:
    for key, value in checkpoint.get("message_hub", {}).get("runtime_info", {}).items():
        if key not in TRANSIENT_INFO:
            runner.message_hub.update_info(key, value)
