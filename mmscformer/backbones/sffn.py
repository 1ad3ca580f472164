"""SFFN, the feed-forward half of every SCFormer block."""

from torch import Tensor, nn

from .layers import gelu
from .recompute import sparing_memory

# Up to this width, the first conv is also cheap beside the maps that it makes.
_NARROW = 160


class SwitchableFeedForward(nn.Module):
    """Two 1x1 convs, with a depthwise 3x3 between them where ``depthwise`` is set."""

    def __init__(self, width: int, expansion: int, depthwise: bool) -> None:
        super().__init__()
        hidden = width * expansion
        self.expand = nn.Conv2d(width, hidden, 1)
        self.depthwise = (
            nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden) if depthwise else None
        )
        self.reduce = nn.Conv2d(hidden, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        if self.expand.in_channels <= _NARROW:
            return sparing_memory(lambda normed: self._finish(self.expand(normed)), x)
        return sparing_memory(self._finish, self.expand(x))

    def _finish(self, hidden: Tensor) -> Tensor:
        if self.depthwise is not None:
            hidden = self.depthwise(gelu(hidden))
        return self.reduce(gelu(hidden))
