"""Gives each SFFN neurons of the teacher's MLP, and fits what they write to the stream."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layer_settings import LINEAR_OFFSET, pass_through, set_layer, set_norm
from ..least_squares import best_addition, best_summary, covariance, regress, whitening
from .teacher_block import SEARCH_PIXELS, TeacherBlock

_MAX_SHRINK = 2.0
_PRIOR = 0.5  # The weight of the teacher's own weights in a fit, beside 1 for the images.


def fit_ffn(block: Any, rows: Tensor, source: TeacherBlock) -> None:
    """Give the SFFN the teacher's most useful neurons, and fit what they write to the stream."""
    inputs = set_norm(block.norm2, rows)
    neurons = _ranked_neurons(source)[: block.ffn.expand.out_channels]
    hidden = _set_neurons(block.ffn, inputs, *_fit_neurons(inputs, source, neurons))
    weight = best_addition(*_with_prior(rows, hidden, source.outputs, _writes(source)[neurons]))
    set_layer(block.ffn.reduce, weight, -hidden.mean(0) @ weight - rows.mean(0))


def fit_spare_ffn(block: Any, rows: Tensor, source: TeacherBlock) -> None:
    """Fit the SFFN of a block that stands for none of the teacher's.

    It takes the neurons that the previous block had no room for. Its other neurons are linear,
    which lets it replace the whole stream with a white one of unit variance.
    """
    inputs = set_norm(block.norm2, rows)
    width, room = rows.shape[1], block.ffn.expand.out_channels
    ranked = _ranked_neurons(source)
    neurons = ranked.roll(-min(room, len(ranked)))[: room - width]
    weight, bias = _fit_neurons(inputs, source, neurons)
    weight = torch.cat([weight, whitening(inputs)], 1)
    bias = F.pad(bias, (0, width), value=LINEAR_OFFSET + 1)
    hidden = _set_neurons(block.ffn, inputs, weight, bias)
    writes = _writes(source)[neurons]
    writes[max(0, len(ranked) - room) :] = 0  # The previous block has these neurons too.
    rows, hidden, outputs = _with_prior(rows, hidden, source.outputs, writes)
    summary = hidden @ best_summary(hidden, outputs, width)
    # Of all rotations of the summary, take the nearest to the stream, so that little is written.
    left, _, right = torch.linalg.svd(covariance(summary, rows))
    # Shrinking it by more than half at once would take large weights that nearly cancel.
    std = (rows.std(0).median() / _MAX_SHRINK).clamp_min(1)
    wanted = (summary - summary.mean(0)) @ left @ right * std
    set_layer(block.ffn.reduce, *regress(hidden, wanted - rows))


def _ranked_neurons(source: TeacherBlock) -> Tensor:
    """Order the teacher's neurons by how much their outputs change its prediction, most first."""
    activations = F.gelu(_neuron_inputs(source, source.mlp_inputs[:SEARCH_PIXELS]))
    effects = activations.var(0) * _writes(source).square().sum(1)
    return effects.argsort(descending=True)


def _fit_neurons(inputs: Tensor, source: TeacherBlock, neurons: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that make these neurons of the teacher fire from our inputs."""
    weight, bias = regress(inputs, source.mlp_inputs)
    weight = weight @ source.module.mlp.fc1.weight.flatten(1)[neurons].T
    bias = _neuron_inputs(source, bias)[neurons]
    # A regression's estimate varies less than the truth, so it would fire too rarely. Shift and
    # soften each neuron, in units of its error, to correlate best with the teacher's.
    true = _neuron_inputs(source, source.mlp_inputs[:SEARCH_PIXELS])[:, neurons]
    estimated = inputs[:SEARCH_PIXELS] @ weight + bias
    error = (true - estimated).std(0)
    wanted = F.gelu(true) - F.gelu(true).mean(0)
    best = torch.full_like(error, -torch.inf)
    best_shift, best_scale = torch.zeros_like(error), torch.ones_like(error)
    for shift in (0 * error, 0.5 * error, error, 1.5 * error):
        for scale in (torch.ones_like(error), (1 + error**2).rsqrt()):
            fired = F.gelu((estimated + shift) * scale)
            correlation = F.cosine_similarity(fired - fired.mean(0), wanted, dim=0)
            best_shift = torch.where(correlation > best, shift, best_shift)
            best_scale = torch.where(correlation > best, scale, best_scale)
            best = torch.maximum(correlation, best)
    return weight * best_scale, (bias + best_shift) * best_scale


def _set_neurons(ffn: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Set the SFFN's first neurons, and return what its last conv then reads.

    If it has more neurons than the teacher can fill, the others keep their random weights.
    """
    count = len(bias)
    ffn.expand.weight[:count] = weight.T[:, :, None, None]
    ffn.expand.bias[:count] = bias
    hidden = F.gelu(F.linear(inputs, ffn.expand.weight.flatten(1), ffn.expand.bias))
    if ffn.depthwise is None:
        return hidden
    pass_through(ffn.depthwise)
    return F.gelu(hidden + ffn.depthwise.bias)


def _with_prior(
    rows: Tensor, hidden: Tensor, outputs: Tensor, writes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Add a synthetic pixel for each of the first neurons, in which only that neuron fires.

    The teacher's output there is what the neuron ``writes``. A neuron for something that the
    images do not show then keeps its meaning, where a fit to the images would make it arbitrary.
    """
    count = len(writes)
    strength = (_PRIOR * len(hidden) * hidden[:, :count].var(0).sum() / max(count, 1)).sqrt()
    fired = strength * torch.eye(count, hidden.shape[1], device=hidden.device)
    return (
        torch.cat([rows, rows.mean(0).expand(count, -1)]),
        torch.cat([hidden, hidden.mean(0) + fired]),
        torch.cat([outputs, outputs.mean(0) + strength * writes]),
    )


def _writes(source: TeacherBlock) -> Tensor:
    """Return what each of the teacher's neurons adds to its stream, weighted by importance."""
    writes = source.module.mlp.fc2.weight.flatten(1).T
    if source.module.gamma is not None:
        writes = writes * source.module.gamma
    return writes @ source.importance


def _neuron_inputs(source: TeacherBlock, mlp_inputs: Tensor) -> Tensor:
    first_layer = source.module.mlp.fc1
    return F.linear(mlp_inputs, first_layer.weight.flatten(1), first_layer.bias)
