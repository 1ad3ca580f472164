"""A test pipeline's resizing, as plain data for a graph's metadata, and without a toolbox."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

from ..errors import ConfigError

Step = dict[str, Any]
_FILTERS = {
    "nearest": (cv2.INTER_NEAREST, Image.Resampling.NEAREST),
    "bilinear": (cv2.INTER_LINEAR, Image.Resampling.BILINEAR),
    "bicubic": (cv2.INTER_CUBIC, Image.Resampling.BICUBIC),
    "area": (cv2.INTER_AREA, Image.Resampling.BOX),
    "lanczos": (cv2.INTER_LANCZOS4, Image.Resampling.LANCZOS),
}


def _pair(value: Any) -> tuple[Any, Any]:
    return tuple(value) if isinstance(value, list | tuple) else (value, value)


def describe_step(name: str, given: Mapping[str, Any]) -> Step:
    """Of one transform. ``export`` checks the outcome against the transform itself."""
    how = {
        "interpolation": given.get("interpolation", "bilinear"),
        "library": "pillow" if given.get("backend") == "pillow" else "opencv",
    }
    if name in ("Resize", "CentredResize") and given.get("scale"):
        width, height = scale = _pair(given["scale"])
        if given.get("keep_ratio"):
            return {"step": "fit", "long_side": max(scale), "short_side": min(scale), **how}
        return {"step": "stretch", "width": width, "height": height, **how}
    if name == "Resize" and isinstance(given.get("scale_factor"), int | float):
        return {"step": "zoom", "factor": given["scale_factor"], **how}
    if name == "ResizeEdge" and given.get("edge", "short") == "short":
        return {"step": "short_side", "length": given["scale"], **how}
    if name == "ResizeToMultiple":
        return {"step": "stretch_to_multiple", "multiple": given.get("size_divisor", 32), **how}
    if name == "CenterCrop":
        width, height = _pair(given["crop_size"])
        return {"step": "centre_crop", "width": width, "height": height}
    raise ConfigError(f"its test pipeline has {name}, which a graph's metadata cannot describe")


def _new_size(step: Step, width: int, height: int) -> tuple[int, int]:
    match step["step"]:
        case "stretch":
            return step["width"], step["height"]
        case "stretch_to_multiple":
            unit = step["multiple"]
            return math.ceil(width / unit) * unit, math.ceil(height / unit) * unit
        case "short_side":
            length, short = step["length"], min(width, height)
            return int(length * width / short), int(length * height / short)
        case "zoom":
            zoom = step["factor"]
        case "fit":
            short, long = sorted((width, height))
            zoom = min(step["long_side"] / long, step["short_side"] / short)
        case other:
            raise ConfigError(f"The model's resizing has the step {other!r}. Update mmscformer.")
    return max(1, int(width * zoom + 0.5)), max(1, int(height * zoom + 0.5))


def resized(image: np.ndarray, steps: Sequence[Step]) -> np.ndarray:
    for step in steps:
        height, width = image.shape[:2]
        if step["step"] == "centre_crop":
            spare = height - step["height"], width - step["width"]
            top, left = (max(0, round(each / 2)) for each in spare)
            image = image[top : top + step["height"], left : left + step["width"]]
            continue
        size, (opencv, pillow) = _new_size(step, width, height), _FILTERS[step["interpolation"]]
        if step["library"] == "pillow":
            image = np.asarray(Image.fromarray(image).resize(size, pillow))
        else:
            image = cv2.resize(image, size, interpolation=opencv)
    return image
