"""Hard-label distillation, without a separate distillation head."""

from typing import Any

import torch.nn.functional as F
from mmpretrain.models import ImageClassifier
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from ..checkpoint.load_timm import Teacher
from ..errors import ConfigError
from ..inference.load_model import input_normalisation


@MODELS.register_module()
class HardDistilledClassifier(ImageClassifier):
    """A classifier that also learns a frozen teacher's top class for the same augmented batch.

    Its checkpoints are an ImageClassifier's: the teacher is not in them.

    Args:
        teacher: A source for ``load_timm_model``. It must have the data's classes, in order.
        teacher_weight: The weight of the teacher's loss. The labels' loss gets the rest.
        kwargs: As for ``ImageClassifier``.
    """

    def __init__(self, teacher: str, teacher_weight: float = 0.5, **kwargs: Any) -> None:
        if not 0 <= teacher_weight <= 1:
            raise ConfigError(f"teacher_weight must be from 0 to 1, not {teacher_weight}.")
        super().__init__(**kwargs)
        self.teacher = Teacher(teacher)
        self.teacher_weight = teacher_weight

    def loss(self, inputs: Tensor, data_samples: list[DataSample]) -> dict[str, Tensor]:
        logits = self.head(self.extract_feat(inputs))
        teacher_logits = self.teacher(self._denormalise(inputs))
        if teacher_logits.shape != logits.shape:
            raise ConfigError(
                f"The teacher {self.teacher.source} has {teacher_logits.shape[1]} classes, and the "
                f"data has {logits.shape[1]}. Set model.teacher to one trained on these classes, "
                "or use the config without _distill."
            )
        losses = self.head._get_loss(logits, data_samples)
        return {
            "loss_labels": (1 - self.teacher_weight) * losses.pop("loss"),
            "loss_teacher": self.teacher_weight * F.cross_entropy(logits, teacher_logits.argmax(1)),
            **losses,
        }

    def _denormalise(self, inputs: Tensor) -> Tensor:
        """Undo the student's normalisation: the teacher has its own."""
        mean, std, is_bgr = input_normalisation(self)
        pixels = inputs * std + mean
        return pixels.flip(1) if is_bgr else pixels
