"""Stops a run whose loss or weights are no longer finite, on every rank at once."""

from collections.abc import Mapping

import torch
from torch import nn

from ..checkpoint.state import non_finite_keys
from ..errors import DivergenceError
from ..text import format_list
from .distributed import max_over_ranks

# The fp16 scaler skips a bad step and halves its scale. This many in a row means divergence.
MAX_SKIPPED_STEPS = 30


def divergence_error(what: str, step: int) -> DivergenceError:
    return DivergenceError(
        f"Training diverged at iteration {step}: {what}. Earlier checkpoints are untouched.\n"
        "Likely causes: a learning rate too high for this batch (lower it, or use "
        "--auto-scale-lr or a longer warm-up); no gradient clipping (optim_wrapper.clip_grad); "
        "fp16 overflow (leave out --amp); empty boxes or other bad labels.\n"
        "Change one of them and continue with --resume."
    )


def non_finite_losses(outputs: Mapping[str, torch.Tensor | float] | None) -> list[str]:
    """Return the names of the non-finite losses. Other logged values are allowed to be NaN."""
    losses = {k: torch.as_tensor(v) for k, v in (outputs or {}).items() if "loss" in k}
    if "loss" in losses and losses["loss"].isfinite().all():
        return []
    return non_finite_keys(losses)


def skips_bad_steps(optim_wrapper: object) -> bool:
    scaler = getattr(optim_wrapper, "loss_scaler", None)
    return scaler is not None and scaler.is_enabled()


def check_weights(model: nn.Module, step: int) -> None:
    """Raise DivergenceError if any rank has a weight or statistic that is not finite."""
    keys = non_finite_keys(model.state_dict())
    if max_over_ranks(len(keys))[0]:
        where = format_list(keys) if keys else "another process"
        raise divergence_error(f"there are non-finite weights in {where}", step)
