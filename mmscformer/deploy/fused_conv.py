"""A conv with its activation or shortcut, as one oneDNN call where PyTorch offers that."""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.recompute import is_compiling

# The private operators have crashed the process on other releases, which no check can catch.
_TESTED_RELEASES = ("2.14.",)
# Chosen once: comparing versions takes longer than a small conv.
_is_autocast = (
    torch.is_autocast_cpu_enabled
    if torch.__version__ < "2.4"
    else partial(torch.is_autocast_enabled, "cpu")
)


def is_plain_cpu_inference(x: Tensor) -> bool:
    """Whether ``x`` is real float32 data on the CPU that nothing traces or differentiates."""
    return (
        type(x) is Tensor
        and not is_compiling()
        and x.is_cpu
        and x.dtype == torch.float32
        and not x.requires_grad
        and not torch.jit.is_tracing()
        and not _is_autocast()
    )


class FusedConv(nn.Module):
    """``gelu(conv(x))`` or ``conv(x) + shortcut``, padded to keep the size at stride 1.

    On the CPU it calls the private operators that ``torch.compile`` uses, with weights laid out
    once for oneDNN. Wherever those are missing or do not apply, it is ``F.conv2d``.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        stride: int = 1,
        groups: int = 1,
        gelu: bool = False,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.clone(memory_format=torch.channels_last), False)
        self.bias = nn.Parameter(bias.clone(), False)
        self.stride, self.groups, self.gelu = [stride, stride], groups, gelu
        self.dilation = [dilation, dilation]
        self.padding = [dilation * (side // 2) for side in weight.shape[2:]]
        self._is_pointwise = (stride, groups, self.padding) == (1, 1, [0, 0])
        self._activation: tuple[Any, ...] = ("gelu", [], "none") if gelu else ("none", [], "")
        self._packed: Tensor | None = None

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if is_plain_cpu_inference(x) and torch.backends.mkldnn.enabled and has_fused_kernels():
            return self._in_one_call(x, shortcut)
        return self._step_by_step(x, shortcut)

    def _step_by_step(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        x = F.conv2d(
            x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )
        if shortcut is not None:
            return x + shortcut
        return F.gelu(x) if self.gelu else x

    def _in_one_call(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        return (self._packed_product if self._is_pointwise else self._packed_conv)(x, shortcut)

    def _packed_product(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        """A 1x1 conv has less to set up in each call as a matrix product."""
        ops, pixels = torch.ops.mkldnn, x.permute(0, 2, 3, 1)
        if self._packed is None:
            self._packed = ops._reorder_linear_weight(self.weight.flatten(1), x[:, 0].numel())
        if shortcut is None:
            out = ops._linear_pointwise.default(pixels, self._packed, self.bias, *self._activation)
        else:
            shortcut = shortcut.permute(0, 2, 3, 1)
            out = ops._linear_pointwise.binary(pixels, shortcut, self._packed, self.bias, "add")
        return out.permute(0, 3, 1, 2)

    def _packed_conv(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        ops = torch.ops.mkldnn
        conv, geometry = (
            ops._convolution_pointwise,
            (self.padding, self.stride, self.dilation, self.groups),
        )
        if self._packed is None:
            self._packed = ops._reorder_convolution_weight(self.weight, *geometry, list(x.shape))
        if shortcut is None:
            return conv.default(x, self._packed, self.bias, *geometry, *self._activation)
        return conv.binary(
            x, shortcut, self._packed, self.bias, *geometry, "add", None, None, [], None
        )

    # The packed copy cannot be pickled, and must follow the weights.

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_packed": None}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._packed = None
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._packed = None
        super()._load_from_state_dict(*args, **kwargs)


@cache
def has_fused_kernels() -> bool:
    """Whether the private operators are tested on this PyTorch, and give the right results."""
    if not torch.__version__.startswith(_TESTED_RELEASES):
        return False
    values = torch.arange(8 * 8 * 9, dtype=torch.float32, device="cpu").sin()
    x = values.view(1, 8, 9, 8).permute(0, 3, 1, 2)
    try:
        for weight in (values.view(8, 8, 3, 3), values[:64].view(8, 8, 1, 1)):
            conv = FusedConv(weight, values[:8], gelu=True)
            for shortcut in (None, x):
                fused, plain = conv._in_one_call(x, shortcut), conv._step_by_step(x, shortcut)
                if not torch.allclose(fused, plain, rtol=1e-5, atol=1e-4):
                    return False
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True
