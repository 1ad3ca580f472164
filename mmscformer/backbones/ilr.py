"""ILR, the local mixer of SCFormer's even blocks."""

import torch
from torch import Tensor, nn

from .layers import depthwise_conv


class InceptionLocalRepresentation(nn.Module):
    """Depthwise 3x1, 1x3 and 7x7 convs on a quarter, a quarter and half of the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.shares = [width // 4, width // 4, width // 2]
        self.conv_h = depthwise_conv(self.shares[0], (3, 1))
        self.conv_w = depthwise_conv(self.shares[1], (1, 3))
        self.conv_square = depthwise_conv(self.shares[2], (7, 7))

    def forward(self, x: Tensor) -> Tensor:
        tall, wide, square = x.split(self.shares, dim=1)
        return torch.cat([self.conv_h(tall), self.conv_w(wide), self.conv_square(square)], dim=1)
