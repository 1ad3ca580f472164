"""The arithmetic of folding norms into convs, done in double precision."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .fused_conv import FusedConv


def is_foldable(norm: nn.Module) -> bool:
    """Only a norm with stored statistics is the same affine map for every picture."""
    return isinstance(norm, _BatchNorm) and norm.running_var is not None


def affine_of(norm: Any) -> tuple[Tensor, Tensor]:
    """The scale and shift of a foldable norm."""
    scale = (norm.running_var.double() + norm.eps).rsqrt()
    shift = -norm.running_mean.double() * scale
    return (scale * norm.weight, shift * norm.weight + norm.bias) if norm.affine else (scale, shift)


@dataclass(frozen=True)
class Kernel:
    """A conv's weights on their way to a ``FusedConv``."""

    weight: Tensor
    bias: Tensor
    dtype: torch.dtype
    stride: int = 1
    groups: int = 1
    dilation: int = 1

    @classmethod
    def of(cls, layer: Any) -> "Kernel":
        """From an ``nn.Conv2d`` that keeps the size at stride 1, or an ``nn.Linear``."""
        weight = layer.weight.detach().double()
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().double()
        if isinstance(layer, nn.Linear):
            return cls(weight[:, :, None, None], bias, layer.weight.dtype)
        return cls(
            weight, bias, layer.weight.dtype, layer.stride[0], layer.groups, layer.dilation[0]
        )

    def then(self, scale: Tensor, shift: Tensor | float = 0) -> "Kernel":
        """This conv, followed by an affine map of each channel."""
        weight = self.weight * scale[:, None, None, None]
        return replace(self, weight=weight, bias=self.bias * scale + shift)

    def after(self, scale: Tensor, shift: Tensor) -> "Kernel":
        """This 1x1 conv, on an affine map of each channel. Padding would not see the shift."""
        bias = self.bias + self.weight[:, :, 0, 0] @ shift.double()
        return replace(self, weight=self.weight * scale[:, None, None], bias=bias)

    def widened(self, side: int) -> "Kernel":
        rows, columns = ((side - each) // 2 for each in self.weight.shape[2:])
        return replace(self, weight=F.pad(self.weight, (columns, columns, rows, rows)))

    def plus_identity(self) -> "Kernel":
        """This depthwise conv, with its input added."""
        weight = self.weight.clone()
        weight[:, 0, weight.shape[2] // 2, weight.shape[3] // 2] += 1
        return replace(self, weight=weight)

    def build(self, gelu: bool = False) -> FusedConv:
        weight, bias = self.weight.to(self.dtype), self.bias.to(self.dtype)
        return FusedConv(weight, bias, self.stride, self.groups, gelu, self.dilation)


def conv_then_norm(kernel: Kernel, norm: nn.Module, gelu: bool = False) -> nn.Module:
    if is_foldable(norm):
        return kernel.then(*affine_of(norm)).build(gelu)
    return nn.Sequential(kernel.build(), norm, nn.GELU() if gelu else nn.Identity())


def norm_then_convs(norm: nn.Module, *layers: nn.Module) -> tuple[nn.Module, list[Kernel]]:
    """What is left of a norm, and the kernels of the 1x1 layers that read it."""
    kernels = [Kernel.of(layer) for layer in layers]
    if is_foldable(norm):
        return nn.Identity(), [kernel.after(*affine_of(norm)) for kernel in kernels]
    return norm, kernels
