"""A second teacher for the deep maps: a vision transformer's patch tokens."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ConfigError
from ..extras import require
from ..loading.from_timm import Teacher, load_timm_model

_TOKEN_STRIDE = 16


class TokenLesson(nn.Module):
    """The maps of stride 16 and 32 predict the tokens; a cell of the coarser one predicts 2x2.

    Args:
        teacher: A plain ViT, as ``load_timm_model`` takes it.
        widths: Of the student's maps.
        strides: Of the student's maps.
    """

    def __init__(self, teacher: str, widths: Sequence[int], strides: Sequence[int]) -> None:
        super().__init__()
        vit = load_timm_model(teacher)
        if not isinstance(vit, require("timm.models").VisionTransformer):
            raise ConfigError(
                f"The token teacher {teacher} is no plain ViT. Give one such as "
                "vit_small_patch14_dinov2.lvd142m; a staged network goes into --teacher."
            )
        self.patch = vit.patch_embed.patch_size[0]
        self.teacher = Teacher(
            teacher, features_only=True, out_indices=(-1,), dynamic_img_size=True
        )
        self.standardise = nn.BatchNorm2d(vit.embed_dim, affine=False)
        self.strides = tuple(strides)
        self.adapters = nn.ModuleDict(
            {
                str(stride): _adapter(width, vit.embed_dim, stride // _TOKEN_STRIDE)
                for width, stride in zip(widths, strides, strict=True)
                if stride >= _TOKEN_STRIDE
            }
        )

    def forward(self, pixels: Tensor, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        size = [side // _TOKEN_STRIDE * self.patch for side in pixels.shape[2:]]
        (tokens,) = self.teacher(F.interpolate(pixels, size, mode="bilinear"))
        tokens = tokens.float().permute(0, 2, 3, 1)
        target = self.standardise(F.layer_norm(tokens, tokens.shape[3:]).permute(0, 3, 1, 2))
        by_stride = dict(zip(map(str, self.strides), maps, strict=True))
        return {
            f"loss_tokens{stride}": 1
            - F.cosine_similarity(adapter(by_stride[stride]).float(), target).mean()
            for stride, adapter in self.adapters.items()
        }


def _adapter(ours: int, theirs: int, zoom: int) -> nn.Module:
    hidden = 2 * zoom * ours
    return nn.Sequential(
        nn.Conv2d(ours, hidden, 1),
        nn.GELU(),
        nn.Conv2d(hidden, theirs * zoom**2, 1),
        nn.PixelShuffle(zoom),
    )
