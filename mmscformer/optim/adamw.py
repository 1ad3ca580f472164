"""PyTorch's AdamW, without the cost of a group for each parameter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Group = dict[str, Any]
_OF_A_PARAMETER = ("params", "param_names")
_HAS_CPU_KERNEL = torch.__version__ >= "2.4"


class AdamW(torch.optim.AdamW):
    """Steps groups with equal settings as one, and on a CPU with the fused kernel.

    mmengine's ``paramwise_cfg`` makes hundreds of groups. They stay as they are in ``param_groups``
    and in checkpoints, which record this class's name too.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._lay_out_state()

    def _lay_out_state(self) -> None:
        """The fused kernel reads each average in its parameter's order, whatever its own is."""
        for parameter, held in self.state.items():
            for name, value in held.items():
                if isinstance(value, Tensor) and value.ndim > 1:
                    held[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._step_groups(self.param_groups, closure)

    def _step_groups(self, groups: list[Group], closure: Callable[[], Any] | None = None) -> Any:
        everything, self.param_groups = self.param_groups, _merged(groups)
        try:
            return super().step(closure)
        finally:
            self.param_groups = everything


def _merged(groups: list[Group]) -> list[Group]:
    merged: dict[str, Group] = {}
    for group in groups:
        key = repr([value for name, value in group.items() if name not in _OF_A_PARAMETER])
        if key not in merged:
            merged[key] = {**group, "params": []}
        merged[key]["params"] += group["params"]
    for group in merged.values():
        is_left_open = all(not group.get(name) for name in ("capturable", "differentiable"))
        if _HAS_CPU_KERNEL and is_left_open and group["foreach"] is group["fused"] is None:
            group["fused"] = all(map(_can_be_fused, group["params"])) or None
    return list(merged.values())


def _can_be_fused(parameter: Tensor) -> bool:
    is_in_order = parameter.grad is None or parameter.grad.is_contiguous()
    return (
        parameter.is_cpu
        and parameter.is_floating_point()
        and parameter.is_contiguous()
        and is_in_order
    )


def with_our_adamw(optim_wrapper: Any) -> Any:
    """A wrapper's settings, with this class wherever they name AdamW."""
    optimizer = optim_wrapper.get("optimizer") if isinstance(optim_wrapper, dict) else None
    if not isinstance(optimizer, dict) or optimizer.get("type") != "AdamW":
        return optim_wrapper
    return {**optim_wrapper, "optimizer": {**optimizer, "type": AdamW}}
