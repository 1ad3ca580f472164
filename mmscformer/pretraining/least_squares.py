"""Linear fits between activations. Each row of an argument is a pixel, and each column a channel.

Every fit assumes some noise in each input channel. That is a ridge penalty which does not depend
on the channels' scales, and it keeps the fitted weights from amplifying small differences.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

NOISE = 0.02  # Its variance, as a fraction of the channel's.
_LBFGS_ITERATIONS = 40


def as_rows(feature_map: Tensor) -> Tensor:
    """Reshape (B, C, H, W) to (B * H * W, C)."""
    return feature_map.permute(0, 2, 3, 1).flatten(0, 2)


def patches_at(feature_map: Tensor, sampled: Tensor, stride: int) -> Tensor:
    """Return the (pixels, C, 9) inputs of a padded 3x3 conv, at a sample of its output pixels."""
    height, width = (side // stride for side in feature_map.shape[2:])
    images, ys, xs = sampled // (height * width), sampled // width % height, sampled % width
    padded = F.pad(feature_map, (1, 1, 1, 1))
    taps = [padded[images, :, ys * stride + y, xs * stride + x] for y in range(3) for x in range(3)]
    return torch.stack(taps, dim=2)


def covariance(a: Tensor, b: Tensor) -> Tensor:
    """Return the (a's channels, b's channels) covariance."""
    return (a - a.mean(0)).T @ (b - b.mean(0)) / len(a)


def with_noise(matrix: Tensor) -> Tensor:
    """Add the assumed noise to (..., C, C) covariances. Constant channels get a little too."""
    variances = matrix.diagonal(dim1=-2, dim2=-1)
    floor = 1e-7 * variances.mean(-1, keepdim=True) + 1e-20
    return matrix + torch.diag_embed(NOISE * variances + floor)


def matrix_power(matrix: Tensor, exponent: float) -> Tensor:
    """Raise a symmetric positive definite matrix to a power."""
    values, vectors = torch.linalg.eigh(matrix.double())
    values = values.clamp_min(1e-9 * values[-1])
    return ((vectors * values**exponent) @ vectors.T).float()


def whitening(features: Tensor) -> Tensor:
    """Return the symmetric matrix that decorrelates the features and gives them unit variance."""
    return matrix_power(with_noise(covariance(features, features)), -0.5)


def regress(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and bias for which ``features @ weight + bias`` is nearest the targets."""
    gram = with_noise(covariance(features, features))
    weight = torch.linalg.solve(gram.double(), covariance(features, targets).double()).float()
    return weight, targets.mean(0) - features.mean(0) @ weight


def best_summary(features: Tensor, targets: Tensor, width: int) -> Tensor:
    """Return the weight of the ``width`` white outputs from which the targets are best predicted.

    This is reduced-rank regression. There are fewer outputs if the features have fewer channels.
    """
    whiten = whitening(features)
    cross = whiten @ covariance(features, targets)
    directions = torch.linalg.eigh((cross @ cross.T).double()).eigenvectors.flip(1)
    return whiten @ directions[:, :width].float()


def best_addition(stream: Tensor, features: Tensor, targets: Tensor) -> Tensor:
    """Return the weight for which ``stream + features @ weight`` best predicts the targets.

    The prediction is the best linear one from that sum, so a residual branch may write into
    whichever directions of the stream are least useful. There is no closed form for this.
    """
    stream_gram = covariance(stream, stream)
    whiten = whitening(features)
    features_stream = whiten @ covariance(features, stream)
    features_targets = whiten @ covariance(features, targets)
    stream_targets = covariance(stream, targets)
    total_variance = targets.var(0).sum()
    # L-BFGS converges sooner between whitened features and a whitened stream.
    stream_root = matrix_power(with_noise(stream_gram), 0.5)
    white_weight = torch.zeros_like(features_stream, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [white_weight], max_iter=_LBFGS_ITERATIONS, history_size=8, line_search_fn="strong_wolfe"
    )

    def unexplained_percent() -> Tensor:
        optimizer.zero_grad()
        weight = white_weight @ stream_root
        overlap = weight.T @ features_stream
        sum_gram = with_noise(stream_gram + overlap + overlap.T + weight.T @ weight)
        sum_targets = stream_targets + weight.T @ features_targets
        explained = (sum_targets * torch.linalg.solve(sum_gram, sum_targets)).sum()
        loss = 100 * (1 - explained / total_variance)
        loss.backward()
        return loss

    optimizer.step(unexplained_percent)
    return whiten @ white_weight.detach() @ stream_root
