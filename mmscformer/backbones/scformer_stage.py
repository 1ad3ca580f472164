"""SCFormer's blocks, and the stages that hold them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .ilr import InceptionLocalRepresentation
from .layers import Downsample, DropPath, depthwise_conv
from .norms import NormFactory
from .sca import PooledDescriptors, SpatialCoordinationAttention
from .scformer_arch import SCFormerArch
from .sffn import SwitchableFeedForward


class Block(nn.Module):
    """A mixer, then a feed-forward, each after a norm and inside a shortcut."""

    def __init__(
        self,
        width: int,
        mixer: nn.Module,
        ffn: SwitchableFeedForward,
        norm: NormFactory,
        drop_path_rate: float,
    ) -> None:
        super().__init__()
        self.norm1 = norm(width)
        self.mixer = mixer
        self.norm2 = norm(width)
        self.ffn = ffn
        self.drop_path = DropPath(drop_path_rate)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.mixer(self.norm1(x)))
        return x + self.drop_path(self.ffn(self.norm2(x)))


class Stage(nn.Module):
    """Holds what halves the map (except in stage 0), and the blocks. The backbone runs them."""

    def __init__(
        self, arch: SCFormerArch, index: int, norm: NormFactory, drop_path_rates: Sequence[float]
    ) -> None:
        super().__init__()
        width = arch.channels[index]
        self.downsample = (
            Downsample(arch.channels[index - 1], width, norm) if index else nn.Identity()
        )
        mixers: dict[str, Callable[[], nn.Module]] = {
            "conv7": lambda: depthwise_conv(width, (7, 7)),
            "ilr": lambda: InceptionLocalRepresentation(width),
            "sca": lambda: SpatialCoordinationAttention(
                width, arch.num_heads[index], arch.pool_sizes[index], norm
            ),
        }
        self.blocks = nn.ModuleList()
        for kind, rate in zip(arch.mixers_of(index), drop_path_rates, strict=True):
            mixer, depthwise = mixers[kind](), index < arch.depthwise_ffn_stages
            ffn = SwitchableFeedForward(width, arch.expansions[index], depthwise)
            self.blocks.append(Block(width, mixer, ffn, norm, rate))

    def dilate(self, dilation: int) -> None:
        """Keep the map's size. Every ``dilation``-th pixel then holds what it did before."""
        _dilate(self.downsample.get_submodule("conv"), dilation // 2)
        for part in self.blocks.modules():
            if isinstance(part, PooledDescriptors):
                part.dilation = dilation
            elif isinstance(part, nn.Conv2d) and part.kernel_size != (1, 1):
                _dilate(part, dilation)


def _dilate(conv: Any, dilation: int) -> None:
    conv.stride, conv.dilation = (1, 1), (dilation, dilation)
    conv.padding = tuple(dilation * (side // 2) for side in conv.kernel_size)
