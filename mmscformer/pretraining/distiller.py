"""A backbone that learns to predict a frozen teacher's feature maps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..backbones.scformer import SpatialCoordinationAttention, SwitchableFeedForward
from ..checkpoint.load_timm import Normalised
from ..errors import ConfigError
from .blending import mixup
from .feature_targets import FeatureTeacher, adapters, cosine_distance, standardisers

# The normalisation of every bundled config.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": F.mse_loss,
    "cosine": cosine_distance,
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
        self.teacher = FeatureTeacher(teacher, strides)
        self.normalise = Normalised(nn.Identity(), MEAN, STD)
        self.standardisers = standardisers(self.teacher.widths)
        self.adapters = adapters(self.backbone.out_channels, self.teacher.widths, hidden_adapters)

    def forward(
        self, inputs: Tensor, data_samples: None = None, mode: str = "loss"
    ) -> dict[str, Tensor] | tuple[Tensor, ...]:
        pixels = inputs / 255
        if mode == "loss":
            pixels = mixup(pixels, self.mixup)
        features = self.backbone(self.normalise(pixels))
        if mode != "loss":
            return features
        targets = self.teacher.targets(pixels, features)
        losses = {}
        for stage, stride in enumerate(self.backbone.out_strides):
            feature = features[stage].contiguous(memory_format=self.backbone.memory_format)
            target = self.standardisers[stage](targets[stage])
            loss = self.loss(self.adapters[stage](feature).float(), target)
            losses[f"loss_stride{stride}"] = self.stage_weights[stage] * loss
        return losses


def _zero_branches(backbone: nn.Module) -> None:
    for module in backbone.modules():
        if isinstance(module, SwitchableFeedForward):
            nn.init.zeros_(module.reduce.weight)
        elif isinstance(module, SpatialCoordinationAttention):
            nn.init.zeros_(module.proj.weight)
