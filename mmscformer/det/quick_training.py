"""Gives a detector quicker parts for training, with mmdet's results."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from mmcv.cnn import Conv2d
from mmdet.models import FCNMaskHead
from mmdet.models.task_modules import BboxOverlaps2D
from torch import Tensor, nn

from .overlaps import OverlapsByRows


def quicken_training(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        stock: Any = getattr(getattr(module, "assigner", None), "iou_calculator", None)
        if type(stock) is BboxOverlaps2D:
            module.assigner.iou_calculator = OverlapsByRows(stock.scale, stock.dtype)
        if _has_plain_ending(module) and module.conv_logits.weight.is_cpu:
            module.forward = partial(_mask_logits, module)


def _has_plain_ending(head: Any) -> bool:
    return (
        type(head) is FCNMaskHead
        and isinstance(head.upsample, nn.ConvTranspose2d)
        and type(head.conv_logits) in (nn.Conv2d, Conv2d)
        and head.conv_logits.kernel_size == (1, 1)
        and head.upsample.kernel_size == head.upsample.stride
        and head.upsample.padding == (0, 0)
        and head.upsample.groups == 1
        and head.upsample.bias is not None
    )


def _mask_logits(head: FCNMaskHead, x: Tensor) -> Tensor:
    """The last two layers work on each pixel alone. As matrix products a CPU needs far less."""
    for conv in head.convs:
        x = conv(x)
    (count, _, height, width), up, last = x.shape, head.upsample, head.conv_logits
    side = up.stride[0]
    weight = up.weight.permute(2, 3, 1, 0).flatten(0, 2)
    pixels = x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])
    hidden = F.linear(pixels, weight, up.bias.repeat(side * side)).relu_()
    logits = F.linear(hidden.view(-1, up.out_channels), last.weight.flatten(1), last.bias)
    logits = logits.view(count, height, width, side, side, last.out_channels)
    shape = count, last.out_channels, height * side, width * side
    return logits.permute(0, 5, 1, 3, 2, 4).reshape(shape)
