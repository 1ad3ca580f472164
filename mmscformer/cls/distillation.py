"""Hard distillation on a classifier's one head."""

from typing import Any

import torch.nn.functional as F
from mmpretrain.models import ImageClassifier
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from ..errors import ConfigError
from ..inference.load_model import normalisation_of
from ..inference.load_timm import Teacher


@MODELS.register_module()
class HardDistilledClassifier(ImageClassifier):
    """Also learns the class that a frozen teacher picks, on the same mixed batch.

    Its checkpoints are an ImageClassifier's: the teacher is not in them.

    Args:
        teacher: What ``load_timm_model`` takes. Its classes must be the data's, in their order.
        teacher_weight: The teacher's share of the loss.
        kwargs: ImageClassifier's.
    """

    def __init__(self, teacher: str, teacher_weight: float = 0.5, **kwargs: Any) -> None:
        if not 0 <= teacher_weight <= 1:
            raise ConfigError(f"teacher_weight must be from 0 to 1, not {teacher_weight}.")
        super().__init__(**kwargs)
        self.teacher, self.teacher_weight = Teacher(teacher), teacher_weight

    def loss(self, inputs: Tensor, data_samples: list[DataSample]) -> dict[str, Tensor]:
        logits = self.head(self.extract_feat(inputs))
        taught = self.teacher(self._pixels(inputs))
        if taught.shape != logits.shape:
            raise ConfigError(
                f"The teacher {self.teacher.source} has {taught.shape[1]} classes, and the data "
                f"has {logits.shape[1]}. Set model.teacher to one trained on these classes, or use "
                "the config without _distill."
            )
        logs = self.head._get_loss(logits, data_samples)
        return {
            "loss_labels": (1 - self.teacher_weight) * logs.pop("loss"),
            "loss_teacher": self.teacher_weight * F.cross_entropy(logits, taught.argmax(1)),
            **logs,
        }

    def _pixels(self, inputs: Tensor) -> Tensor:
        """Undo the student's normalisation: the teacher has its own."""
        mean, std, is_bgr = normalisation_of(self)
        pixels = inputs * std + mean
        return pixels.flip(1) if is_bgr else pixels
