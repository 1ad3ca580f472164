"""The three views of a feature. Each takes (pictures, channels, height, width)."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.manifold import TSNE
from torch import Tensor

_MAX_BINS = 16
_MAX_SAMPLES = 20_000  # Of pixels, for the mutual information.


def spectrum(feature: Tensor) -> np.ndarray:
    """``log(1 + mean power)``, as (height, width) with zero frequency at the centre."""
    power = torch.fft.fft2(feature.double()).abs().square().mean((0, 1))
    return torch.fft.fftshift(power).log1p().numpy()


def _unit_channels(feature: Tensor) -> Tensor:
    """(channels, values), each channel scaled to run from 0 to 1."""
    values = feature.transpose(0, 1).flatten(1).double()
    low, high = values.aminmax(dim=1, keepdim=True)
    return (values - low) / (high - low).clamp_min(1e-30)


def binned(feature: Tensor) -> tuple[Tensor, int]:
    """Each channel's values as labels, and the number of labels: fewer for few values."""
    values = _unit_channels(feature)
    if values.shape[1] > _MAX_SAMPLES:
        chosen = torch.randperm(values.shape[1], generator=torch.Generator().manual_seed(0))
        values = values[:, chosen[:_MAX_SAMPLES]]
    # About five values a cell of the joint histogram, or chance alone would look like redundancy.
    bins = max(2, min(_MAX_BINS, math.isqrt(values.shape[1] // 5)))
    return (values * bins).long().clamp_max(bins - 1), bins


def mutual_information(feature: Tensor) -> np.ndarray:
    """Between each pair of binned channels, in nats.

    It equals scikit-learn's ``mutual_info_score``, which would take minutes pair by pair.
    """
    labels, bins = binned(feature)
    channels, count = labels.shape
    one_hot = F.one_hot(labels, bins).transpose(1, 2).reshape(-1, count).float()
    rows = []
    for some in one_hot.split(32 * bins):
        joint = (some @ one_hot.T).view(-1, bins, channels, bins).double() / count
        rows.append(torch.special.entr(joint).sum((1, 3)))
    joint_entropy = torch.cat(rows)
    entropy = joint_entropy.diagonal()
    return (entropy[:, None] + entropy - joint_entropy).clamp_min(0).numpy()


def channel_tsne(feature: Tensor, seed: int = 0) -> np.ndarray:
    """(channels, 3): one point for each channel."""
    values = _unit_channels(feature).numpy()
    if len(values) < 2 or (values == values[0]).all():
        return np.zeros((len(values), 3))
    # The exact method is the quicker one for a few hundred points in three dimensions.
    tsne = TSNE(
        3,
        perplexity=min(30.0, max(1.0, (len(values) - 1) / 3)),
        learning_rate=max(10.0, len(values) / 12),
        init="random",
        method="exact",
        random_state=seed,
    )
    return tsne.fit_transform(values)
