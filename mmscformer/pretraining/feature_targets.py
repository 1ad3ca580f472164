"""Any timm model's feature maps as targets, and the layers that compare a student's with them."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoint.load_timm import Teacher
from ..errors import ConfigError


class FeatureTeacher(Teacher):
    """A frozen timm model that gives one feature map for each of a student's ``strides``.

    Attributes:
        widths: Those feature maps' numbers of channels.
    """

    def __init__(self, source: str, strides: Sequence[int]) -> None:
        super().__init__(source, features_only=True)
        features: Any = self.network.model
        teacher_strides = features.feature_info.reduction()
        if not set(strides) <= set(teacher_strides):
            raise ConfigError(
                f"The teacher {source} has feature maps at strides {teacher_strides}, and the "
                f"student needs {list(strides)}. Choose a staged network such as a ResNet or a "
                "ConvNeXt."
            )
        last_level = {stride: level for level, stride in enumerate(teacher_strides)}
        self._levels = [last_level[stride] for stride in strides]
        self._is_channels_last = str(getattr(features, "output_fmt", "")).endswith("NHWC")
        self.widths = [features.feature_info.channels()[level] for level in self._levels]

    def targets(self, pixels: Tensor, student_maps: Sequence[Tensor]) -> list[Tensor]:
        """Return float32 NCHW feature maps, of the same heights and widths as ``student_maps``.

        ``pixels`` are (B, 3, H, W) RGB values from 0 to 1.
        """
        features = self(pixels)
        targets = []
        for level, student_map in zip(self._levels, student_maps, strict=True):
            target = features[level]
            if self._is_channels_last:
                target = target.permute(0, 3, 1, 2)
            size = student_map.shape[2:]
            if target.shape[2:] != size:  # The teacher's convs may be unpadded.
                target = F.interpolate(target, size, mode="bilinear")
            targets.append(target.float())
        return targets


def standardisers(widths: Sequence[int]) -> nn.ModuleList:
    """Return a layer for each feature map, which standardises its channels over the batch."""
    return nn.ModuleList(nn.BatchNorm2d(width, affine=False) for width in widths)


def adapters(
    widths: Sequence[int], teacher_widths: Sequence[int], has_hidden_layer: bool = True
) -> nn.ModuleList:
    """Return 1x1 convs from each of the student's feature maps to the teacher's channels."""
    layers = nn.ModuleList()
    for width, teacher_width in zip(widths, teacher_widths, strict=True):
        if has_hidden_layer:
            expand = nn.Conv2d(width, 2 * width, 1)
            layers.append(nn.Sequential(expand, nn.GELU(), nn.Conv2d(2 * width, teacher_width, 1)))
        else:
            layers.append(nn.Conv2d(width, teacher_width, 1))
    return layers


def cosine_distance(predicted: Tensor, target: Tensor) -> Tensor:
    """Return 1 minus the mean cosine between the two tensors' vectors along dimension 1."""
    return 1 - F.cosine_similarity(predicted, target).mean()


class SecondTeacherLoss(nn.Module):
    """The cosine distances of a student's adapted feature maps from those of a timm model.

    Args:
        teacher: A timm model, as ``load_timm_model`` takes it.
        strides: Those of the student's feature maps.
        widths: Their numbers of channels.
        weights: The weight of each one's distance. One with a weight of 0 is not computed.
    """

    def __init__(
        self, teacher: str, strides: Sequence[int], widths: Sequence[int], weights: Sequence[float]
    ) -> None:
        super().__init__()
        has_one_each = isinstance(weights, list | tuple) and len(weights) == len(strides)
        if not has_one_each or min(weights) < 0 or not any(weights):
            raise ConfigError(
                f"second_weights takes a number of 0 or more for each of the strides "
                f"{list(strides)}, and not all 0. It is {weights}."
            )
        self.stages = [stage for stage, weight in enumerate(weights) if weight]
        self.weights = [weights[stage] for stage in self.stages]
        self.teacher = FeatureTeacher(teacher, [strides[stage] for stage in self.stages])
        self.standardisers = standardisers(self.teacher.widths)
        self.adapters = adapters([widths[stage] for stage in self.stages], self.teacher.widths)

    def forward(self, feature_maps: Sequence[Tensor], pixels: Tensor) -> Tensor:
        """Return their weighted sum. ``pixels`` are the student's images, as RGB from 0 to 1."""
        used_maps = [feature_maps[stage] for stage in self.stages]
        total = pixels.new_zeros(())
        for index, target in enumerate(self.teacher.targets(pixels, used_maps)):
            predicted = self.adapters[index](used_maps[index]).float()
            distance = cosine_distance(predicted, self.standardisers[index](target))
            total = total + self.weights[index] * distance
        return total
