"""RoIAlign, with the signatures that ``mmcv.ops`` calls."""

import torch
import torchvision
from torch import Tensor

from .common import unsupported, upcast

__all__ = ["roi_align_backward", "roi_align_forward"]

_AVERAGE_POOLING = 1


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
