"""A loss under which thin and rare classes count."""

import importlib

from mmengine.registry import MODELS
from torch import Tensor, nn

from ..errors import ConfigError
from .label_maps import IGNORE


@MODELS.register_module()
class CrossEntropyWithDice(nn.Module):
    """Cross-entropy, plus the mean soft Dice loss of the classes that the batch holds.

    Cross-entropy alone counts pixels, so it gives up on a class that has few; mIoU counts classes.
    mmseg's own DiceLoss pools all classes of an image, and so counts pixels too.

    Args:
        dice_weight: Of the Dice loss, beside the cross-entropy.
        smooth: Pixels added to both sides of Dice's fraction, so that a speck cannot rule a step.
        class_weight: Multiplies each class's part in both losses.
        loss_weight: Of the sum.
        loss_name: In the log.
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
        self.dice_weight, self.smooth, self.class_weight = dice_weight, smooth, class_weight
        self.loss_weight, self.loss_name = loss_weight, loss_name

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = IGNORE,
    ) -> Tensor:
        """Of (B, classes, H, W) and (B, H, W). ``weight`` is a pixel sampler's, for each pixel."""
        if logits.shape[1] < 2:
            raise ConfigError(
                "CrossEntropyWithDice needs an output for each class, and the head has one. Remove "
                "its out_channels=1, or use mmseg's CrossEntropyLoss with use_sigmoid=True."
            )
        is_counted = labels != ignore_index
        labels, counted = labels * is_counted, is_counted.float()
        counted = counted if weight is None else counted * weight
        log_chances = logits.float().log_softmax(1)
        log_own = log_chances.gather(1, labels[:, None])[:, 0]

        def by_class(values: Tensor) -> Tensor:
            sums = log_own.new_zeros(logits.shape[1])
            return sums.index_add(0, labels.flatten(), (values * counted).flatten())

        true, overlap = by_class(is_counted), by_class(log_own.exp())
        predicted = (log_chances.exp() * counted[:, None]).sum((0, 2, 3))
        dice = (2 * overlap + self.smooth) / (predicted + true + self.smooth)
        is_present = true > 0
        losses = self.dice_weight * (1 - dice) * is_present / is_present.sum().clamp(min=1)
        losses = losses - by_class(log_own) / labels.numel()
        if self.class_weight is not None:
            losses = losses * losses.new_tensor(self.class_weight)
        return self.loss_weight * losses.sum()


def patch_class_weights() -> None:
    """mmseg looks up the class weight of every pixel, and so fails on the first ignored one."""
    losses = importlib.import_module("mmseg.models.losses.cross_entropy_loss")
    if (stock := losses.cross_entropy).__module__ == __name__:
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
        return stock(
            pred, label, weight, class_weight, reduction, avg_factor, ignore_index, avg_non_ignore
        )

    vars(losses)["cross_entropy"] = cross_entropy
