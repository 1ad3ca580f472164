"""Computing maps again in the backward pass, in place of keeping them."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)
LARGE_MAP = 2**21  # Values. Smaller maps cost less to keep than to compute again.


class _ScratchStatistics:
    """Lets the block's BatchNorms update copies of their buffers, which are then dropped.

    A class, since a graph that is kept enters it again in each backward pass.
    """

    def __init__(self, block: nn.Module) -> None:
        self.block = block

    def __enter__(self) -> None:
        self.originals = [
            (norm, name, buffer)
            for norm in self.block.modules()
            if isinstance(norm, _BatchNorm) and norm.training
            for name, buffer in norm.named_buffers()
        ]
        for norm, name, buffer in self.originals:
            setattr(norm, name, buffer.clone())

    def __exit__(self, *exception: object) -> None:
        for norm, name, buffer in self.originals:
            setattr(norm, name, buffer)


def run_with_recompute(block: nn.Module, x: Tensor) -> Tensor:
    """Return ``block(x)``, keeping none of its maps. BatchNorms count each batch once."""
    if is_compiling():  # The compiler applies the update of the statistics once by itself.
        return checkpoint(block, x, use_reentrant=False)
    contexts = nullcontext(), _ScratchStatistics(block)
    return checkpoint(block, x, use_reentrant=False, context_fn=lambda: contexts)


def sparing_memory(cheap: Callable[..., Tensor], x: Tensor, *more: Tensor) -> Tensor:
    """Return ``cheap(x, *more)``, keeping only its inputs if ``x`` is large.

    It must hold no norm and nothing random. Its last layer is not run again: PyTorch stops once it
    has that layer's input.
    """
    if is_compiling() or torch.jit.is_tracing() or not x.requires_grad or x.numel() < LARGE_MAP:
        return cheap(x, *more)
    return checkpoint(cheap, x, *more, use_reentrant=False, preserve_rng_state=False)
