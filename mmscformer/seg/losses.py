"""A loss that gives weight to thin and rare classes, and a fix for mmseg's class weights."""

import importlib

from mmengine.registry import MODELS
from torch import Tensor, nn

from ..errors import ConfigError
from .label_maps import IGNORE


@MODELS.register_module()
class CrossEntropyWithDice(nn.Module):
    """Cross-entropy, plus the mean soft Dice loss of the classes that occur in the batch.

    Cross-entropy weighs all pixels equally and so neglects small classes, whereas mIoU weighs all
    classes equally. mmseg's DiceLoss does not help, because it pools all classes of an image.

    Args:
        dice_weight: The weight of the Dice loss, relative to the cross-entropy.
        smooth: Pixels added to Dice's numerator and denominator, so that a tiny region cannot
            dominate a step.
        class_weight: Each class's weight in both losses.
        loss_weight: The weight of the total loss.
        loss_name: The loss's name in the log.
    """

    def __init__(
        self,
        dice_weight: float = 1.0,
        smooth: float = 32.0,
        class_weight: list[float] | None = None,
        loss_weight: float = 1.0,
        loss_name: str = "loss_ce_dice",
    ) -> None:
        super().__init__()
        if smooth <= 0:
            raise ConfigError(f"CrossEntropyWithDice has smooth={smooth}. Give more than 0.")
        self.dice_weight = dice_weight
        self.smooth = smooth
        self.class_weight = class_weight
        self.loss_weight = loss_weight
        self.loss_name = loss_name

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = IGNORE,
    ) -> Tensor:
        """Return the loss for (B, classes, H, W) logits, and (B, H, W) labels and pixel weights."""
        if logits.shape[1] < 2:
            raise ConfigError(
                "CrossEntropyWithDice needs an output for each class, and the head has one. Remove "
                "its out_channels=1, or use mmseg's CrossEntropyLoss with use_sigmoid=True."
            )
        is_valid = labels != ignore_index
        labels = labels * is_valid  # Ignored pixels become class 0, with a weight of 0.
        pixel_weight = is_valid.float() if weight is None else is_valid.float() * weight
        log_probs = logits.float().log_softmax(1)
        target_log_probs = log_probs.gather(1, labels[:, None])[:, 0]

        def sum_per_class(values: Tensor) -> Tensor:
            sums = target_log_probs.new_zeros(logits.shape[1])
            return sums.index_add(0, labels.flatten(), (values * pixel_weight).flatten())

        target_area = sum_per_class(is_valid)
        intersection = sum_per_class(target_log_probs.exp())
        predicted_area = (log_probs.exp() * pixel_weight[:, None]).sum((0, 2, 3))
        dice = (2 * intersection + self.smooth) / (predicted_area + target_area + self.smooth)
        is_present = target_area > 0
        losses = self.dice_weight * (1 - dice) * is_present / is_present.sum().clamp(min=1)
        losses = losses - sum_per_class(target_log_probs) / labels.numel()
        if self.class_weight is not None:
            losses = losses * losses.new_tensor(self.class_weight)
        return self.loss_weight * losses.sum()


def patch_class_weights() -> None:
    """Patch mmseg's cross-entropy, which fails when it looks up an ignored pixel's class weight."""
    losses = importlib.import_module("mmseg.models.losses.cross_entropy_loss")
    original = losses.cross_entropy
    if original.__module__ == __name__:
        return

    def cross_entropy(
        pred: Tensor,
        label: Tensor,
        weight: Tensor | None = None,
        class_weight: Tensor | None = None,
        reduction: str = "mean",
        avg_factor: Tensor | float | None = None,
        ignore_index: int = -100,
        avg_non_ignore: bool = False,
    ) -> Tensor:
        if class_weight is not None and avg_factor is None and reduction == "mean":
            avg_factor = class_weight[label[label != ignore_index]].float().sum()
        return original(
            pred, label, weight, class_weight, reduction, avg_factor, ignore_index, avg_non_ignore
        )

    vars(losses)["cross_entropy"] = cross_entropy
