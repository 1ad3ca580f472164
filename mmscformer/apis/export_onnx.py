"""Traces a trained model, checks the graph against it, and writes it with its metadata."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ..backbones.fuse import fuse
from ..backbones.registered import SCFormer, StagedBackbone
from ..backbones.scformer import STRIDES
from ..checkpoint.load_timm import Normalised
from ..checkpoint.trained_on import TrainedOn
from ..data.transforms import step_name
from ..errors import ConfigError, ExportError
from ..extras import require
from ..fileio import atomic_write
from ..inference.load_model import TrainedModel, input_normalisation
from ..inference.onnx_export import onnxruntime_session, to_onnx
from ..inference.resizing import Step, apply_resizing, describe_step
from ..inference.runtimes import GRAPH_FORMAT, import_runtime
from ..inference.stored_config import trained_tile
from ..inference.torch_backend import Preprocessor
from ..tasks import PredictionTask, task_of

INPUT_DESCRIPTION = "RGB, 0 to 255"
_REMEDY = "Nothing was written. Try --fixed-size, or --backbone."
_TOLERANCE = 1e-4  # The maximum relative error of an output.
_LABEL_TOLERANCE = 5e-3  # The fraction of pixels whose two best classes may swap.


@dataclass(frozen=True)
class Int8Trial:
    """What int8 changed. The pairs are (float32, int8).

    Attributes:
        runtime: The runtime that the graph is made for, and was measured in.
        images: How many training images it was calibrated on.
        scores: The headline metrics on the test data, in points out of 100.
        milliseconds: The median time of a run of the graph.
    """

    runtime: str
    images: int
    scores: Mapping[str, tuple[float, float]]
    milliseconds: tuple[float, float]


@dataclass(frozen=True)
class Exported:
    """What ``export`` wrote. For weights, only ``path`` is set.

    Attributes:
        path: The file.
        outputs: The names of the graph's outputs.
        smallest_side: The minimum height and width of an input, or None if the size is fixed.
        errors: The float32 graph's largest relative error in ONNX Runtime, by input shape.
        metadata: The metadata stored in the graph.
        int8: The scores and times before and after quantisation, for an int8 export.
    """

    path: Path
    outputs: Sequence[str] = ()
    smallest_side: int | None = None
    errors: Mapping[tuple[int, ...], float] | None = None
    metadata: Mapping[str, Any] | None = None
    int8: Int8Trial | None = None


def export_graph(
    trained: TrainedModel,
    path: Path,
    backbone_only: bool,
    fixed_size: Sequence[int] | None,
    best_threshold: float | None,
) -> Exported:
    model = trained.model
    backbone: Any = model.backbone
    task = task_of(trained.cfg)
    task.check_export()
    module: nn.Module
    exported_task = None  # Stays None if only the backbone is exported.
    if backbone_only:
        module, outputs = backbone, _feature_map_names(backbone)
    elif isinstance(task, PredictionTask):
        exported_task = task
        module, outputs = task.export_module(model)
    else:
        raise ConfigError(
            f"A whole {type(model).__name__} cannot be exported. Add --backbone for its feature "
            "maps."
        )
    is_batched = not (fixed_size or getattr(module, "outputs_detections", False))
    smallest = None
    if not fixed_size:
        # SCFormer's pools are exported in a form that takes feature maps of any size.
        smallest = 1 if isinstance(backbone, SCFormer) else backbone.min_export_size
    metadata = {
        "mmscformer_format": GRAPH_FORMAT,
        "input": INPUT_DESCRIPTION,
        "smallest_side": smallest,
        "batches": is_batched,
        "best_threshold": None if backbone_only else best_threshold,
        **_prediction_metadata(trained, exported_task, fixed_size),
    }
    trained_on = TrainedOn.from_meta(trained.meta)
    if trained_on and not backbone_only:
        metadata |= trained_on.to_meta()
    mean, std, is_bgr = input_normalisation(model)
    original = Normalised(module, 255 * mean, 255 * std, is_bgr).eval()
    traced, *checked = _input_shapes(backbone, smallest, fixed_size, is_batched)
    if not fixed_size and any(step["step"] == "pad" for step in metadata.get("resizing", ())):
        # The necks of RTMDet and YOLOX take only such sizes, which is why their pipelines pad.
        stride = metadata["side_multiple"] = STRIDES[-1]
        checked = [(*shape[:2], *(n + -n % stride for n in shape[2:])) for shape in checked]
    try:
        graph = to_onnx(fuse(original), _dummy_images(traced), outputs, dynamic=not fixed_size)
    except Exception as error:  # A toolbox's code can fail in any way while it is traced.
        raise ExportError(f"PyTorch cannot export it: {str(error)[:300]}\n{_REMEDY}") from error
    metadata = {key: value for key, value in metadata.items() if value is not None}
    graph = with_metadata(graph, metadata)
    import_runtime("onnxruntime")
    errors = {}
    for shape in checked:
        try:
            with torch.no_grad():
                pixels = _dummy_images(shape).numpy()
                worst = exported_task.check_graph(graph, model, pixels) if exported_task else None
                errors[shape] = _compare(graph, original, pixels) if worst is None else worst
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise ExportError(f"At {shape}: {error}. {_REMEDY}") from error
    with atomic_write(path) as file:
        file.write(graph)
    return Exported(path, outputs, smallest, errors, metadata)


def _prediction_metadata(
    trained: TrainedModel, task: PredictionTask | None, fixed_size: Sequence[int] | None
) -> dict[str, Any]:
    """Return the metadata that ``predict`` needs, or the reason why it cannot use the graph."""
    metadata: dict[str, Any]
    if task is None:
        metadata = {"task": "backbone", "not_for_predict": "it is a backbone alone"}
    else:
        classes = trained.classes or list(map(str, range(trained.outputs))) or None
        metadata = {
            "task": task.name,
            "padding": False,
            "classes": classes,
            **task.export_metadata(trained.model),
        }
        if not classes:
            metadata["not_for_predict"] = "neither its config nor its checkpoint named the classes"
        elif task.display_names(classes) != classes:
            metadata["shown_names"] = task.display_names(classes)
    try:
        preprocessor = Preprocessor(trained.cfg)
        steps = _describe_resizing(preprocessor)
    except ConfigError as error:
        return {"not_for_predict": str(error).rstrip("."), **metadata}
    if fixed_size:
        size = {"height": fixed_size[0], "width": fixed_size[1]}
        if not (steps and size.items() <= steps[-1].items()):
            stretch = {"step": "stretch", **size, "interpolation": "bilinear", "library": "opencv"}
            steps = [step for step in steps if step["step"] == "grayscale"] + [stretch]
        metadata |= {"windows": None, "padding": False}
    return {
        **metadata,
        "white": preprocessor.white,
        "ignore_exif": preprocessor.ignore_exif or None,
        "resizing": steps,
        "tile": trained_tile(trained.cfg) or None,
    }


def _describe_resizing(preprocessor: Preprocessor) -> list[Step]:
    """Return the pipeline's resizing steps, after checking that they reproduce it exactly."""
    named = [(step_name(step), step) for step in preprocessor.steps]
    steps = [describe_step(name, step) for name, step in named if not name.startswith("Pack")]
    if preprocessor.loader.is_grayscale:
        steps.insert(0, {"step": "grayscale"})
    padded = [step["step"] == "pad" for step in steps]
    if any(padded[:-1]) or (any(padded) and preprocessor.task.name != "detector"):
        raise ConfigError("its test pipeline pads in a way that metadata cannot describe")
    # Consecutive widths expose differences in rounding.
    for size in ((301, 422), (517, 280), *((97, width) for width in range(140, 148))):
        image = _dummy_images((1, 3, *size))[0].permute(1, 2, 0).byte().contiguous().numpy()
        expected = preprocessor(image)["inputs"].permute(1, 2, 0).numpy()
        if not np.array_equal(apply_resizing(image, steps), expected):
            raise ConfigError("its test pipeline resizes in a way that metadata cannot describe")
    return steps


def _dummy_images(shape: tuple[int, ...]) -> torch.Tensor:
    """Return images of coarse and fine noise, so that no two regions look alike."""
    random = torch.Generator().manual_seed(0)
    coarse = torch.rand(*shape[:2], shape[2] // 12 + 2, shape[3] // 12 + 2, generator=random)
    smooth = F.interpolate(coarse, shape[2:], mode="bilinear")
    return 200 * smooth + 55 * torch.rand(shape, generator=random)


def _feature_map_names(backbone: StagedBackbone) -> list[str]:
    """Name the outputs by stride. A dilated stage repeats a stride, so it adds its number."""
    return [
        f"stride{stride}" + (f"_stage{stage}" if stride < STRIDES[stage] else "")
        for stage, stride in zip(backbone.out_indices, backbone.out_strides, strict=True)
    ]


def _input_shapes(
    backbone: StagedBackbone, smallest: int | None, fixed: Sequence[int] | None, is_batched: bool
) -> list[tuple[int, ...]]:
    """Return the shape to trace at, followed by the shapes to check."""
    channels = backbone.in_channels
    side = 32 * (backbone.min_export_size // 32 + 2)
    if fixed:
        return [(1, channels, *fixed)] * 2
    small = max(smallest or 0, 21)
    return [
        (1, channels, side, side + 32),
        (2 if is_batched else 1, channels, small, small + 50),
        (1, channels, side + 67, side - 13),
    ]


def with_metadata(graph: bytes, metadata: Mapping[str, object]) -> bytes:
    onnx = require("onnx")
    model = onnx.load_from_string(graph)
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model.SerializeToString()


def _compare(graph: bytes, original: nn.Module, pixels: np.ndarray) -> float:
    """Return the graph's largest relative error, or raise ExportError if it is too large."""
    results = onnxruntime_session(graph)(pixels)
    largest = 0.0
    for result, tensor in zip(results, original(torch.from_numpy(pixels)), strict=True):
        expected = tensor.numpy()
        if result.shape != expected.shape:
            raise ExportError(
                f"an output of ONNX Runtime has the shape {result.shape}, not {expected.shape}"
            )
        if tensor.is_floating_point():
            error = float(np.linalg.norm(result - expected) / (np.linalg.norm(expected) + 1e-30))
            if not error < _TOLERANCE:  # This also catches NaN.
                raise ExportError(f"an output of ONNX Runtime is off by {error:.1e}")
            largest = max(largest, error)
        elif (result != expected).mean() >= _LABEL_TOLERANCE:
            raise ExportError("an output of ONNX Runtime has different labels")
    return largest
