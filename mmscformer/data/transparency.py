"""Drawings that lie in a picture's transparency, and would vanish with it."""

import numpy as np
from PIL import Image

from .findings import Fault, Severity

FLATTENED = Fault(
    Severity.NOTE,
    "drawings that show only through their transparency",
    "Dark ones are put on white, and light ones on black.",
)
_ALIKE = 32  # Levels of 255.
_MUCH = 0.25


def flattened_ink(image: Image.Image) -> np.ndarray | None:
    """As RGB on a plain ground, if much of what shows has the colour of what is hidden."""
    if image.mode not in ("RGBA", "LA", "PA") and "transparency" not in image.info:
        return None
    if image.mode.startswith("I"):
        return None
    rgba = np.asarray(image.convert("RGBA"))
    alpha = rgba[..., 3]
    if (least := alpha.min()) == alpha.max() or least > _ALIKE:
        return None
    hidden, shown = (rgba[part][:, :3].astype(np.int16) for part in (alpha == least, alpha > least))
    colour = np.median(hidden, axis=0)
    plain, lost = ((np.abs(each - colour).max(axis=1) < _ALIKE).mean() for each in (hidden, shown))
    if plain < 1 - _MUCH or lost < _MUCH:
        return None
    ground = Image.new("RGBA", image.size, "white" if colour.mean() < 128 else "black")
    return np.asarray(Image.alpha_composite(ground, Image.fromarray(rgba)))[..., :3]
