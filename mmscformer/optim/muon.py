"""Muon (Jordan and others, 2024) for a model's matrices, and AdamW for the rest.

``torch.optim.Muon`` cannot serve: it refuses convs, is missing before torch 2.9, and always
computes in bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS
from torch import Tensor

from ..errors import ConfigError
from .adamw import AdamW, Group
from .precision import cpu_has_bfloat16

# Five rounds of this odd polynomial take singular values from 0.003 upwards to between 0.6 and 1.2.
_LINEAR, _CUBIC, _QUINTIC, _ROUNDS = 3.4445, -4.775, 2.0315, 5
_ADAMW_UPDATE_SIZE = 0.2  # Its usual root mean square (Liu and others, 2025).
_SMALLEST_SIDE = 8
_NEGLIGIBLE = 1e-12  # Far below AdamW's eps, and with a square that is still a normal float.


def orthogonalised(matrices: Tensor, in_bfloat16: bool = False) -> Tensor:
    """(count, rows, columns) with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, in_bfloat16).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    if not in_bfloat16:
        return _after_rounds(matrices, _ROUNDS)
    # Rounding errors grow with each round, until the square product is taken afresh.
    return _after_rounds(_after_rounds(matrices.bfloat16(), _ROUNDS - 2), 2).float()


def _after_rounds(matrices: Tensor, rounds: int) -> Tensor:
    # Iterating on the small square product takes about half the work of iterating on a wide matrix.
    gram, factor = matrices @ matrices.mT, None
    for rounds_left in reversed(range(rounds)):
        step = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        step.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        factor = step if factor is None else step @ factor
        if rounds_left:
            gram = step @ gram @ step
    assert factor is not None
    return factor @ matrices


def _is_matrix(parameter: Tensor) -> bool:
    """Depthwise convs, the first conv and the narrowest output layers are not."""
    return parameter.ndim in (2, 4) and min(parameter.shape[:2]) >= _SMALLEST_SIDE


@OPTIMIZERS.register_module()
class MuonWithAdamW(AdamW):
    """Muon for convs and linear layers with 8 or more inputs and outputs; AdamW for the rest.

    Muon's updates are scaled to the size of AdamW's, so one ``lr`` and ``weight_decay`` serve both.
    Its momentum is ``betas[0]``, in Nesterov's form.

    With small batches on a CPU, orthogonalising can take half of a step. A group's ``period`` of N
    lets its matrices take turns: each moves at every Nth step, N times as far, along a momentum
    that has seen every gradient.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        foreach: bool | None = None,
        period: int = 1,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, foreach=foreach)
        self.defaults["period"] = period
        for group in self.param_groups:
            if type(given := group.setdefault("period", period)) is not int or given < 1:
                raise ConfigError(f"Muon's period is {given!r}. Give a number of steps, from 1.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # AdamW's own expects its step count in every parameter's state.
        torch.optim.Optimizer.__setstate__(self, state)
        for group in self.param_groups:  # Another PyTorch may have had fewer settings.
            group.update({**self.defaults, **group})
        self._lay_out_state()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._step_groups(
            [
                {**group, "params": [each for each in group["params"] if not _is_matrix(each)]}
                for group in self.param_groups
            ]
        )
        matrices = [(p, g) for g in self.param_groups for p in g["params"] if _is_matrix(p)]
        by_shape: dict[object, list[tuple[Tensor, Group]]] = defaultdict(list)
        for place, (each, group) in enumerate(matrices):
            if each.grad is None:
                continue
            if (self._take_in(each, group) + place) % group["period"] == 0:
                by_shape[each.shape, each.device].append((each, group))
        for alike in by_shape.values():
            directions = [self._direction(each, group) for each, group in alike]
            updates = orthogonalised(
                torch.stack(directions), directions[0].is_cpu and cpu_has_bfloat16()
            )
            for (each, group), update in zip(alike, updates, strict=True):
                rate = group["lr"] * group["period"]
                size = rate * _ADAMW_UPDATE_SIZE * max(update.shape) ** 0.5
                each.mul_(1 - rate * group["weight_decay"])
                each.sub_(update.reshape(each.shape).to(each.dtype), alpha=size)
        return loss

    def _take_in(self, parameter: Tensor, group: Group) -> int:
        """Add its gradient to its momentum, and return how many it has had."""
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        state["momentum"].lerp_(parameter.grad, 1 - group["betas"][0])
        state["gradients"] = state.get("gradients", 0) + 1
        return state["gradients"]

    def _direction(self, parameter: Tensor, group: Group) -> Tensor:
        direction, gradient = self.state[parameter]["momentum"], parameter.grad
        assert gradient is not None
        if direction.is_cpu:
            # A dead unit's momentum fades into subnormal floats, which slow a CPU many times over.
            torch.hardshrink(direction, _NEGLIGIBLE, out=direction)
        if group["period"] == 1:  # Otherwise Nesterov's form would favour every Nth batch.
            direction = gradient.lerp(direction, group["betas"][0])
        return direction.flatten(1).float()
