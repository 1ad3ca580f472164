"""Gradient accumulation in which one iteration is still one update.

The loader's batch is made ``accumulate`` times larger and is run in pieces. Lengths, schedules,
intervals and EMA all count iterations, so none of them needs rescaling.
"""

from typing import Any

import torch
from mmengine.optim import OptimWrapper

from ..errors import ConfigError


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


def accumulated_step(model: Any, pieces: list[Any], wrapper: OptimWrapper) -> dict[str, Any]:
    """Make one update from all the pieces, and return the mean of what they log."""
    # Counted afresh for each update, as an epoch's last one may have fewer pieces.
    wrapper._accumulative_counts, wrapper._inner_count, wrapper._max_counts = len(pieces), 0, -1
    logs: dict[str, list[torch.Tensor]] = {}
    for piece in pieces:
        for name, value in model.train_step(piece, optim_wrapper=wrapper).items():
            logs.setdefault(name, []).append(torch.as_tensor(value).detach().float().mean())
    wrapper._accumulative_counts = 1
    return {name: torch.stack(values).mean() for name, values in logs.items()}


def is_between_updates(wrapper: Any) -> bool:
    """Whether mmengine's own accumulation holds gradients, which no checkpoint can."""
    return not getattr(wrapper, "should_update", lambda: True)()
