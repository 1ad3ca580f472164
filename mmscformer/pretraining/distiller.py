"""A backbone that learns to predict a frozen teacher's feature maps."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..backbones.scformer import SpatialCoordinationAttention, SwitchableFeedForward
from ..errors import ConfigError
from ..inference.load_timm import Normalised, Teacher

# The normalisation of every bundled config.
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LOSSES = {
    "mse": F.mse_loss,
    "cosine": lambda predicted, target: 1 - F.cosine_similarity(predicted, target).mean(),
}


@MODELS.register_module()
class FeatureDistiller(BaseModel):
    """Each output of ``backbone``, through an adapter, predicts the teacher's map of that stride.

    Args:
        backbone: The student's config.
        teacher: What ``load_timm_model`` takes.
        loss: 'cosine' or 'mse', against the teacher's maps with each channel standardised.
        stage_weights: Of each output's loss.
        hidden_adapters: Whether an adapter has a hidden layer, or is one 1x1 conv.
        zero_branches: Start the last layer of each of SCFormer's SCAs and SFFNs at zero.
        mixup: The share of the crops that another is blended into, for teacher and student alike.
    """

    def __init__(
        self,
        backbone: Mapping[str, Any],
        teacher: str,
        loss: str = "cosine",
        stage_weights: Sequence[float] = (1, 1, 1, 1),
        hidden_adapters: bool = True,
        zero_branches: bool = False,
        mixup: float = 0.0,
    ) -> None:
        super().__init__()
        self.backbone = MODELS.build(dict(backbone))
        if zero_branches:
            _zero_branches(self.backbone)
        strides = self.backbone.out_strides
        if loss not in _LOSSES or len(stage_weights) != len(strides):
            raise ConfigError(
                f"The warm start takes a loss of {list(_LOSSES)} and {len(strides)} stage_weights, "
                f"not {loss!r} and {stage_weights}."
            )
        self.loss, self.stage_weights = _LOSSES[loss], tuple(stage_weights)
        self.mixup = mixup
        self.teacher = Teacher(teacher, features_only=True)
        features: Any = self.teacher.network.model
        offered = features.feature_info.reduction()
        if not set(strides) <= set(offered):
            raise ConfigError(
                f"The teacher {teacher} has maps at strides {offered}, and the student needs "
                f"{list(strides)}. Choose a staged network such as a ResNet or a ConvNeXt."
            )
        self.levels = [max(i for i, each in enumerate(offered) if each == s) for s in strides]
        self.channels_last_teacher = str(getattr(features, "output_fmt", "")).endswith("NHWC")
        widths = [features.feature_info.channels()[level] for level in self.levels]
        self.normalise = Normalised(nn.Identity(), _MEAN, _STD)
        self.standardisers = nn.ModuleList(nn.BatchNorm2d(w, affine=False) for w in widths)
        self.adapters = nn.ModuleList(
            _adapter(ours, theirs, hidden_adapters)
            for ours, theirs in zip(self.backbone.out_channels, widths, strict=True)
        )

    def forward(
        self, inputs: Tensor, data_samples: None = None, mode: str = "loss"
    ) -> dict[str, Tensor] | tuple[Tensor, ...]:
        pixels = inputs / 255
        if self.mixup and mode == "loss":
            chosen, amounts = torch.rand(2, len(pixels), 1, 1, 1, device=pixels.device)
            pixels = pixels.lerp(pixels.roll(1, 0), (chosen < self.mixup) * amounts / 2)
        maps = self.backbone(self.normalise(pixels))
        if mode != "loss":
            return maps
        targets = self._targets(pixels, [each.shape[2:] for each in maps])
        maps = [each.contiguous(memory_format=self.backbone.memory_format) for each in maps]
        parts = zip(self.backbone.out_strides, self.stage_weights, self.adapters, strict=True)
        return {
            f"loss_stride{stride}": weight * self.loss(adapter(ours).float(), target)
            for (stride, weight, adapter), ours, target in zip(parts, maps, targets, strict=True)
        }

    def _targets(self, pixels: Tensor, sizes: Sequence[Sequence[int]]) -> list[Tensor]:
        maps = self.teacher(pixels)
        targets = []
        for level, standardise, size in zip(self.levels, self.standardisers, sizes, strict=True):
            target = maps[level].permute(0, 3, 1, 2) if self.channels_last_teacher else maps[level]
            if target.shape[2:] != size:  # A teacher without padding.
                target = F.interpolate(target, size, mode="bilinear")
            targets.append(standardise(target.float()))
        return targets


def _zero_branches(backbone: nn.Module) -> None:
    for module in backbone.modules():
        if isinstance(module, SwitchableFeedForward):
            nn.init.zeros_(module.reduce.weight)
        elif isinstance(module, SpatialCoordinationAttention):
            nn.init.zeros_(module.proj.weight)


def _adapter(ours: int, theirs: int, has_hidden_layer: bool) -> nn.Module:
    if not has_hidden_layer:
        return nn.Conv2d(ours, theirs, 1)
    return nn.Sequential(nn.Conv2d(ours, 2 * ours, 1), nn.GELU(), nn.Conv2d(2 * ours, theirs, 1))
