"""RoIAlign, with the signatures that ``mmcv.ops`` calls."""

import torch
import torchvision
from torch import Tensor

from .common import precise, unsupported

__all__ = ["roi_align_backward", "roi_align_forward"]

_AVERAGE_POOLING = 1
_ROIS_AT_ONCE = 256  # Bounds the sparse matrix, which has an entry for each pixel of each bin.


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != _AVERAGE_POOLING:
        raise unsupported("roi_align with pool_mode='max'")
    if not rois.is_cuda:  # As in mmcv, whose CUDA kernel does not check: it would stall the GPU.
        _check_rois(rois, len(features), aligned)
    features = precise(features)
    size = (aligned_height, aligned_width)
    rois = rois.to(features.dtype)
    output.copy_(
        torchvision.ops.roi_align(features, rois, size, spatial_scale, sampling_ratio, aligned)
    )


def _check_rois(rois: Tensor, batch_size: int, aligned: bool) -> None:
    if ((rois[:, 0] < 0) | (rois[:, 0] >= batch_size)).any():
        raise ValueError(f"roi_align: an RoI names an image outside the batch of {batch_size}.")
    if aligned and (rois[:, 3:] < rois[:, 1:3]).any():
        raise ValueError("roi_align: an RoI has a negative size. Give (index, x1, y1, x2, y2).")


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != _AVERAGE_POOLING:
        raise unsupported("roi_align with pool_mode='max'")
    grad_output = precise(grad_output)
    rois = rois.to(grad_output.dtype)
    if can_be_sparse(rois, grad_input.shape, spatial_scale):
        settings = grad_input.shape, spatial_scale, sampling_ratio, aligned
        grad_input.copy_(roi_align_gradient(grad_output, rois, *settings))
        return
    # The kernel behind torchvision's own autograd; going through that would repeat the forward.
    gradient = torch.ops.torchvision._roi_align_backward(
        grad_output,
        rois,
        spatial_scale,
        aligned_height,
        aligned_width,
        *grad_input.shape,
        sampling_ratio,
        aligned,
    )
    grad_input.copy_(gradient)


def _axis_weights(
    ends: Tensor, bins: int, pixels: int, sampling_ratio: int, aligned: bool
) -> Tensor:
    """(RoIs, bins, pixels) from (RoIs, 2). A pixel's share is its row's times its column's."""
    ends = ends - 0.5 * aligned
    lengths = ends[:, 1] - ends[:, 0]
    steps = ((lengths if aligned else lengths.clamp(min=1)) / bins)[:, None, None]
    counts = torch.full_like(steps, sampling_ratio) if sampling_ratio > 0 else steps.ceil()
    samples = torch.arange(int(counts.max()), dtype=ends.dtype)
    starts = ends[:, :1, None] + torch.arange(bins)[:, None] * steps
    places = starts + (samples + 0.5) * steps / counts.clamp(min=1)
    shares = ((samples < counts) & (places >= -1) & (places <= pixels)) / counts.clamp(min=1)
    places = places.clamp(0, pixels - 1)
    before = places.long()
    after = shares * (places - before)
    weights = ends.new_zeros(len(ends), bins, pixels + 1)
    weights.scatter_add_(2, before, shares - after).scatter_add_(2, before + 1, after)
    return weights[:, :, :pixels]


def _pixels_by_bins(images: Tensor, rows: Tensor, columns: Tensor, batch: int) -> Tensor:
    """Pairs each of an RoI's row weights with each of its column weights."""
    (count, down, height), (_, across, width) = rows.shape, columns.shape
    row_roi, row_bin, y = rows.nonzero(as_tuple=True)
    column_roi, column_bin, x = columns.nonzero(as_tuple=True)
    of_each = column_roi.bincount(minlength=count)
    partners = of_each[row_roi]
    row = torch.repeat_interleave(partners)
    shifts = (of_each.cumsum(0) - of_each)[row_roi] - (partners.cumsum(0) - partners)
    column = torch.arange(len(row)) + shifts.take(row)
    pixel = ((images[row_roi] * height + y) * width).take(row) + x.take(column)
    bin_ = ((row_roi * down + row_bin) * across).take(row) + column_bin.take(column)
    values = rows[row_roi, row_bin, y].take(row) * columns[column_roi, column_bin, x].take(column)
    shape = batch * height * width, count * down * across
    return torch.sparse_coo_tensor(
        torch.stack([pixel, bin_]), values, shape, check_invariants=False
    )


def can_be_sparse(rois: Tensor, shape: torch.Size, spatial_scale: float) -> bool:
    """Not on a GPU, nor for a diverged run's RoIs, which are NaN or far beyond the map."""
    return rois.is_cpu and bool((rois[:, 1:].abs() * spatial_scale < 4 * max(shape[2:])).all())


def roi_align_gradient(
    grad_output: Tensor,
    rois: Tensor,
    shape: torch.Size,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Of a map of ``shape``, with average pooling."""
    (batch, channels, height, width), (down, across) = shape, grad_output.shape[2:]
    total = grad_output.new_zeros(batch * height * width, channels)
    for start in range(0, len(rois), _ROIS_AT_ONCE):
        some = slice(start, start + _ROIS_AT_ONCE)
        corners = rois[some, 1:] * spatial_scale
        rows = _axis_weights(corners[:, 1::2], down, height, sampling_ratio, aligned)
        columns = _axis_weights(corners[:, ::2], across, width, sampling_ratio, aligned)
        matrix = _pixels_by_bins(rois[some, 0].long(), rows, columns, batch)
        by_bin = grad_output[some].permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
        total.addmm_(matrix, by_bin)
    return total.view(batch, height, width, channels).permute(0, 3, 1, 2)
