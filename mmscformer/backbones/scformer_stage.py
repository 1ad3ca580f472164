"""SCFormer's blocks, and the stages that hold them."""

from collections.abc import Sequence

from torch import Tensor, nn

from .ilr import InceptionLocalRepresentation
from .layers import Downsample, DropPath
from .norms import NormFactory
from .recompute import run_with_recompute
from .sca import SpatialCoordinationAttention
from .scformer_arch import SCFormerArch
from .sffn import SwitchableFeedForward


class Block(nn.Module):
    """A mixer, then a feed-forward, each after a norm and inside a shortcut."""

    def __init__(
        self, width: int, mixer: nn.Module, ffn: nn.Module, norm: NormFactory, drop_path_rate: float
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
    """Halves the map (except in stage 0), then alternates ILR and SCA blocks."""

    def __init__(
        self, arch: SCFormerArch, index: int, norm: NormFactory, drop_path_rates: Sequence[float]
    ) -> None:
        super().__init__()
        width = arch.channels[index]
        self.downsample = (
            Downsample(arch.channels[index - 1], width, norm) if index else nn.Identity()
        )
        self.blocks = nn.ModuleList()
        for position, rate in enumerate(drop_path_rates):
            mixer = (
                SpatialCoordinationAttention(
                    width, arch.num_heads[index], arch.pool_sizes[index], norm
                )
                if position % 2
                else InceptionLocalRepresentation(width)
            )
            depthwise = index < arch.depthwise_ffn_stages
            ffn = SwitchableFeedForward(width, arch.expansions[index], depthwise)
            self.blocks.append(Block(width, mixer, ffn, norm, rate))

    def forward(self, x: Tensor, recompute: bool = False) -> Tensor:
        x = self.downsample(x)
        for block in self.blocks:
            x = run_with_recompute(block, x) if recompute else block(x)
        return x
