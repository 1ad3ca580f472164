"""What the fallback ops share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def precise(tensor: Tensor) -> Tensor:
    """Half precision is computed in float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def write_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_output: Tensor,
    targets: Sequence[Tensor | None],
) -> None:
    """Run ``function`` again, and write each input's gradient into its target, if it has one."""
    leaves = [
        precise(tensor.detach()).requires_grad_(target is not None)
        for tensor, target in zip(inputs, targets, strict=True)
    ]
    with torch.enable_grad():
        function(*leaves).backward(precise(grad_output))
    for leaf, target in zip(leaves, targets, strict=True):
        if target is not None and leaf.grad is not None:
            target.copy_(leaf.grad)
