"""Restores the optimiser and its schedule, following the config where that has changed."""

import copy
import warnings
from typing import Any

from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner

from ..errors import CheckpointError
from ..weights import Checkpoint


def scheduler_states(schedulers: Any) -> Any:
    """The states of a list of schedulers, or of a dict of such lists, in the same shape."""
    if isinstance(schedulers, dict):
        return {name: scheduler_states(group) for name, group in schedulers.items()}
    return [scheduler.state_dict() for scheduler in schedulers or []]


def _flat(groups: Any) -> list[Any]:
    if isinstance(groups, dict):
        return [item for group in groups.values() for item in group]
    return list(groups or [])


def _wrappers(wrapper: OptimWrapper) -> list[OptimWrapper]:
    return list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]


def _param_groups(wrapper: OptimWrapper) -> list[dict[str, Any]]:
    return [group for each in _wrappers(wrapper) for group in each.param_groups]


def describe_schedule(runner: Runner) -> dict[str, Any]:
    """The optimiser's settings and the schedulers' states. Call it before the first step."""
    settings = ("lr", "weight_decay", "momentum", "betas", "eps")
    return {
        "optimizers": [type(each.optimizer).__name__ for each in _wrappers(runner.optim_wrapper)],
        "groups": [
            {name: group[name] for name in settings if name in group}
            for group in _param_groups(runner.optim_wrapper)
        ],
        "schedulers": copy.deepcopy(scheduler_states(runner.param_schedulers)),
    }


def restore_schedule(
    runner: Runner, checkpoint: Checkpoint, with_optimizer: bool, with_schedulers: bool
) -> None:
    """Load the optimiser's state, and put the schedule where the loop now stands.

    Whichever is left out starts afresh.
    """
    configured = [
        {key: value for key, value in group.items() if key != "params"}
        for group in _param_groups(runner.optim_wrapper)
    ]
    if with_optimizer:
        _load_optimizer(runner, checkpoint)
    schedulers = _flat(runner.param_schedulers)
    states = _flat(checkpoint.contents.get("param_schedulers"))
    is_changed = checkpoint.meta.get("schedule") not in (None, runner.initial_schedule)
    if with_optimizer and with_schedulers and not is_changed and len(states) == len(schedulers):
        for scheduler, state in zip(schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        return
    if is_changed:
        runner.logger.warning(
            "The config's optimiser settings or schedule differ from the checkpoint's. "
            "From here on the run follows the config."
        )
    for group, settings in zip(_param_groups(runner.optim_wrapper), configured, strict=True):
        group.update(settings)
    if with_schedulers:
        _fast_forward(schedulers, runner.epoch, runner.iter, len(runner.train_dataloader))


def _load_optimizer(runner: Runner, checkpoint: Checkpoint) -> None:
    kind = (checkpoint.meta.get("schedule") or {}).get("optimizers")
    try:
        if kind and kind != runner.initial_schedule["optimizers"]:
            raise ValueError(f"it is that of {', '.join(kind)}")
        runner.optim_wrapper.load_state_dict(checkpoint.contents["optimizer"])
    except (ValueError, KeyError) as error:
        raise CheckpointError(
            f"The optimiser state in {checkpoint.name} does not fit the config's ({error}). "
            "Restore the config's optim_wrapper and frozen_stages, or start a new run from these "
            "weights with --cfg-options load_from=FILE."
        ) from error


def _fast_forward(schedulers: list[Any], epochs: int, iters: int, iters_per_epoch: int) -> None:
    """Step the schedulers in the loop's order, as each one scales what the others have left."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `scheduler.step")
        for done in range(1, iters + 1):
            ends_epoch = done % iters_per_epoch == 0 and done // iters_per_epoch <= epochs
            for by_epoch in (False, True) if ends_epoch else (False,):
                for scheduler in schedulers:
                    if scheduler.by_epoch == by_epoch:
                        scheduler.step()
