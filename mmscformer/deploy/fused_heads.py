"""Lets an FPN and its heads keep the backbone's memory layout on a CPU, with their norms folded."""

from typing import Any

from mmcv.cnn import ConvModule
from torch import nn

from ..backbones import StagedBackbone
from .folding import Kernel, affine_of, is_foldable


def fuse_after_backbone(trunk: object, *parts: nn.Module) -> None:
    """``parts`` must be all that read the backbone's maps, and must take any layout."""
    if not isinstance(trunk, StagedBackbone):
        return
    trunk.output_format = trunk.memory_format
    module: Any
    for module in [each for part in parts for each in part.modules()]:
        if type(module) is ConvModule and _is_plain(module):
            kernel = Kernel.of(module.conv)
            if module.with_norm and is_foldable(module.norm):
                kernel = kernel.then(*affine_of(module.norm))
                setattr(module, module.norm_name, nn.Identity())
            module.conv = kernel.build()


def _is_plain(module: Any) -> bool:
    conv = module.conv
    return (
        type(conv) is nn.Conv2d
        and module.order == ("conv", "norm", "act")
        and not module.with_spectral_norm
        and module.efficient_conv_bn_eval_forward is None
        and conv.padding_mode == "zeros"
        and (conv.kernel_size, conv.padding) in (((1, 1), (0, 0)), ((3, 3), (1, 1)))
        and (conv.stride, conv.dilation) == ((1, 1), (1, 1))
    )
