"""Initialises a larger SCFormer from a smaller one, so that both compute nearly the same features.

Layers are widened by repeating channels, and new blocks start as the identity.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.registered import SCFormer
from ..backbones.scformer import Block, SpatialCoordinationAttention
from ..checkpoint.widening import copy_counts, source_channels, widen
from .layer_settings import set_layer, set_norm, silence_mixer
from .least_squares import as_rows

_RIDGE_PENALTY = 1e-3


@torch.no_grad()
def grow(small: SCFormer, large: SCFormer, images: Tensor) -> None:
    """Initialise ``large`` from ``small``, and leave both in eval mode.

    The features are exactly the same where each width is multiplied by a whole number. Otherwise
    they differ a little, as SCA's LayerNorm and the sum of its softmax count the repeated channels
    more often than the others.

    Args:
        small: The trained network.
        large: The network to initialise. None of its stages may be narrower or shallower.
        images: A normalised calibration batch. An FFN that gains or loses its depthwise conv, or
            loses hidden channels, cannot be copied, so it is fitted to the old one's output.
    """
    source = small.eval().state_dict()
    for key, tensor in large.eval().state_dict().items():
        if key in source:
            tensor.copy_(widen(source[key], tensor.shape))
    for stage in range(large.num_stages):
        old_blocks, new_blocks = small.stages[stage].blocks, large.stages[stage].blocks
        for old, new in zip(old_blocks, new_blocks, strict=False):
            if isinstance(new.mixer, SpatialCoordinationAttention):
                _balance_values(new.mixer, old.mixer.proj.in_channels)
            if (
                type(new.ffn.depthwise) is not type(old.ffn.depthwise)
                or new.ffn.expand.out_channels < old.ffn.expand.out_channels
            ):
                _zero(new.ffn.reduce)
                (target,) = _outputs(small, images, old)
                _fit_ffn(large, new, images, target)
        if len(new_blocks) > len(old_blocks):
            _make_identities(large, new_blocks[len(old_blocks) :], images)


def _make_identities(backbone: SCFormer, blocks: Sequence[Block], images: Tensor) -> None:
    """Make a stage's added blocks add nothing, and give their norms the stream's statistics.

    An inherited stream is large. Unless it is standardised, the blocks' first steps swamp it.
    """
    for block in blocks:
        silence_mixer(block.mixer)
        _zero(block.ffn.reduce)
    (stream,) = _outputs(backbone, images, blocks[0])
    for block in blocks:
        for norm in (block.norm1, block.norm2):
            set_norm(norm, as_rows(stream))


def _balance_values(sca: SpatialCoordinationAttention, old_width: int) -> None:
    """Shrink the values that have more copies than others, so that attention weighs them as before.

    An inherited SCA relies on its values cancelling in each head's average.
    """
    width = sca.proj.in_channels
    shares = width / old_width / copy_counts(width, old_width).to(sca.proj.weight.device)
    for parameter in sca.value.norm.parameters():
        parameter.mul_(shares)
    sca.gate.conv.weight /= shares[:, None, None, None]


def _fit_ffn(backbone: SCFormer, block: Block, images: Tensor, target: Tensor) -> None:
    """Fit the FFN's zeroed last conv by ridge regression, so that the block outputs ``target``."""
    ffn = block.ffn
    hidden, output = _outputs(backbone, images, ffn.depthwise or ffn.expand, block)
    residual = target[:, source_channels(output.shape[1], target.shape[1])] - output
    x, y = as_rows(F.gelu(hidden)).double(), as_rows(residual).double()
    centred = x - x.mean(0)
    gram = centred.T @ centred
    gram.diagonal().add_(_RIDGE_PENALTY * gram.diagonal().mean())
    weight = torch.linalg.solve(gram, centred.T @ y)
    set_layer(ffn.reduce, weight, y.mean(0) - x.mean(0) @ weight)


def _outputs(backbone: SCFormer, images: Tensor, *modules: nn.Module) -> list[Tensor]:
    """Return the outputs of these modules of the backbone, in the order in which they run."""
    outputs: list[Tensor] = []
    hooks = [module.register_forward_hook(lambda _, x, y: outputs.append(y)) for module in modules]
    backbone(images)
    for hook in hooks:
        hook.remove()
    return outputs


def _zero(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.zero_()
