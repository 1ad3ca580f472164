"""Describes a test pipeline's resizing as ONNX metadata, and applies it without a toolbox."""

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


def describe_step(name: str, transform: Mapping[str, Any]) -> Step:
    """Describe one transform as a step. ``export`` checks the step against the real transform."""
    method = {
        "interpolation": transform.get("interpolation", "bilinear"),
        "library": "pillow" if transform.get("backend") == "pillow" else "opencv",
    }
    if name in ("Resize", "CentredResize") and transform.get("scale"):
        scale = _pair(transform["scale"])
        width, height = scale
        if transform.get("keep_ratio"):
            return {"step": "fit", "long_side": max(scale), "short_side": min(scale), **method}
        return {"step": "stretch", "width": width, "height": height, **method}
    if name == "Resize" and isinstance(transform.get("scale_factor"), int | float):
        return {"step": "zoom", "factor": transform["scale_factor"], **method}
    if name == "ResizeEdge" and transform.get("edge", "short") == "short":
        return {"step": "short_side", "length": transform["scale"], **method}
    if name == "ResizeToMultiple":
        return {
            "step": "stretch_to_multiple",
            "multiple": transform.get("size_divisor", 32),
            **method,
        }
    if name == "CenterCrop":
        width, height = _pair(transform["crop_size"])
        return {"step": "centre_crop", "width": width, "height": height}
    if name == "Pad" and transform.get("padding_mode", "constant") == "constant":
        value = transform.get("pad_val", 0)
        value = value.get("img", 0) if isinstance(value, Mapping) else value
        width, height = _pair(transform.get("size") or 1)
        return {
            "step": "pad",
            "width": width,
            "height": height,
            "multiple": transform.get("size_divisor") or 1,
            "square": bool(transform.get("pad_to_square")),
            "rgb": np.broadcast_to(value, 3)[::-1].tolist(),
        }
    raise ConfigError(f"its test pipeline has {name}, which a graph's metadata cannot describe")


def _new_size(step: Step, width: int, height: int) -> tuple[int, int]:
    match step["step"]:
        case "stretch":
            return step["width"], step["height"]
        case "stretch_to_multiple":
            multiple = step["multiple"]
            return math.ceil(width / multiple) * multiple, math.ceil(height / multiple) * multiple
        case "short_side":
            length, short = step["length"], min(width, height)
            return int(length * width / short), int(length * height / short)
        case "pad":
            sides = [max(width, height)] * 2 if step["square"] else [width, height]
            width, height = (math.ceil(s / step["multiple"]) * step["multiple"] for s in sides)
            return max(width, step["width"]), max(height, step["height"])
        case "centre_crop":
            return min(width, step["width"]), min(height, step["height"])
        case "zoom":
            factor = step["factor"]
        case "fit":
            short, long = sorted((width, height))
            factor = min(step["long_side"] / long, step["short_side"] / short)
        case other:
            raise ConfigError(
                f"The model has an unknown resizing step {other!r}. Update mmscformer."
            )
    return max(1, int(width * factor + 0.5)), max(1, int(height * factor + 0.5))


def unpadded_size(steps: Sequence[Step], width: int, height: int) -> tuple[int, int]:
    """Return the width and height that the image itself has in the model's input."""
    for step in steps:
        if step["step"] not in ("pad", "grayscale"):
            width, height = _new_size(step, width, height)
    return width, height


def apply_resizing(image: np.ndarray, steps: Sequence[Step]) -> np.ndarray:
    """Apply the steps to a BGR image. The result is (H, W, 3), or after 'grayscale' (H, W, 1)."""
    for step in steps:
        height, width = image.shape[:2]
        if step["step"] == "grayscale":
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
            continue
        if step["step"] == "centre_crop":
            top = max(0, round((height - step["height"]) / 2))
            left = max(0, round((width - step["width"]) / 2))
            image = image[top : top + step["height"], left : left + step["width"]]
            continue
        size = _new_size(step, width, height)
        if step["step"] == "pad":
            margins = 0, size[1] - height, 0, size[0] - width
            image = cv2.copyMakeBorder(
                image, *margins, cv2.BORDER_CONSTANT, value=step["rgb"][::-1]
            )
            continue
        opencv, pillow = _FILTERS[step["interpolation"]]
        if step["library"] == "pillow":
            image = np.asarray(Image.fromarray(image).resize(size, pillow))
        else:
            image = cv2.resize(image, size, interpolation=opencv)
    return np.atleast_3d(image)
