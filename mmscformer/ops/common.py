"""Errors, dtype promotion and gradient computation that the fallback ops share."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ..errors import UnsupportedOpError

FALLBACK_OPS = (
    "nms",
    "roi_align",
    "sigmoid_focal_loss",
    "ms_deform_attn",
    "deform_conv",
    "modulated_deform_conv",
    "soft_nms",
    "nms_match",
    "carafe",
    "psa_mask",
    "masked_conv",
)


def unsupported(what: str) -> UnsupportedOpError:
    """Return the error for an op, or a mode of one, that only compiled mmcv has."""
    return UnsupportedOpError(
        f"{what} needs compiled mmcv, and this environment has mmcv-lite. The fallback covers "
        f"{', '.join(FALLBACK_OPS)}. Choose a model without it, or use an environment with "
        "compiled mmcv (docs/install.md)."
    )


def missing_op(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    # mmcv checks at import that every op exists, so raise only when the op is called.
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise unsupported(f"The mmcv op {name!r}")

    return refuse


def upcast(tensor: Tensor) -> Tensor:
    """Promote half precision to float32, and leave float64 as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def write_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_output: Tensor,
    targets: Sequence[Tensor | None],
) -> None:
    """Run ``function`` again, and write each input's gradient into its target, if it has one."""
    leaves = [
        upcast(tensor.detach()).requires_grad_(target is not None)
        for tensor, target in zip(inputs, targets, strict=True)
    ]
    with torch.enable_grad():
        function(*leaves).backward(upcast(grad_output))
    for leaf, target in zip(leaves, targets, strict=True):
        if target is not None and leaf.grad is not None:
            target.copy_(leaf.grad)
