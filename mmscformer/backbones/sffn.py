"""SFFN, the feed-forward half of every SCFormer block."""

import torch.nn.functional as F
from torch import Tensor, nn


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
        x = F.gelu(self.expand(x))
        if self.depthwise is not None:
            x = F.gelu(self.depthwise(x))
        return self.reduce(x)
