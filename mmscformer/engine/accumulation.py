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
from .parts import recipe_batch as recipe_batch_of

UNSUITED = (
    "--accumulate needs an epoch or iteration loop of mmengine's or ours, and no "
    "optim_wrapper.accumulative_counts. Remove one or the other."
)


def with_accumulation(runner: Runner, loader: LoaderSource) -> tuple[LoaderSource, int]:
    """The loader for the config's ``accumulate``, and the pieces in each of its batches."""
    if (requested := runner.cfg.get("accumulate", 1)) == 1:
        return loader, 1
    if not isinstance(loader, dict) or runner.cfg.optim_wrapper.get("accumulative_counts", 1) > 1:
        raise ConfigError(UNSUITED)
    size = loader.get("batch_size", 1)
    recipe_batch, ranks = recipe_batch_of(runner), runner.world_size
    if requested == "auto" and recipe_batch and recipe_batch > size * ranks:
        share = round(recipe_batch / ranks)  # As near as the ranks divide it, in smaller pieces.
        pieces = math.ceil(share / size)
    else:
        pieces = resolve_accumulation(requested, size * ranks, recipe_batch)
        share = size * pieces
    replace_train_loader(runner, enlarged := {**loader, "batch_size": share})
    return enlarged, pieces


def resolve_accumulation(requested: object, batch: int, recipe_batch: int | None) -> int:
    """Return the number of pieces: ``requested``, or for 'auto' what makes the recipe's batch."""
    if requested != "auto":
        if type(requested) is not int or requested < 1:
            raise ConfigError(
                f"accumulate must be 'auto' or a positive integer, not {requested!r}."
            )
        return requested
    if recipe_batch is None:
        raise ConfigError(
            "accumulate='auto' needs the recipe's total batch, and the config has no "
            "auto_scale_lr.base_batch_size. Set that, or give a number."
        )
    if recipe_batch % batch:
        raise ConfigError(
            f"The recipe's total batch, {recipe_batch}, is not a multiple of this run's {batch} "
            "(processes x batch_size). Change train_dataloader.batch_size or the number of GPUs."
        )
    return recipe_batch // batch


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
