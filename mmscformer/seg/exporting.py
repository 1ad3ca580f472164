"""A segmentor as a plain function of its input, for tracing."""

import torch.nn.functional as F
from mmseg.models import BaseSegmentor, EncoderDecoder
from mmseg.models.utils import Upsample
from torch import Tensor, nn

from ..errors import ConfigError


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
