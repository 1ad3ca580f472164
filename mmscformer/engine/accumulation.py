"""Gradient accumulation in which one iteration is still one update.

The loader's batch is made ``accumulate`` times larger and is run in pieces. Lengths, schedules,
intervals and EMA all count iterations, so none of them needs rescaling.
"""

import math

import torch
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from ..errors import ConfigError
from .batches import Batch, LoaderSource
from .mmengine_private import begin_update, replace_train_loader
from .parts import bare_model, recipe_batch

UNSUITED = (
    "--accumulate needs an epoch or iteration loop of mmengine's or ours, and no "
    "optim_wrapper.accumulative_counts. Remove one or the other."
)


def with_accumulation(runner: Runner, loader: LoaderSource) -> tuple[LoaderSource, int]:
    """The loader for one process's share of an update, and the micro-batches in that share."""
    requested = runner.cfg.get("accumulate")
    total = _default_total_batch(runner, loader) if requested is None else None
    if total is None and requested in (None, 1):
        return loader, 1
    if not isinstance(loader, dict) or _uses_stock_accumulation(runner):
        raise ConfigError(UNSUITED)
    size = loader.get("batch_size", 1)
    if requested == "auto" and (total := recipe_batch(runner)) is None:
        raise ConfigError(
            "accumulate='auto' needs the recipe's total batch, and the config has no "
            "auto_scale_lr.base_batch_size. Set that, or give a number."
        )
    if total is not None:
        share = max(1, round(total / runner.world_size))  # As near as the processes divide it.
    elif type(requested) is int and requested > 0:
        share = size * requested
    else:
        raise ConfigError(f"accumulate must be 'auto' or a positive integer, not {requested!r}.")
    replace_train_loader(runner, resized := {**loader, "batch_size": share})
    needs_whole_batch = getattr(bare_model(runner), "needs_whole_batch", False)
    return resized, 1 if needs_whole_batch else math.ceil(share / size)


def _default_total_batch(runner: Runner, loader: LoaderSource) -> int | None:
    """The total batch to reach unasked, or None where the user has chosen a batch of their own.

    A recipe's config repeats its batch size as ``default_batch_size``, which shows a change.
    """
    is_default = (
        isinstance(loader, dict)
        and loader.get("batch_size", 1) == runner.cfg.get("default_batch_size")
        and not (runner.auto_scale_lr or {}).get("enable")
        and not _uses_stock_accumulation(runner)
    )
    if not is_default:
        return None
    start = getattr(runner, "start", None)  # mmengine's Runner has none.
    return start.total_batch if start and start.resume_from else recipe_batch(runner)


def _uses_stock_accumulation(runner: Runner) -> bool:
    return (runner.cfg.get("optim_wrapper") or {}).get("accumulative_counts", 1) > 1


def accumulated_step(
    model: BaseModel, pieces: list[Batch], wrapper: OptimWrapper
) -> dict[str, torch.Tensor]:
    """Make one update from all the pieces, and return the mean of what they log."""
    begin_update(wrapper, len(pieces))  # An epoch's last update may have fewer pieces.
    logs: dict[str, list[torch.Tensor]] = {}
    for piece in pieces:
        for name, value in model.train_step(piece, optim_wrapper=wrapper).items():
            logs.setdefault(name, []).append(torch.as_tensor(value).detach().float().mean())
    begin_update(wrapper, 1)
    return {name: torch.stack(values).mean() for name, values in logs.items()}


def is_between_updates(wrapper: OptimWrapper) -> bool:
    """Whether mmengine's own accumulation holds gradients, which no checkpoint can."""
    return not getattr(wrapper, "should_update", lambda: True)()
