"""mmcv's compiled kernels, from torchvision and PyTorch, on any device that those support.

The signatures are the ones that ``mmcv.ops`` calls: most write into a tensor that they are given.
The other ``*_ops.py`` files hold the rarer ones.
"""

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from .op_tools import precise, write_gradients
from .refusal import unsupported
from .roi_gradient import can_be_sparse, roi_align_gradient

__all__ = [
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
    "nms",
    "roi_align_backward",
    "roi_align_forward",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
]

_AVERAGE_POOLING = 1


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = precise(boxes)
    if offset:
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    # mmcv compares in float32, which decides an IoU of exactly the threshold.
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), float(np.float32(iou_threshold)))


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
        raise ValueError(f"roi_align: an RoI names a picture outside the batch of {batch_size}.")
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


def _focal_loss(
    logits: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float
) -> Tensor:
    """The loss for each sample and class. A target equal to the class count is background."""
    num_classes = logits.shape[1]
    positive = target[:, None] == torch.arange(num_classes, device=logits.device)
    signed = torch.where(positive, logits, -logits)
    # In logs, as the gradient of 0 ** gamma is not finite for gamma < 1.
    loss = -F.logsigmoid(signed) * torch.exp(gamma * F.logsigmoid(-signed))
    loss = torch.where(positive, alpha * loss, (1 - alpha) * loss)
    if weight.numel() == 0:
        return loss
    if (target >= num_classes).any():
        raise ValueError(
            "sigmoid_focal_loss: `weight` has no entry for background targets. "
            "Use reduction='none' and weight the result."
        )
    return loss * weight[target, None]


def sigmoid_focal_loss_forward(
    logits: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_focal_loss(precise(logits), target, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    logits: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    with torch.enable_grad():
        logits = precise(logits.detach()).requires_grad_()
        total = _focal_loss(logits, target, weight, gamma, alpha).sum()
    grad_input.copy_(torch.autograd.grad(total, logits)[0])


def _deformable_attention(
    value: Tensor, level_shapes: Tensor, level_starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    # Imported here because mmcv.ops is what loads this module.
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    areas = level_shapes.prod(dim=1)
    if not torch.equal(level_starts.to(areas), areas.cumsum(0) - areas):
        raise unsupported("ms_deform_attn with levels that do not follow one another in `value`")
    with torch.autocast(value.device.type, enabled=False):
        return multi_scale_deformable_attn_pytorch(value, level_shapes, locations, weights)


def ms_deform_attn_forward(
    value: Tensor,
    level_shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return _deformable_attention(
        precise(value), level_shapes, level_starts, precise(locations), precise(weights)
    ).to(value.dtype)


def ms_deform_attn_backward(
    value: Tensor,
    level_shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_locations: Tensor,
    grad_weights: Tensor,
    im2col_step: int,
) -> None:
    write_gradients(
        lambda value, *rest: _deformable_attention(value, level_shapes, level_starts, *rest),
        (value, locations, weights),
        grad_output,
        (grad_value, grad_locations, grad_weights),
    )
