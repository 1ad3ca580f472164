"""Mixed precision in which coordinates, scores and losses stay float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import Tensor, nn

from ..errors import NO_MIXED_PRECISION, ConfigError


def cpu_has_bfloat16() -> bool:
    """AVX-512's own instructions, which AMX implies. Emulated, it is slower than float32."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def _widened(output: object) -> object:
    if isinstance(output, Tensor):
        return output.float() if output.dtype in (torch.float16, torch.bfloat16) else output
    if isinstance(output, list | tuple) and type(output) in (list, tuple):
        return type(output)(map(_widened, output))
    return output


@contextmanager
def float32_outputs(model: nn.Module) -> Iterator[None]:
    """Of the neck and heads, whose type mmdet gives to its anchors, RoIs and scores.

    In half precision those are rounded by whole pixels, and mmcv's ``batched_nms`` fails on them.
    """
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(("neck", "head")):
                hooks.enter_context(module.register_forward_hook(lambda *call: _widened(call[2])))
        yield


def check_mixed_precision(device_kind: str) -> None:
    if device_kind != "cuda" and not (device_kind == "cpu" and cpu_has_bfloat16()):
        raise ConfigError(NO_MIXED_PRECISION)


@contextmanager
def mixed_precision(model: nn.Module) -> Iterator[None]:
    """For inference: bfloat16 on a CPU, and float16 on a GPU."""
    with torch.autocast(next(model.parameters()).device.type), float32_outputs(model):
        yield


@OPTIM_WRAPPERS.register_module()
class SafeAmpOptimWrapper(AmpOptimWrapper):
    """Takes the place, and the arguments, of AmpOptimWrapper."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), float32_outputs(model):
            yield


@OPTIM_WRAPPERS.register_module()
class BFloat16OptimWrapper(OptimWrapper):
    """Runs convs and matrix products in bfloat16 on a CPU that has it, and in float32 elsewhere.

    The weights stay float32 and no loss is scaled, so a run can move between machines.
    """

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        autocast = torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16())
        with super().optim_context(model), autocast, float32_outputs(model):
            yield
