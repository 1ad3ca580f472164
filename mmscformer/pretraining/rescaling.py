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
from .layer_settings import downsample_of


@dataclass(frozen=True)
class WeightSizes:
    """The root mean square of each kind of layer's weights.

    Attributes:
        first_conv: The stem's first conv.
        second_conv: The stem's second conv.
        projection: The last conv of an SCA.
        others: The other layers next to a BatchNorm.
        stream: The standard deviation of the residual stream at the start of each stage.
    """

    first_conv: float
    second_conv: float
    projection: float
    others: float
    stream: float


FOR_DISTILLING = WeightSizes(
    first_conv=0.18, second_conv=0.06, projection=0.06, others=0.06, stream=4.0
)
FOR_FINE_TUNING = WeightSizes(
    first_conv=3.0, second_conv=0.8, projection=1.6, others=0.4, stream=12.0
)
# Half of float16's range, so that `model.half()` also works after some training on other images.
_MAX_VARIANCE = 2.0**15
# Below this size, the GELU at the start of a stage is too far from linear to scale through.
_MIN_STREAM = 2.0


@torch.no_grad()
def rescale(backbone: SCFormer, sizes: WeightSizes) -> None:
    """Give these sizes to the layers whose scale a BatchNorm before or after them can cancel.

    A filter stays smaller if its BatchNorm's variance would otherwise be too large for float16.
    """
    _rescale_before_norm(backbone.stem[0], sizes.first_conv)
    _rescale_before_norm(backbone.stem[1], sizes.second_conv)
    for module in backbone.stages.modules():
        if isinstance(module, Block):
            factor = _scale_to(sizes.others, module.ffn.expand.weight)
            _scale_parameters(module.norm2, 1 / factor)
        elif isinstance(module, SpatialCoordinationAttention):
            _rescale_sca(module, sizes)
        elif isinstance(module, ConvNorm) and module.conv.groups == 1:
            _rescale_before_norm(module, sizes.others)


@torch.no_grad()
def enlarge_streams(backbone: SCFormer, size: float) -> None:
    """Scale each stage's residual stream to this size, with the layers that add to it.

    No BatchNorm follows an SFFN's last conv, so this is the only way to scale its weights. They
    need it most: their inputs have a large mean, so a small step shifts the whole stream.

    The scale passes through the GELU at the start of a stage, which is only nearly linear in an
    inherited network. So the features change by a few percent from a size of 1, and distillation
    must follow. From a size of 4, they change by about half a percent.

    A stream grows through its stage. If its variance would end too large for float16, it gets a
    smaller size, down to ``_MIN_STREAM``.
    """
    entries = [downsample_of(backbone, index) for index in range(len(backbone.stages))]
    for index, stage in enumerate(backbone.stages):
        current_size = _root_mean_square(entries[index].norm.weight)
        last_variance = float(backbone.out_norms[str(index)].get_buffer("running_var").max())
        size_that_fits = current_size * (_MAX_VARIANCE / last_variance) ** 0.5
        smallest_size = min(current_size, _MIN_STREAM)
        factor = min(size, max(size_that_fits, smallest_size)) / current_size
        _scale_parameters(entries[index].norm, factor)
        for block in stage.blocks:
            _expect_scaled_input(block.norm1, factor)
            _scale_mixer_output(block.mixer, factor)
            _expect_scaled_input(block.norm2, factor)
            _scale_parameters(block.ffn.reduce, factor)
        _expect_scaled_input(backbone.out_norms[str(index)], factor)
        if index + 1 < len(entries):
            _expect_scaled_input(entries[index + 1].norm, factor)


def _scale_mixer_output(mixer: Any, factor: float) -> None:
    if isinstance(mixer, SpatialCoordinationAttention):
        _scale_parameters(mixer.value.norm, factor)
        _expect_scaled_input(mixer.gate.norm, factor)
        mixer.proj.get_parameter("bias").mul_(factor)
    else:
        _scale_parameters(mixer, factor)


def _rescale_sca(sca: SpatialCoordinationAttention, sizes: WeightSizes) -> None:
    # Smaller values make up for a larger projection, and the gate's conv for the smaller values.
    factor = _scale_to(sizes.projection, sca.proj.weight)
    _scale_parameters(sca.value.norm, 1 / factor)
    sca.gate.conv.weight *= factor
    _limit_variance(sca.gate)
    # Queries and keys are normalised, so their scale does not matter.
    sca.qk.bias.mul_(_scale_to(sizes.others, sca.qk.weight))


def _rescale_before_norm(layer: Any, size: float) -> None:
    factor = _scale_to(size, layer.conv.weight)
    _expect_scaled_input(layer.norm, factor)
    _limit_variance(layer)


def _limit_variance(layer: Any) -> None:
    """Shrink the filters whose outputs have a variance above ``_MAX_VARIANCE``."""
    factors = (_MAX_VARIANCE / layer.norm.running_var).sqrt().clamp(max=1)
    layer.conv.weight *= factors[:, None, None, None]
    _expect_scaled_input(layer.norm, factors)


def _expect_scaled_input(norm: Any, factor: float | Tensor) -> None:
    """Make a BatchNorm give the same outputs for inputs that are ``factor`` times as large."""
    old_std = (norm.running_var + norm.eps).sqrt()
    norm.running_mean *= factor
    norm.running_var *= factor**2
    norm.weight *= (norm.running_var + norm.eps).sqrt() / (factor * old_std)  # Only eps differs.


def _scale_to(size: float, weight: Tensor) -> float:
    """Scale a weight to this root mean square, and return the factor. Skip one that is nearly 0."""
    current = _root_mean_square(weight)
    factor = size / current if current > 1e-3 else 1.0
    weight *= factor
    return factor


def _root_mean_square(weight: Tensor) -> float:
    return float(weight.square().mean().sqrt())


def _scale_parameters(module: nn.Module, factor: float) -> None:
    for parameter in module.parameters():
        parameter.mul_(factor)
