"""The error for what only compiled mmcv can do."""

from ..errors import UnsupportedOpError

FALLBACK_OPS = (
    "nms",
    "roi_align",
    "sigmoid_focal_loss",
    "ms_deform_attn",
    "deform_conv",
    "modulated_deform_conv",
    "soft_nms",
    "nms_match",
    "carafe",
    "psa_mask",
    "masked_conv",
)


def unsupported(what: str) -> UnsupportedOpError:
    """The error for an op, or a mode of one, that only compiled mmcv has."""
    return UnsupportedOpError(
        f"{what} needs compiled mmcv, and this environment has mmcv-lite. The fallback covers "
        f"{', '.join(FALLBACK_OPS)}. Choose a model without it, or use an environment with "
        "compiled mmcv (docs/install.md)."
    )
