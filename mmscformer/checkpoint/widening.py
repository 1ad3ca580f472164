"""Widens a layer by repeating channels, as in Net2Net (Chen, Goodfellow and Shlens, 2016)."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Noise, relative to the weights' std. Without it, copies of a channel get equal gradients forever.
_NOISE = 0.5


def source_channels(new: int, old: int) -> Tensor:
    """Return each new channel's source, in order, so that groups of channels stay intact."""
    return torch.arange(new) * old // new


def copy_counts(new: int, old: int) -> Tensor:
    """Return, for each new channel, the number of new channels that have its source."""
    sources = source_channels(new, old)
    return sources.bincount()[sources]


def widen(weight: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a tensor of ``shape`` (outputs, inputs, ...), whose layer gives the same values."""
    widened = _repeat(weight, shape)
    if weight.ndim < 2 or shape[1] <= weight.shape[1]:
        return widened
    # The noise sums to zero over each input channel's copies, which leaves the output as it is.
    noise = torch.randn_like(widened) * widened.std() * _NOISE
    sums = noise.new_zeros(shape[0], *weight.shape[1:])
    sums.index_add_(1, source_channels(shape[1], weight.shape[1]), noise)
    return widened + noise - _repeat(sums, shape)


def _repeat(weight: Tensor, shape: Sequence[int]) -> Tensor:
    if weight.ndim:
        weight = weight[source_channels(shape[0], len(weight))]
    if weight.ndim > 1:  # An input channel's weight is divided among its copies.
        sources = source_channels(shape[1], weight.shape[1])
        copies = copy_counts(shape[1], weight.shape[1])
        weight = (weight.movedim(1, -1)[..., sources] / copies).movedim(-1, 1)
    return weight
