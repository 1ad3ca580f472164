"""Fits the layers that mix neighbouring pixels: the stem, the downsampling convs and the SCAs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layer_settings import LINEAR_OFFSET, identity_kernel, set_layer, set_norm
from ..least_squares import as_rows, best_addition, best_summary, patches_at, regress, with_noise
from .teacher_block import SEARCH_PIXELS, TeacherBlock, in_chunks


def fit_first_conv(layer: Any, images: Tensor) -> None:
    """Pass on each patch's principal components, in pairs, as GELU(x) - GELU(-x) = x."""
    patches = as_rows(F.unfold(images, 3, padding=1, stride=2)[..., None])
    width = layer.conv.out_channels
    pairs = (width + 1) // 2
    components = best_summary(patches, patches, pairs)
    weight = _mixed(components, pairs)
    weight = torch.cat([weight, -weight], 1)[:, :width]
    set_layer(layer.conv, weight)
    set_norm(layer.norm, patches @ weight)


def fit_downsample(layer: Any, stream: Tensor, source: TeacherBlock) -> None:
    """Start a stage's stream as the summary of all that the teacher's first MLP needs."""
    patches = patches_at(stream, source.sampled, stride=2).flatten(1)
    width = layer.conv.out_channels
    weight = _mixed(best_summary(patches, source.before_mlp, width), width)
    set_layer(layer.conv, weight)
    set_norm(layer.norm, patches @ weight, bias=LINEAR_OFFSET)


def fit_sca(block: Any, stream: Tensor, source: TeacherBlock) -> None:
    """Make the SCA add what the teacher's depthwise conv gathers from neighbouring pixels.

    At a temperature of 0, attention averages each head's values. If that average is always 1,
    what is left of the SCA is its value conv, its gate's depthwise conv and its projection.
    """
    sca = block.mixer
    sca.temperature.zero_()
    rows = source.sample(stream)
    normalised = set_norm(block.norm1, rows)
    channels = _channels_to_mix(rows, source, sca.num_heads)
    _fit_values(sca, normalised, source.sample(source.input_map)[:, channels])
    values = in_chunks(nn.Sequential(block.norm1, sca.value), stream)
    convolved = source.sample(in_chunks(source.module.conv_dw, source.input_map))[:, channels]
    taps = patches_at(values, source.sampled, stride=1)
    kernels = _fit_kernels(taps[:SEARCH_PIXELS], convolved[:SEARCH_PIXELS])
    # A head's last channel has a large offset, which any other tap would pit against the padding.
    kernels[sca.head_dim - 1 :: sca.head_dim] = identity_kernel(kernels.device)
    sca.gate.conv.weight.copy_(F.normalize(kernels, dim=1).view(-1, 1, 3, 3))
    gates = (taps * sca.gate.conv.weight.flatten(1)).sum(2)
    gated = 1 + F.gelu(set_norm(sca.gate.norm, gates, bias=2.0))
    weight = best_addition(rows, gated, source.before_mlp)
    set_layer(sca.proj, weight, -gated.mean(0) @ weight)


def _channels_to_mix(rows: Tensor, source: TeacherBlock, num_heads: int) -> Tensor:
    """Choose the teacher's channels whose depthwise conv adds most to what a pixel has already."""
    weight, bias = regress(rows, source.mlp_inputs)
    unexplained = (source.mlp_inputs - rows @ weight - bias).var(0)
    ranked = (unexplained * source.mlp_importance.square().sum(1)).argsort(descending=True)
    chosen = ranked[torch.arange(rows.shape[1], device=rows.device) % len(ranked)]
    # Deal them out to the heads, so that each head's last channel is among the least useful.
    return chosen.view(-1, num_heads).T.flatten()


def _fit_values(sca: Any, inputs: Tensor, wanted: Tensor) -> None:
    """Fit the values to ``wanted``, except each head's last, which makes the head's average 1."""
    weight, _ = regress(inputs, wanted)
    weight = weight / (inputs @ weight).std(0).clamp_min(1e-12)
    by_head = weight.unflatten(1, (sca.num_heads, sca.head_dim))
    by_head[:, :, -1] = -by_head[:, :, :-1].sum(2)
    weight = by_head.flatten(1)
    # The last channels' weights are the largest, so let the norm hold each channel's scale.
    directions = F.normalize(weight, dim=0)
    set_layer(sca.value.conv, directions)
    set_norm(sca.value.norm, inputs @ directions)
    sca.value.norm.weight.copy_((inputs @ weight).std(0))
    sca.value.norm.bias[sca.head_dim - 1 :: sca.head_dim] = sca.head_dim


def _fit_kernels(taps: Tensor, wanted: Tensor) -> Tensor:
    """Return each channel's 3x3 kernel, as (C, 9), from (pixels, C, 9) to (pixels, C)."""
    taps = taps - taps.mean(0)
    grams = torch.einsum("pci,pcj->cij", taps, taps)
    crosses = torch.einsum("pci,pc->ci", taps, wanted)
    return torch.linalg.solve(with_noise(grams), crosses)


def _mixed(weight: Tensor, width: int) -> Tensor:
    """Spread a weight's outputs evenly over ``width`` outputs, so that each matters alike."""
    rotation = torch.linalg.qr(torch.randn(width, width)).Q.to(weight.device)
    return weight @ rotation[: weight.shape[1]]
