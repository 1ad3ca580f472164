"""Focal loss, CARAFE, the PSA mask and masked conv, as ``mmcv.ops`` calls them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import upcast, write_gradients

__all__ = [
    "carafe_backward",
    "carafe_forward",
    "masked_col2im_forward",
    "masked_im2col_forward",
    "psamask_backward",
    "psamask_forward",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
]

_DISTRIBUTE = 1  # mmcv's code for psa_type='distribute'.


def _focal_loss(
    logits: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float
) -> Tensor:
    """Return the loss per sample and class. A target equal to the class count is background."""
    num_classes = logits.shape[1]
    positive = target[:, None] == torch.arange(num_classes, device=logits.device)
    signed = torch.where(positive, logits, -logits)
    # Work in log space, because the gradient of 0 ** gamma is not finite for gamma < 1.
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
    output.copy_(_focal_loss(upcast(logits), target, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    logits: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    with torch.enable_grad():
        logits = upcast(logits.detach()).requires_grad_()
        total = _focal_loss(logits, target, weight, gamma, alpha).sum()
    grad_input.copy_(torch.autograd.grad(total, logits)[0])


def _reassemble(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> Tensor:
    """Upsample by CARAFE: each output pixel is a weighted sum of a window around its source."""
    batch, channels, height, width = features.shape
    padded = F.pad(features, [kernel_size // 2] * 4).unflatten(1, (group_size, -1))
    cells = (height, scale_factor, width, scale_factor)
    kernel_weights = masks.reshape(batch, group_size, kernel_size**2, 1, *cells).unbind(2)
    total = features.new_zeros(())
    # Accumulate one kernel position at a time. Unfolding 5x5 windows takes 25 times the memory.
    for index, weights in enumerate(kernel_weights):
        row, column = divmod(index, kernel_size)
        shifted = padded[..., row : row + height, None, column : column + width, None]
        total = torch.addcmul(total, shifted, weights)
    return total.reshape(batch, channels, height * scale_factor, width * scale_factor)


def carafe_forward(
    features: Tensor,
    masks: Tensor,
    saved_features: Tensor,
    scratch_output: Tensor,
    scratch_masks: Tensor,
    output: Tensor,
    **settings: int,
) -> None:
    saved_features.copy_(features)
    output.copy_(_reassemble(upcast(features), upcast(masks), **settings))


def carafe_backward(
    grad_output: Tensor, features: Tensor, masks: Tensor, *buffers: Tensor, **settings: int
) -> None:
    """Write the gradients of the features and the masks into the last two buffers."""
    write_gradients(
        lambda a, b: _reassemble(a, b, **settings), (features, masks), grad_output, buffers[-2:]
    )


def _mask_channels(device: torch.device, sizes: dict[str, int]) -> tuple[Tensor, Tensor]:
    """Return the mask channel of each pixel pair's offset, and whether the mask covers it.

    Both results are indexed by (other pixel, own pixel).
    """
    offsets, fits = [], []
    for axis in "hw":
        positions = torch.arange(sizes[f"{axis}_feature"], device=device)
        offset = positions[:, None] - positions + sizes[f"half_{axis}_mask"]
        offsets.append(offset)
        fits.append((offset >= 0) & (offset < sizes[f"{axis}_mask"]))
    pixels = sizes["h_feature"] * sizes["w_feature"]
    channels = offsets[0][:, None, :, None] * sizes["w_mask"] + offsets[1][:, None]
    inside = fits[0][:, None, :, None] & fits[1][:, None]
    return (channels * inside).view(pixels, pixels), inside.view(pixels, pixels)


def psamask_forward(x: Tensor, output: Tensor, psa_type: int, **sizes: int) -> None:
    channels, inside = _mask_channels(x.device, sizes)
    pairs = x.flatten(2).gather(1, channels.expand(len(x), -1, -1)).masked_fill_(~inside, 0)
    output.copy_((pairs.mT if psa_type == _DISTRIBUTE else pairs).reshape(output.shape))


def psamask_backward(grad_output: Tensor, grad_x: Tensor, psa_type: int, **sizes: int) -> None:
    channels, inside = _mask_channels(grad_x.device, sizes)
    pairs = grad_output.flatten(2)
    pairs = (pairs.mT if psa_type == _DISTRIBUTE else pairs).masked_fill(~inside, 0)
    grad_x.flatten(2).scatter_add_(1, channels.expand(len(pairs), -1, -1), pairs)


def masked_im2col_forward(
    features: Tensor,
    rows: Tensor,
    columns: Tensor,
    patches: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    padded = F.pad(features[0], (pad_w, kernel_w, pad_h, kernel_h))
    dy = torch.arange(kernel_h, device=rows.device)
    dx = torch.arange(kernel_w, device=rows.device)
    patches.copy_(padded[:, rows + dy[:, None, None], columns + dx[:, None]].flatten(0, 2))


def masked_col2im_forward(
    values: Tensor, rows: Tensor, columns: Tensor, output: Tensor, **sizes: int
) -> None:
    output[0, :, rows, columns] = values.to(output.dtype)
