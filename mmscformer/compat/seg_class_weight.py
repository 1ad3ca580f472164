"""mmseg looks up the class weight of every pixel, and so fails on the first ignored one.

Delete this when its ``cross_entropy`` leaves them out.
"""

import importlib

from torch import Tensor


def apply() -> None:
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
