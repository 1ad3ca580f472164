"""Rounds a student's weights to int8, so that storing them in int8 changes little."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.scformer import ConvNorm
from ..checkpoint.state import dequantise, quantise


@torch.no_grad()
def round_to_int8(backbone: nn.Module, images: Tensor) -> None:
    """Round the convs' weights as ``quantise`` does, and keep the means of their outputs.

    Many inputs of an inherited network have a large mean, so the rounding errors of a filter add
    up to an offset. Its bias, or the BatchNorm after it, takes that offset back.

    Args:
        backbone: It is left in eval mode.
        images: A normalised calibration batch.
    """
    input_means: dict[Any, Tensor] = {}

    def keep_mean(conv: nn.Module, inputs: tuple[Tensor]) -> None:
        input_means[conv] = inputs[0].mean((0, 2, 3))

    with ExitStack() as hooks:
        for module in backbone.modules():
            if isinstance(module, nn.Conv2d) and module.groups == 1:
                hooks.enter_context(module.register_forward_pre_hook(keep_mean))
        backbone.eval()(images)
    layers: list[Any] = [module for module in backbone.modules() if isinstance(module, ConvNorm)]
    norm_after = {layer.conv: layer.norm for layer in layers}
    for conv, input_mean in input_means.items():
        rounded = dequantise(quantise({"weight": conv.weight}))["weight"]
        offset = (rounded - conv.weight).sum((2, 3)) @ input_mean
        conv.weight.copy_(rounded)
        if conv.bias is None:
            norm_after[conv].running_mean += offset
        else:
            conv.bias -= offset
