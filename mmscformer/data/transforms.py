"""The pipeline step that loads a picture, and the swap that puts our steps into a pipeline."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from mmengine.registry import TRANSFORMS

from .findings import faults_as_errors
from .pictures import WHITE_16_BIT, read_picture


@TRANSFORMS.register_module()
class LoadPicture:
    """LoadImageFromFile, reading as the checks and ``predict`` do. See ``read_picture``."""

    def __init__(
        self, to_float32: bool = False, ignore_exif: bool = False, white: int = WHITE_16_BIT
    ) -> None:
        self.to_float32, self.ignore_exif, self.white = to_float32, ignore_exif, white

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        with faults_as_errors(results["img_path"]):
            picture = read_picture(results["img_path"], self.ignore_exif, self.white)
        return self.attach(picture, results)

    def attach(self, picture: np.ndarray, results: dict[str, Any]) -> dict[str, Any]:
        results["img"] = picture.astype(np.float32) if self.to_float32 else picture
        results["img_shape"] = results["ori_shape"] = picture.shape[:2]
        return results


def step_name(step: object) -> str:
    """A pipeline step's type, without any scope."""
    kind = step.get("type", "") if isinstance(step, Mapping) else ""
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def replace_steps(
    pipeline: Any, name: str, replacement: Mapping[str, Any], kept: tuple[str, ...] = ()
) -> Any:
    """Swap each step of type ``name``, at any depth, carrying over its ``kept`` arguments.

    A step with other arguments was set up for something particular, and stays.
    """
    if isinstance(pipeline, list | tuple):
        return [replace_steps(step, name, replacement, kept) for step in pipeline]
    if not isinstance(pipeline, Mapping):
        return pipeline
    if "transforms" in pipeline:
        return {
            **pipeline,
            "transforms": replace_steps(pipeline["transforms"], name, replacement, kept),
        }
    given = {k: v for k, v in pipeline.items() if v is not None and k not in ("type", "_scope_")}
    if step_name(pipeline) == name and set(given) <= set(kept):
        return {**replacement, **given}
    return pipeline


def with_our_loader(pipeline: Any, ignore_exif: bool, white: int) -> Any:
    loader = dict(type="LoadPicture", ignore_exif=ignore_exif, white=white)
    return replace_steps(pipeline, "LoadImageFromFile", loader, kept=("to_float32",))
