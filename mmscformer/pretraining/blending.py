"""Makes new images from a batch of (B, 3, H, W) crops, on its device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def mixup(pixels: Tensor, fraction: float) -> Tensor:
    """Blend each crop, with this probability, with up to half of the crop before it."""
    if not fraction:
        return pixels
    chosen, amounts = torch.rand(2, len(pixels), 1, 1, 1, device=pixels.device)
    return pixels.lerp(pixels.roll(1, 0), (chosen < fraction) * amounts / 2)


def mosaic(pixels: Tensor, fraction: float) -> Tensor:
    """Replace this fraction of the batch with mosaics of four of its crops, at half their size.

    A mosaic has several small objects, as the images of detection and segmentation do.
    """
    count = round(fraction * len(pixels))
    if not count:
        return pixels
    order = torch.arange(4 * count, device=pixels.device) % len(pixels)
    tiles = F.avg_pool2d(pixels, 2)[order].chunk(4)
    mosaics = torch.cat([torch.cat(tiles[:2], dim=3), torch.cat(tiles[2:], dim=3)], dim=2)
    return torch.cat([mosaics, pixels[count:]])
