"""Activation checkpointing that counts each batch once in the BatchNorm statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)


@contextmanager
def _scratch_statistics(block: nn.Module) -> Iterator[None]:
    """Let the block's BatchNorms update copies of their buffers, which are then dropped."""
    originals = [
        (norm, name, buffer)
        for norm in block.modules()
        if isinstance(norm, _BatchNorm) and norm.training
        for name, buffer in norm.named_buffers()
    ]
    for norm, name, buffer in originals:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in originals:
            setattr(norm, name, buffer)


def run_with_recompute(block: nn.Module, x: Tensor) -> Tensor:
    """Return ``block(x)``, computing it again in the backward pass instead of storing its maps."""
    if is_compiling():  # The compiler applies the update of the statistics once by itself.
        return checkpoint(block, x, use_reentrant=False)
    has_run = False

    def run(x: Tensor) -> Tensor:
        nonlocal has_run
        if has_run:
            with _scratch_statistics(block):
                return block(x)
        has_run = True
        return block(x)

    return checkpoint(run, x, use_reentrant=False)
