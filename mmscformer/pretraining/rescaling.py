"""Changes the sizes of an SCFormer's weights without changing what it computes.

AdamW and Muon move every weight by about the same amount, so the larger a layer's weights, the
less a step changes its output. An inherited network is far more sensitive than one that began at
random, above all in its stem. Once its weights are scaled up, the usual learning rates suit it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.registered import SCFormer
from ..backbones.scformer import Block, ConvNorm, SpatialCoordinationAttention


@dataclass(frozen=True)
class WeightSizes:
    """The root mean square of the weights of the stem's two convs, and of the later layers."""

    first_conv: float
    second_conv: float
    others: float


FOR_DISTILLING = WeightSizes(first_conv=0.18, second_conv=0.06, others=0.06)
FOR_FINE_TUNING = WeightSizes(first_conv=3.0, second_conv=0.8, others=0.4)


@torch.no_grad()
def rescale(backbone: SCFormer, sizes: WeightSizes) -> None:
    """Give these sizes to the layers whose scale a BatchNorm before or after them can cancel."""
    _rescale_before_norm(backbone.stem[0], sizes.first_conv)
    _rescale_before_norm(backbone.stem[1], sizes.second_conv)
    for module in backbone.stages.modules():
        if isinstance(module, Block):
            factor = _scale_to(sizes.others, module.ffn.expand.weight)
            _scale_parameters(module.norm2, 1 / factor)
        elif isinstance(module, SpatialCoordinationAttention):
            _rescale_sca(module, sizes.others)
        elif isinstance(module, ConvNorm) and module.conv.groups == 1:
            _rescale_before_norm(module, sizes.others)


def _rescale_sca(sca: SpatialCoordinationAttention, size: float) -> None:
    # Smaller values make up for a larger projection, and the gate's conv for the smaller values.
    factor = _scale_to(size, sca.proj.weight)
    _scale_parameters(sca.value.norm, 1 / factor)
    sca.gate.conv.weight *= factor
    # Queries and keys are normalised, so their scale does not matter.
    sca.qk.bias.mul_(_scale_to(size, sca.qk.weight))


def _rescale_before_norm(layer: Any, size: float) -> None:
    factor = _scale_to(size, layer.conv.weight)
    norm = layer.norm
    old_std = (norm.running_var + norm.eps).sqrt()
    norm.running_mean *= factor
    norm.running_var *= factor**2
    norm.weight *= (norm.running_var + norm.eps).sqrt() / (factor * old_std)  # Only eps differs.


def _scale_to(size: float, weight: Tensor) -> float:
    """Scale a weight to this root mean square, and return the factor. Skip one that is nearly 0."""
    current = float(weight.square().mean().sqrt())
    factor = size / current if current > 1e-3 else 1.0
    weight *= factor
    return factor


def _scale_parameters(module: nn.Module, factor: float) -> None:
    for parameter in module.parameters():
        parameter.mul_(factor)
