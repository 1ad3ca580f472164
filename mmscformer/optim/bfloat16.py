"""Mixed precision on the CPUs that have instructions for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import nn


def cpu_has_bfloat16() -> bool:
    """AVX-512's own instructions, which AMX implies. Emulated, it is slower than float32."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


@OPTIM_WRAPPERS.register_module()
class BFloat16OptimWrapper(OptimWrapper):
    """Runs convs and matrix products in bfloat16 on a CPU that has it, and in float32 elsewhere.

    The weights stay float32 and no loss is scaled, so a run can move between machines.
    """

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with (
            super().optim_context(model),
            torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16()),
        ):
            yield
