"""A backbone that learns to predict a frozen teacher's feature maps."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..backbones.scformer import SpatialCoordinationAttention, SwitchableFeedForward
from ..checkpoint.load_timm import Normalised, Teacher
from ..errors import ConfigError
from .blending import mixup

# The normalisation of every bundled config.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LOSSES = {
    "mse": F.mse_loss,
    "cosine": lambda predicted, target: 1 - F.cosine_similarity(predicted, target).mean(),
}


@MODELS.register_module()
class FeatureDistiller(BaseModel):
    """Trains each output of ``backbone`` to predict the teacher's feature map of the same stride.

    Args:
        backbone: The student's config.
        teacher: A timm model, as ``load_timm_model`` takes it.
        loss: 'cosine' or 'mse', against the teacher's feature maps standardised per channel.
        stage_weights: The weight of each output's loss.
        hidden_adapters: Whether the adapters from the student's channels to the teacher's have a
            hidden layer, or are one 1x1 conv.
        zero_branches: Zero-initialise the last layer of each of SCFormer's SCAs and SFFNs.
        mixup: The fraction of crops to apply mixup to. Teacher and student see the same blend.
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
        self.loss = _LOSSES[loss]
        self.stage_weights = tuple(stage_weights)
        self.mixup = mixup
        self.teacher_name = teacher
        self.teacher = Teacher(teacher, features_only=True)
        features: Any = self.teacher.network.model
        teacher_strides = features.feature_info.reduction()
        if not set(strides) <= set(teacher_strides):
            raise ConfigError(
                f"The teacher {teacher} has feature maps at strides {teacher_strides}, and the "
                f"student needs {list(strides)}. Choose a staged network such as a ResNet or a "
                "ConvNeXt."
            )
        last_level = {stride: level for level, stride in enumerate(teacher_strides)}
        self.levels = [last_level[stride] for stride in strides]
        self.channels_last_teacher = str(getattr(features, "output_fmt", "")).endswith("NHWC")
        widths = [features.feature_info.channels()[level] for level in self.levels]
        self.normalise = Normalised(nn.Identity(), MEAN, STD)
        self.standardisers = nn.ModuleList(nn.BatchNorm2d(w, affine=False) for w in widths)
        self.adapters = nn.ModuleList(
            _adapter(in_channels, out_channels, hidden_adapters)
            for in_channels, out_channels in zip(self.backbone.out_channels, widths, strict=True)
        )

    def forward(
        self, inputs: Tensor, data_samples: None = None, mode: str = "loss"
    ) -> dict[str, Tensor] | tuple[Tensor, ...]:
        pixels = inputs / 255
        if mode == "loss":
            pixels = mixup(pixels, self.mixup)
        features = self.backbone(self.normalise(pixels))
        if mode != "loss":
            return features
        targets = self._targets(pixels, [feature.shape[2:] for feature in features])
        losses = {}
        for stage, stride in enumerate(self.backbone.out_strides):
            feature = features[stage].contiguous(memory_format=self.backbone.memory_format)
            loss = self.loss(self.adapters[stage](feature).float(), targets[stage])
            losses[f"loss_stride{stride}"] = self.stage_weights[stage] * loss
        return losses

    def _targets(self, pixels: Tensor, sizes: Sequence[Sequence[int]]) -> list[Tensor]:
        features = self.teacher(pixels)
        targets = []
        for level, standardise, size in zip(self.levels, self.standardisers, sizes, strict=True):
            target = features[level]
            if self.channels_last_teacher:
                target = target.permute(0, 3, 1, 2)
            if target.shape[2:] != size:  # The teacher's convs may be unpadded.
                target = F.interpolate(target, size, mode="bilinear")
            targets.append(standardise(target.float()))
        return targets


def _zero_branches(backbone: nn.Module) -> None:
    for module in backbone.modules():
        if isinstance(module, SwitchableFeedForward):
            nn.init.zeros_(module.reduce.weight)
        elif isinstance(module, SpatialCoordinationAttention):
            nn.init.zeros_(module.proj.weight)


def _adapter(in_channels: int, out_channels: int, has_hidden_layer: bool) -> nn.Module:
    if not has_hidden_layer:
        return nn.Conv2d(in_channels, out_channels, 1)
    hidden = 2 * in_channels
    return nn.Sequential(
        nn.Conv2d(in_channels, hidden, 1), nn.GELU(), nn.Conv2d(hidden, out_channels, 1)
    )
