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

from ..backbones.arguments import STRIDES
from ..backbones.base import StagedBackbone
from ..backbones.scformer import SCFormer
from ..data.transforms import step_name
from ..errors import ConfigError, ExportError
from ..extras import require
from ..fileio import atomic_write
from ..inference.fuse import fuse
from ..inference.load_model import TrainedModel, normalisation_of
from ..inference.load_timm import Normalised
from ..inference.onnx_export import onnxruntime_session, to_onnx
from ..inference.resizing import Step, describe_step, resized
from ..inference.runtimes import GRAPH_FORMAT
from ..inference.torch_backend import Preprocessor
from ..tasks import PredictionTask, task_of

INPUT_DESCRIPTION = "RGB, 0 to 255"
_REMEDY = "Nothing was written. Try --fixed-size, or --backbone."
_TOLERANCE = 1e-4  # Of an output's relative error.
_LABEL_TOLERANCE = 5e-3  # The share of pixels whose two best classes may swap.


@dataclass(frozen=True)
class Int8Trial:
    """What int8 changed. Each pair is float32's figure, then int8's.

    Attributes:
        runtime: The one that the graph is made for, and was measured in.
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
        outputs: The graph's outputs.
        smallest_side: Of an input; None if the size is fixed.
        errors: The largest relative error in ONNX Runtime, by the shape of the input checked.
            It is the float32 graph's.
        metadata: What the graph says of itself.
        int8: The score and time before and after, if that was asked for.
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
    backbone: bool,
    fixed_size: Sequence[int] | None,
    best_threshold: float | None,
) -> Exported:
    model, task = trained.model, task_of(trained.cfg)
    trunk: Any = model.backbone
    task.check_export()
    module: nn.Module
    whole = None  # The task, if the whole model is exported.
    if backbone:
        module, outputs = trunk, _map_names(trunk)
    elif isinstance(task, PredictionTask):
        whole, (module, outputs) = task, task.export_module(model)
    else:
        raise ConfigError(
            f"A whole {type(model).__name__} cannot be exported. Add --backbone for its maps."
        )
    is_batched = not (fixed_size or getattr(module, "lists_objects", False))
    # For SCFormer's pools, the graph has a form that takes any map.
    smallest = None if fixed_size else 1 if isinstance(trunk, SCFormer) else trunk.smallest_export
    notes = {
        "mmscformer_format": GRAPH_FORMAT,
        "input": INPUT_DESCRIPTION,
        "smallest_side": smallest,
        "batches": is_batched,
        "best_threshold": None if backbone else best_threshold,
        **_for_predict(trained, whole, fixed_size),
    }
    mean, std, is_bgr = normalisation_of(model)
    original = Normalised(module, 255 * mean, 255 * std, is_bgr).eval()
    traced, *checked = _shapes(trunk, smallest, fixed_size, is_batched)
    try:
        graph = to_onnx(fuse(original), _dummy_images(traced), outputs, dynamic=not fixed_size)
    except RuntimeError as error:
        raise ExportError(f"PyTorch cannot export it: {str(error)[:300]}\n{_REMEDY}") from error
    notes = {key: value for key, value in notes.items() if value is not None}
    graph = with_metadata(graph, notes)
    require("onnxruntime")
    errors = {}
    for shape in checked:
        try:
            with torch.no_grad():
                pixels = _dummy_images(shape).numpy()
                own = whole.check_graph(graph, model, pixels) if whole else None
                errors[shape] = _compare(graph, original, pixels) if own is None else own
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise ExportError(f"At {shape}: {error}. {_REMEDY}") from error
    with atomic_write(path) as file:
        file.write(graph)
    return Exported(path, outputs, smallest, errors, notes)


def _for_predict(
    trained: TrainedModel, task: PredictionTask | None, fixed_size: Sequence[int] | None
) -> dict[str, Any]:
    if task is None:
        notes: dict[str, Any] = {"task": "backbone", "not_for_predict": "it is a backbone alone"}
    else:
        classes = trained.classes or list(map(str, range(trained.outputs))) or None
        notes = {
            "task": task.name,
            "padding": False,
            "classes": classes,
            **task.export_metadata(trained.model),
        }
        if not classes:
            notes["not_for_predict"] = "neither its config nor its checkpoint named the classes"
        elif (names := task.display_names(classes)) != classes:
            notes["shown_names"] = names
    try:
        preparation = Preprocessor(trained.cfg)
        steps = _resizing(preparation)
    except ConfigError as error:
        return {"not_for_predict": str(error).rstrip("."), **notes}
    if fixed_size:
        size = {"height": fixed_size[0], "width": fixed_size[1]}
        if not (steps and size.items() <= steps[-1].items()):
            steps = [{"step": "stretch", **size, "interpolation": "bilinear", "library": "opencv"}]
        notes |= {"windows": None, "padding": False}
    return {**notes, "white": preparation.white, "resizing": steps}


def _resizing(preparation: Preprocessor) -> list[Step]:
    named = [(step_name(each), each) for each in preparation.steps]
    steps = [describe_step(name, each) for name, each in named if not name.startswith("Pack")]
    for size in ((301, 422), (517, 280), *((97, width) for width in range(140, 148))):  # Rounding.
        image = _dummy_images((1, 3, *size))[0].permute(1, 2, 0).byte().contiguous().numpy()
        expected = preparation(image)["inputs"].permute(1, 2, 0).numpy()
        if not np.array_equal(resized(image, steps), expected):
            raise ConfigError("its test pipeline resizes in a way that metadata cannot describe")
    return steps


def _dummy_images(shape: tuple[int, ...]) -> torch.Tensor:
    """Blotches and grain, so that no two places look alike."""
    random = torch.Generator().manual_seed(0)
    coarse = torch.rand(*shape[:2], shape[2] // 12 + 2, shape[3] // 12 + 2, generator=random)
    blotches = F.interpolate(coarse, shape[2:], mode="bilinear")
    return 200 * blotches + 55 * torch.rand(shape, generator=random)


def _map_names(trunk: StagedBackbone) -> list[str]:
    """A dilated stage shares its stride with the one before, so its name has its number too."""
    return [
        f"stride{stride}" + (f"_stage{stage}" if stride < STRIDES[stage] else "")
        for stage, stride in zip(trunk.out_indices, trunk.out_strides, strict=True)
    ]


def _shapes(
    trunk: StagedBackbone, smallest: int | None, fixed: Sequence[int] | None, is_batched: bool
) -> list[tuple[int, ...]]:
    """The shape to trace at, then those to check."""
    channels, side = trunk.in_channels, 32 * (trunk.smallest_export // 32 + 2)
    if fixed:
        return [(1, channels, *fixed)] * 2
    small = max(smallest or 0, 21)
    return [
        (1, channels, side, side + 32),
        (1 + is_batched, channels, small, small + 50),
        (1, channels, side + 67, side - 13),
    ]


def with_metadata(graph: bytes, notes: Mapping[str, object]) -> bytes:
    onnx = require("onnx")
    model = onnx.load_from_string(graph)
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in notes.items()})
    return model.SerializeToString()


def _compare(graph: bytes, original: nn.Module, pixels: np.ndarray) -> float:
    largest, results = 0.0, onnxruntime_session(graph)(pixels)
    for result, tensor in zip(results, original(torch.from_numpy(pixels)), strict=True):
        expected = tensor.numpy()
        if result.shape != expected.shape:
            fault = f"has the shape {result.shape}, not {expected.shape}"
        elif tensor.is_floating_point():
            error = float(np.linalg.norm(result - expected) / (np.linalg.norm(expected) + 1e-30))
            largest, fault = (
                max(largest, error),
                "" if error < _TOLERANCE else f"is off by {error:.1e}",
            )
        else:
            fault = "" if (result != expected).mean() < _LABEL_TOLERANCE else "has other labels"
        if fault:
            raise ExportError(f"an output of ONNX Runtime {fault}")
    return largest
