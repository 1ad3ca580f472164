"""Stores weights in 8 bits. Only the file is smaller: they are read back as float32."""

from collections.abc import Mapping

import torch
from torch import Tensor

_SCALE = ".int8_scale"
# Filters smaller than this, such as depthwise ones, take little room and suffer most from rounding.
_MIN_FAN_IN = 64


def quantise(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Round each large weight to int8, and add a scale for each of its output channels."""
    stored = dict(state)
    for key, weight in state.items():
        if weight.is_floating_point() and weight.ndim > 1 and weight[0].numel() >= _MIN_FAN_IN:
            largest = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
            scale = (largest / 127).clamp_min(torch.finfo(weight.dtype).tiny)
            stored[key], stored[key + _SCALE] = (weight / scale).round().to(torch.int8), scale
    return stored


def dequantise(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo ``quantise``. Any other state dict comes back as it is."""
    return {
        key: tensor * stored[key + _SCALE] if key + _SCALE in stored else tensor
        for key, tensor in stored.items()
        if not key.endswith(_SCALE)
    }
