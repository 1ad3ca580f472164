"""A classifier as a plain function of its input, for tracing."""

from typing import Any

from mmpretrain.models import MultiLabelClsHead
from torch import Tensor, nn


class _Logits(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.classifier(x),)


def exportable(model: nn.Module) -> tuple[nn.Module, list[str]]:
    return _Logits(model), ["logits"]


def graph_notes(model: nn.Module) -> dict[str, Any]:
    is_multi_label = isinstance(model.head, MultiLabelClsHead)
    return {"activation": "sigmoid" if is_multi_label else "softmax"}
