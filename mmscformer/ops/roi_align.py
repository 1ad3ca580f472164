"""RoIAlign, with the signatures that ``mmcv.ops`` calls."""

import torch
import torchvision
from torch import Tensor

from .common import unsupported, upcast

__all__ = ["roi_align_backward", "roi_align_forward"]

_AVERAGE_POOLING = 1
_ROI_CHUNK_SIZE = 256  # Bounds the sparse matrix, which has an entry for each pixel of each bin.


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
    if not rois.is_cuda:  # Like mmcv, skip the check on a GPU, where it would force a sync.
        _check_rois(rois, len(features), aligned)
    features = upcast(features)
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
    grad_output = upcast(grad_output)
    rois = rois.to(grad_output.dtype)
    if can_be_sparse(rois, grad_input.shape, spatial_scale):
        settings = grad_input.shape, spatial_scale, sampling_ratio, aligned
        grad_input.copy_(roi_align_gradient(grad_output, rois, *settings))
        return
    # Call torchvision's backward kernel directly, because autograd would repeat the forward pass.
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
    """Return (RoIs, bins, pixels) bilinear weights along one axis, from (RoIs, 2) coordinates.

    A pixel's weight in a bin is the product of its row's weight and its column's weight.
    """
    if aligned:
        ends = ends - 0.5
    lengths = ends[:, 1] - ends[:, 0]
    steps = ((lengths if aligned else lengths.clamp(min=1)) / bins)[:, None, None]
    counts = torch.full_like(steps, sampling_ratio) if sampling_ratio > 0 else steps.ceil()
    samples = torch.arange(int(counts.max()), dtype=ends.dtype)
    starts = ends[:, :1, None] + torch.arange(bins)[:, None] * steps
    positions = starts + (samples + 0.5) * steps / counts.clamp(min=1)
    is_inside = (positions >= -1) & (positions <= pixels)
    sample_weights = ((samples < counts) & is_inside) / counts.clamp(min=1)
    positions = positions.clamp(0, pixels - 1)
    low = positions.long()
    high_weights = sample_weights * (positions - low)
    weights = ends.new_zeros(len(ends), bins, pixels + 1)
    weights.scatter_add_(2, low, sample_weights - high_weights)
    weights.scatter_add_(2, low + 1, high_weights)
    return weights[:, :, :pixels]


def _pixel_bin_matrix(images: Tensor, rows: Tensor, columns: Tensor, batch: int) -> Tensor:
    """Return the sparse (pixels, bins) matrix of each RoI's row weights times column weights."""
    count, bins_h, height = rows.shape
    _, bins_w, width = columns.shape
    row_roi, row_bin, y = rows.nonzero(as_tuple=True)
    column_roi, column_bin, x = columns.nonzero(as_tuple=True)
    columns_per_roi = column_roi.bincount(minlength=count)
    pairs_per_row = columns_per_roi[row_roi]
    row = torch.repeat_interleave(pairs_per_row)
    first_column = (columns_per_roi.cumsum(0) - columns_per_roi)[row_roi]
    first_pair = pairs_per_row.cumsum(0) - pairs_per_row
    shifts = first_column - first_pair
    column = torch.arange(len(row)) + shifts.take(row)
    pixel = ((images[row_roi] * height + y) * width).take(row) + x.take(column)
    bin_ = ((row_roi * bins_h + row_bin) * bins_w).take(row) + column_bin.take(column)
    values = rows[row_roi, row_bin, y].take(row) * columns[column_roi, column_bin, x].take(column)
    shape = batch * height * width, count * bins_h * bins_w
    return torch.sparse_coo_tensor(
        torch.stack([pixel, bin_]), values, shape, check_invariants=False
    )


def can_be_sparse(rois: Tensor, shape: torch.Size, spatial_scale: float) -> bool:
    """Return whether the RoIs are on the CPU and near the image, unlike a diverged run's."""
    return rois.is_cpu and bool((rois[:, 1:].abs() * spatial_scale < 4 * max(shape[2:])).all())


def roi_align_gradient(
    grad_output: Tensor,
    rois: Tensor,
    shape: torch.Size,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Return the gradient of a feature map of ``shape`` under RoIAlign with average pooling."""
    batch, channels, height, width = shape
    bins_h, bins_w = grad_output.shape[2:]
    total = grad_output.new_zeros(batch * height * width, channels)
    for start in range(0, len(rois), _ROI_CHUNK_SIZE):
        chunk = slice(start, start + _ROI_CHUNK_SIZE)
        corners = rois[chunk, 1:] * spatial_scale
        rows = _axis_weights(corners[:, 1::2], bins_h, height, sampling_ratio, aligned)
        columns = _axis_weights(corners[:, ::2], bins_w, width, sampling_ratio, aligned)
        matrix = _pixel_bin_matrix(rois[chunk, 0].long(), rows, columns, batch)
        by_bin = grad_output[chunk].permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
        total.addmm_(matrix, by_bin)
    return total.view(batch, height, width, channels).permute(0, 3, 1, 2)
