"""A timm ConvNeXt as a teacher: its feature maps, its logits, and which channels matter to them."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.scformer import STRIDES
from ..checkpoint.load_timm import Normalised
from ..extras import require
from .least_squares import as_rows, matrix_power, with_noise

_CHUNK = 8
_LABEL_TEMPERATURE = 2.0  # Softer labels give gradients on images that the teacher is sure of.


def is_convnext_classifier(model: Any) -> bool:
    """Return whether a timm model is a ConvNeXt with a classifier and our four strides."""
    if not isinstance(model, require("timm.models").ConvNeXt):
        return False
    strides = tuple(level["reduction"] for level in model.feature_info)
    return strides == STRIDES and model.num_classes > 1


class ConvNeXtTeacher(nn.Module):
    """Maps (B, 3, H, W) RGB values from 0 to 1 to the four stages' feature maps and the logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.normalise = Normalised(
            nn.Identity(), model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
        )
        self.widths = [level["num_chs"] for level in model.feature_info]

    def stem(self, pixels: Tensor) -> Tensor:
        return self.model.stem(self.normalise(pixels).contiguous(memory_format=torch.channels_last))

    def forward(self, pixels: Tensor) -> tuple[list[Tensor], Tensor]:
        x = self.stem(pixels)
        feature_maps = []
        for stage in self.model.stages:
            x = stage(x)
            feature_maps.append(x)
        return feature_maps, self.model.forward_head(self.model.norm_pre(x))

    def importance(self, pixels: Tensor) -> dict[nn.Module, Tensor]:
        """Return a (C, C) matrix for the output of each block, and of each block's norm.

        It is the square root of the Fisher information of those channels. The length of
        ``error @ matrix`` says how much an error there changes the teacher's prediction.
        """
        grams: dict[nn.Module, Any] = defaultdict(int)

        def add_gradient(module: nn.Module, is_channels_last: bool, gradient: Tensor) -> None:
            rows = gradient.flatten(0, 2) if is_channels_last else as_rows(gradient)
            grams[module] += rows.T @ rows

        def watch(is_channels_last: bool, module: nn.Module, _: object, output: Tensor) -> None:
            output.register_hook(partial(add_gradient, module, is_channels_last))

        hooks = []
        for stage in self.model.stages:
            for block in stage.blocks:
                hooks.append(block.register_forward_hook(partial(watch, False)))
                norm_hook = partial(watch, not block.use_conv_mlp)
                hooks.append(block.norm.register_forward_hook(norm_hook))
        with torch.enable_grad():
            for chunk in pixels.split(_CHUNK):
                _, logits = self(chunk.clone().requires_grad_())
                logits = logits / _LABEL_TEMPERATURE
                labels = logits.detach().softmax(1).multinomial(1)[:, 0]
                F.cross_entropy(logits, labels, reduction="sum").backward()
        for hook in hooks:
            hook.remove()
        return {module: matrix_power(with_noise(gram), 0.5) for module, gram in grams.items()}


def mlp_input(block: Any, x: Tensor) -> Tensor:
    """Return the (B, C, H, W) input of a block's MLP, after its depthwise conv and its norm."""
    x = block.conv_dw(x)
    if block.use_conv_mlp:
        return block.norm(x)
    return block.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def is_ordinary_pixel(rows: Tensor, stage: int) -> Tensor:
    """Return a mask of the pixels that are worth imitating, from a stage's (pixels, C) outputs.

    A ConvNeXt keeps huge constants in a few pixels, which would dominate a squared error. In the
    last stage, though, the largest pixels are those of the objects.
    """
    if stage == len(STRIDES) - 1:
        return rows.new_ones(len(rows), dtype=torch.bool)
    lengths = rows.float().norm(dim=1)
    # The geometric mean ignores the huge pixels almost as the median does, and needs no sort.
    return lengths <= 3 * lengths.log().mean().exp()
