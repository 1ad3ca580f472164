"""Deformable convolution and attention, with the signatures that ``mmcv.ops`` calls."""

from collections.abc import Callable
from functools import partial

import torch
import torchvision
from torch import Tensor

from .common import unsupported, upcast, write_gradients

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
]

Pair = tuple[int, int]
# mmcv's keywords for the stride, padding and dilation, each as height and then width.
_PLAIN_KEYS = ("dH", "dW", "padH", "padW", "dilationH", "dilationW")
_MODULATED_KEYS = ("stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w")


def _reinterpret_size(given: Tensor, size: list[int]) -> Tensor:
    """Reshape the first values of each image's offsets or masks to the spatial ``size``.

    mmcv's modulated kernel ignores their actual size. DyHead passes larger ones, and its published
    weights were trained with this behaviour.
    """
    wanted = given.shape[1] * size[0] * size[1]
    if given[0].numel() < wanted:
        raise ValueError(
            f"modulated_deform_conv: offsets and masks of {tuple(given.shape[2:])} are too small "
            f"for an output of {tuple(size)}."
        )
    return given.flatten(1)[:, :wanted].reshape(*given.shape[:2], *size)


def _convolve(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
) -> Tensor:
    if mask is not None:
        sides = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        size = [
            (side + 2 * pad - gap * (kernel - 1) - 1) // step + 1
            for side, kernel, step, pad, gap in sides
        ]
        offset = _reinterpret_size(upcast(offset), size)
        mask = _reinterpret_size(upcast(mask), size)
    bias = upcast(bias) if bias is not None and bias.numel() else None
    with torch.autocast(x.device.type, enabled=False):
        return torchvision.ops.deform_conv2d(
            upcast(x), upcast(offset), upcast(weight), bias, stride, padding, dilation, mask
        )


def _bind_settings(settings: dict[str, int], *names: str) -> Callable[..., Tensor]:
    """Return ``_convolve`` with the stride, padding and dilation stored under ``names``."""
    stride, padding, dilation = ((settings[names[i]], settings[names[i + 1]]) for i in (0, 2, 4))
    return partial(_convolve, stride=stride, padding=padding, dilation=dilation)


def deform_conv_forward(
    x: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *scratch: Tensor, **settings: int
) -> None:
    output.copy_(_bind_settings(settings, *_PLAIN_KEYS)(x, offset, weight))


def deform_conv_backward_input(
    x: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_x: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    *scratch: Tensor,
    **settings: int,
) -> None:
    targets = grad_x, grad_offset, None
    write_gradients(
        _bind_settings(settings, *_PLAIN_KEYS), (x, offset, weight), grad_output, targets
    )


def deform_conv_backward_parameters(
    x: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    *scratch: Tensor,
    **settings: int,
) -> None:
    inputs = x, offset, torch.zeros_like(grad_weight)  # The output is linear in the weights.
    write_gradients(
        _bind_settings(settings, *_PLAIN_KEYS), inputs, grad_output, (None, None, grad_weight)
    )


def modulated_deform_conv_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    **settings: int,
) -> None:
    output.copy_(_bind_settings(settings, *_MODULATED_KEYS)(x, offset, weight, mask, bias))


def modulated_deform_conv_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    **settings: int,
) -> None:
    inputs = x, offset, weight, mask, bias
    targets = grad_x, grad_offset, grad_weight, grad_mask, grad_bias
    write_gradients(_bind_settings(settings, *_MODULATED_KEYS), inputs, grad_output, targets)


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
        upcast(value), level_shapes, level_starts, upcast(locations), upcast(weights)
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
