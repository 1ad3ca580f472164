"""Turns a model that holds our backbones into one for inference only."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from ..backbones import backbones_in
from ..backbones.iformer import InceptionBlock, PatchEmbedding, Stem
from ..backbones.layers import Downsample
from ..backbones.scformer_stage import Block
from ..errors import ConfigError
from .folding import Kernel, conv_then_norm
from .fused_blocks import fuse_iformer_block, fuse_scformer_block

Model = TypeVar("Model", bound=nn.Module)

_FUSERS: dict[type, Callable[[Any], nn.Module]] = {
    Downsample: lambda part: conv_then_norm(Kernel.of(part.conv), part.norm, gelu=True),
    Block: fuse_scformer_block,
    Stem: lambda part: nn.Sequential(
        conv_then_norm(Kernel.of(part.proj1), part.norm1, gelu=True),
        conv_then_norm(Kernel.of(part.proj2), part.norm2),
    ),
    PatchEmbedding: lambda part: conv_then_norm(Kernel.of(part.proj), part.norm),
    InceptionBlock: fuse_iformer_block,
}


def fuse(model: Model) -> Model:
    """Return a faster copy of a backbone, or of any model that holds one, for inference.

    It computes what ``model.eval()`` does, on any device. It cannot be trained, and its state dict
    is not a checkpoint: keep the original's.
    """
    if not isinstance(model, nn.Module) or not backbones_in(model):
        raise ConfigError(f"fuse found no SCFormer or IFormer in this {type(model).__name__}.")
    return fuse_in_place(copy.deepcopy(model))


@torch.no_grad()
def fuse_in_place(model: Model) -> Model:
    """Like ``fuse``, without the copy. A model with none of our backbones is only frozen."""
    for backbone in backbones_in(model):
        device = next(backbone.parameters()).device
        _replace_parts(backbone.cpu())  # Not every device has double precision.
        backbone.to(device)
        backbone.is_fused, backbone.with_cp = True, False
        backbone.memory_format = torch.channels_last
    return model.eval().requires_grad_(False)


def _replace_parts(parent: nn.Module) -> None:
    for name, child in parent.named_children():
        if type(child) in _FUSERS:
            setattr(parent, name, _FUSERS[type(child)](child))
        else:
            _replace_parts(child)
