"""Folds the backbone's norms and scales into its convs, for faster inference.

The layers are replaced in place, so the network's own ``forward`` still runs. The arithmetic is
done in float64.
"""

import copy
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import ConfigError
from .iformer import IFormer, InceptionBlock, PatchEmbedding, Stem
from .scformer import (
    Block,
    ConvNorm,
    Downsample,
    InceptionLocalRepresentation,
    SCFormer,
    SpatialCoordinationAttention,
    SwitchableFeedForward,
    in_fastest_layout,
)

Model = TypeVar("Model", bound=nn.Module)
IN_PLACE_LAYERS = (Block, Downsample, SpatialCoordinationAttention, SwitchableFeedForward)


def fuse(model: Model) -> Model:
    """Return a faster copy of a backbone, or of any model that holds one, for inference.

    It computes what ``model.eval()`` does, on any device. It cannot be trained, and its state dict
    is not a checkpoint: keep the original's.
    """
    if not isinstance(model, nn.Module) or not _networks_in(model):
        raise ConfigError(f"fuse found no SCFormer or IFormer in this {type(model).__name__}.")
    return fuse_in_place(copy.deepcopy(model))


@torch.no_grad()
def fuse_in_place(model: Model) -> Model:
    """Like ``fuse``, without the copy. A model with none of our backbones is only frozen."""
    for backbone in _networks_in(model):
        if getattr(backbone, "is_fused", False):
            continue
        param = next(backbone.parameters())
        device, dtype = param.device, param.dtype
        for module in list(backbone.to("cpu", torch.float64).modules()):  # MPS has no float64.
            _fuse_module(module)
        backbone.is_fused = True
        backbone.with_cp = False
        backbone.channels_last = True
        backbone.to(device, dtype, memory_format=_fastest_layout(device, dtype))
    model.eval()
    return model.requires_grad_(False)


def _networks_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, SCFormer | IFormer)]


def _fastest_layout(device: torch.device, dtype: torch.dtype) -> torch.memory_format:
    """Return the layout that the network will give its input, which its weights should share."""
    x = in_fastest_layout(torch.empty(1, 2, 2, 2, device=device, dtype=dtype), channels_last=True)
    return torch.contiguous_format if x.is_contiguous() else torch.channels_last


def _fuse_module(module: Any) -> None:
    if isinstance(module, IN_PLACE_LAYERS):
        module.inplace = True
    if isinstance(module, ConvNorm):
        module.norm = fold_following_norm(module.conv, module.norm)
    elif isinstance(module, Block):
        _fuse_scformer_block(module)
    elif isinstance(module, Stem):
        module.norm1 = fold_following_norm(module.proj1, module.norm1)
        module.norm2 = fold_following_norm(module.proj2, module.norm2)
    elif isinstance(module, PatchEmbedding):
        module.norm = fold_following_norm(module.proj, module.norm)
    elif isinstance(module, InceptionBlock):
        _fuse_iformer_block(module)


def _fuse_scformer_block(block: Block) -> None:
    mixer = block.mixer
    if isinstance(mixer, SpatialCoordinationAttention):
        # The pools before the descriptors' convs have no padding, so they commute with the norm.
        block.norm1 = fold_preceding_norm(block.norm1, mixer.value.conv, *mixer.descriptors.projs)
    elif isinstance(mixer, InceptionLocalRepresentation):
        block.mixer = _as_one_conv(mixer)  # norm1 stays, because the conv pads its output with 0.
    block.norm2 = fold_preceding_norm(block.norm2, block.ffn.expand)


def _as_one_conv(ilr: InceptionLocalRepresentation) -> nn.Conv2d:
    """One 7x7 conv whose kernels are padded with zeros is faster than a split and three convs."""
    kernels = []
    for branch in (ilr.conv_h, ilr.conv_w, ilr.conv_square):
        rows, columns = ((7 - side) // 2 for side in branch.kernel_size)
        kernels.append(F.pad(branch.weight, (columns, columns, rows, rows)))
    conv = copy.deepcopy(ilr.conv_square)
    conv.weight = nn.Parameter(torch.cat(kernels))
    conv.in_channels = conv.out_channels = conv.groups = len(conv.weight)
    return conv


def _fuse_iformer_block(block: Any) -> None:
    # As convs, the MLP's layers need no transposes in ONNX, and can be quantised.
    expand, reduce = _as_conv(block.mlp.fc1), _as_conv(block.mlp.fc2)
    block.mlp = nn.Sequential(expand, nn.GELU(), reduce)
    if block.layer_scale_1 is not None:
        _scale_outputs(block.attn.proj, block.layer_scale_1, 0)
        _scale_outputs(reduce, block.layer_scale_2, 0)
        block.layer_scale_1 = block.layer_scale_2 = None


def _as_conv(linear: nn.Linear) -> nn.Conv2d:
    conv = nn.Conv2d(linear.in_features, linear.out_features, 1, device="meta")
    conv.weight, conv.bias = nn.Parameter(linear.weight[:, :, None, None]), linear.bias
    return conv


def fold_following_norm(conv: nn.Conv2d, norm: nn.Module) -> nn.Module:
    """Fold ``norm`` into the conv before it, if it can be. Return what is left of the norm."""
    if not _has_fixed_statistics(norm):
        return norm
    _scale_outputs(conv, *_scale_and_shift(norm))
    return nn.Identity()


def fold_preceding_norm(norm: nn.Module, *convs: Any) -> nn.Module:
    """Fold ``norm`` into the 1x1 convs that read it, if it can be. Return what is left of it."""
    if not _has_fixed_statistics(norm):
        return norm
    scale, shift = _scale_and_shift(norm)
    for conv in convs:
        conv.bias = nn.Parameter(_bias(conv) + conv.weight.flatten(1) @ shift)
        conv.weight = nn.Parameter(conv.weight * scale[:, None, None])
    return nn.Identity()


def _has_fixed_statistics(norm: nn.Module) -> bool:
    return isinstance(norm, _BatchNorm) and norm.running_var is not None


def _scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    scale = (norm.running_var + norm.eps).rsqrt()
    shift = -norm.running_mean * scale
    return (scale * norm.weight, shift * norm.weight + norm.bias) if norm.affine else (scale, shift)


def _scale_outputs(conv: nn.Conv2d, scale: Tensor, shift: Tensor | float) -> None:
    conv.bias = nn.Parameter(_bias(conv) * scale + shift)
    conv.weight = nn.Parameter(conv.weight * scale[:, None, None, None])


def _bias(conv: nn.Conv2d) -> Tensor:
    return conv.weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias
