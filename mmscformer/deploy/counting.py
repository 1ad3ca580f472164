"""Parameters and multiply-accumulates."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _attention_flops(
    query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: object, **__: object
) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def count_macs(run: Callable[[], object]) -> int:
    """Of the convs, linear layers and attention products that ``run`` calls, unfused."""
    # PyTorch's counter knows the fused attention of GPUs only.
    cpu_attention = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
    extra = {cpu_attention: _attention_flops} if cpu_attention else {}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=extra) as counter:
        run()
    return counter.get_total_flops() // 2
