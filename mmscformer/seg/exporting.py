"""A segmentor as a plain function of its input, for tracing."""

from typing import Any

import torch
import torch.nn.functional as F
from mmseg.models import BaseSegmentor, EncoderDecoder
from mmseg.models.utils import Upsample
from torch import Tensor, nn

from ..errors import ConfigError

_PLAIN = ("mean", 0.0), ("std", 1.0)


class _LogitsAndLabels(nn.Module):
    def __init__(self, segmentor: EncoderDecoder) -> None:
        super().__init__()
        self.segmentor = segmentor

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        head = self.segmentor.decode_head
        logits = head(self.segmentor.extract_feat(x))
        scores = F.interpolate(
            logits, x.shape[2:], mode="bilinear", align_corners=head.align_corners
        )
        if head.out_channels == 1:
            return logits, (scores[:, 0].sigmoid() > head.threshold).long()
        return logits, scores.argmax(1)


def exportable(model: BaseSegmentor) -> tuple[nn.Module, list[str]]:
    if type(model) is not EncoderDecoder or hasattr(model.decode_head, "num_queries"):
        raise ConfigError(
            "Only an EncoderDecoder whose head gives a map of logits can be exported. Add "
            "--backbone for its feature maps."
        )
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            # mmseg's own turns its factor into a size, which a trace would keep.
            if isinstance(child, Upsample) and not child.size:
                options = child.scale_factor, child.mode, child.align_corners
                setattr(parent, name, nn.Upsample(None, *options))
    return _LogitsAndLabels(model), ["logits", "labels"]


def graph_notes(model: EncoderDecoder) -> dict[str, Any]:
    head, testing, preprocessor = model.decode_head, model.test_cfg or {}, model.data_preprocessor
    notes = {"align_corners": head.align_corners}
    if head.out_channels == 1:
        notes["threshold"] = head.threshold
    if testing.get("mode") == "slide":
        notes["windows"] = {"size": list(testing["crop_size"]), "stride": list(testing["stride"])}
    if padding := preprocessor.test_cfg:  # After normalising, and so as another colour.
        mean, std = (getattr(preprocessor, k, torch.full([3], v)).flatten() for k, v in _PLAIN)
        colour = (mean + std * preprocessor.pad_val).tolist()
        notes["padding"] = {
            "multiple": padding.get("size_divisor") or 1,
            "least": list(padding.get("size") or (1, 1)),
            "rgb": colour if preprocessor.channel_conversion else colour[::-1],
        }
    return notes
