"""Pipeline steps that the tasks share."""

from collections.abc import Callable, Mapping
from typing import Any

import cv2
import numpy as np
from mmengine.registry import TRANSFORMS

from .bit_depth import WHITE_16_BIT
from .images import read_image
from .validation import raising_data_errors


@TRANSFORMS.register_module()
class LoadImage:
    """Replaces LoadImageFromFile with ``read_image``, which the checks and ``predict`` also use."""

    def __init__(
        self,
        to_float32: bool = False,
        color_type: str = "color",
        ignore_exif: bool = False,
        white: int = WHITE_16_BIT,
    ) -> None:
        self.to_float32 = to_float32
        self.is_grayscale = color_type == "grayscale"
        self.ignore_exif = ignore_exif
        self.white = white

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        with raising_data_errors(results["img_path"]):
            image = read_image(results["img_path"], self.ignore_exif, self.white)
        return self.attach(image, results)

    def attach(self, image: np.ndarray, results: dict[str, Any]) -> dict[str, Any]:
        """Put a BGR image into the pipeline's results, in the form that the config asks for."""
        if self.is_grayscale:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        results["img"] = image.astype(np.float32) if self.to_float32 else image
        results["img_shape"] = results["ori_shape"] = image.shape[:2]
        return results


def step_name(step: object) -> str:
    """Return a pipeline step's type, without any scope."""
    step_type = step.get("type", "") if isinstance(step, Mapping) else ""
    return str(getattr(step_type, "__name__", step_type)).rpartition(".")[2]


def replace_steps(
    pipeline: Any,
    name: str,
    replacement: Mapping[str, Any],
    kept: tuple[str, ...] = (),
    accepts: Callable[[Mapping[str, Any]], bool] = lambda arguments: True,
) -> Any:
    """Swap each step of type ``name``, at any depth, carrying over its ``kept`` arguments.

    A step with other arguments, or with values that ``accepts`` rejects, is left unchanged.
    """
    if isinstance(pipeline, list | tuple):
        return [replace_steps(step, name, replacement, kept, accepts) for step in pipeline]
    if not isinstance(pipeline, Mapping):
        return pipeline
    if "transforms" in pipeline:
        return {
            **pipeline,
            "transforms": replace_steps(pipeline["transforms"], name, replacement, kept, accepts),
        }
    given = {k: v for k, v in pipeline.items() if v is not None and k not in ("type", "_scope_")}
    if step_name(pipeline) == name and set(given) <= set(kept) and accepts(given):
        return {**replacement, **given}
    return pipeline


def replace_image_loader(pipeline: Any, ignore_exif: bool, white: int) -> Any:
    """Return the pipeline with LoadImage for each LoadImageFromFile that it can stand in for."""

    def is_colour_or_grey(arguments: Mapping[str, Any]) -> bool:
        return arguments.get("color_type", "color") in ("color", "grayscale")

    loader = dict(type="LoadImage", ignore_exif=ignore_exif, white=white)
    kept = ("to_float32", "color_type")
    return replace_steps(pipeline, "LoadImageFromFile", loader, kept, is_colour_or_grey)


def resize_labels(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize a label map by taking the label nearest to each new pixel's centre.

    The toolboxes sample labels at pixel corners but images at pixel centres. That shifts every
    outline half a pixel down and to the right, which matters for small objects.
    """
    return cv2.resize(labels, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)
