"""Sets a student's layers directly, without training."""

from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.scformer import SCFormer, SpatialCoordinationAttention

LINEAR_OFFSET = 3.0  # GELU(x + LINEAR_OFFSET) is almost linear for an x of unit variance.


def downsample_of(backbone: SCFormer, stage: int) -> Any:
    """Return the conv and norm that start a stage. Those of the first stage are in the stem."""
    return backbone.stages[stage].downsample if stage else backbone.stem[1]


def set_layer(layer: nn.Module, weight: Tensor, bias: Tensor | None = None) -> None:
    """Make a conv or linear layer compute ``inputs @ weight + bias``."""
    parameter = layer.get_parameter("weight")
    parameter.copy_(weight.T.reshape(parameter.shape))
    if bias is not None:
        layer.get_parameter("bias").copy_(bias)


def set_norm(norm: Any, values: Tensor, bias: float = 0.0) -> Tensor:
    """Make a BatchNorm standardise these (pixels, C) values, add ``bias``, and return that."""
    norm.running_mean.copy_(values.mean(0))
    norm.running_var.copy_(values.var(0))
    norm.weight.fill_(1)
    norm.bias.fill_(bias)
    return (values - norm.running_mean) / (norm.running_var + norm.eps).sqrt() + bias


def silence_mixer(mixer: nn.Module) -> None:
    """Zero a mixer's last layer, so that it adds nothing until it is trained."""
    last_layer = mixer.proj if isinstance(mixer, SpatialCoordinationAttention) else mixer
    for parameter in last_layer.parameters():
        nn.init.zeros_(parameter)


def pass_through(depthwise: Any) -> None:
    """Make an SFFN's depthwise conv and the GELU after it add 2, and change little else."""
    depthwise.weight.copy_(identity_kernel(depthwise.weight.device).view(1, 1, 3, 3))
    depthwise.bias.fill_(2.0)


def identity_kernel(device: torch.device) -> Tensor:
    """Return the flattened 3x3 kernel that leaves its input as it is."""
    return torch.eye(9, device=device)[4]
