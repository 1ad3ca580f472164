"""Writes a trained model for use elsewhere: what the ``export`` command calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..backbones import StagedBackbone
from ..backbones.contract import STRIDES
from ..config.reading import ConfigSource
from ..deploy.fusion import fuse
from ..deploy.onnx_graph import onnxruntime_session, to_onnx
from ..errors import ConfigError, ExportError
from ..extras import require
from ..files import PathLike, atomic_write, output_file, refuse_foreign
from ..loading.from_config import load_trained, normalisation_of
from ..loading.from_timm import Normalised
from ..tasks import task_of
from ..weights import Checkpoint
from ..weights.writing import save_backbone

_INPUT = "RGB, 0 to 255"
_REMEDY = "Nothing was written. Try --fixed-size, or --backbone."
_TOLERANCE = 1e-4  # Of an output's relative error.
_LABEL_TOLERANCE = 5e-3  # The share of pixels whose two best classes may swap.


@dataclass(frozen=True)
class Exported:
    """What ``export`` wrote. For weights, only ``path`` is set.

    Attributes:
        path: The file.
        outputs: The graph's outputs.
        smallest_side: Of an input; None if the size is fixed.
        errors: The largest relative error in ONNX Runtime, by the shape of the input checked.
    """

    path: Path
    outputs: Sequence[str] = ()
    smallest_side: int | None = None
    errors: Mapping[tuple[int, ...], float] | None = None


def export(
    config: ConfigSource,
    checkpoint: PathLike,
    output: PathLike,
    *,
    backbone: bool = False,
    fixed_size: Sequence[int] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Exported:
    """Write a checked ONNX graph, or the backbone's weights alone.

    The graph takes ``pixels``: float32 (batch, 3, height, width), RGB from 0 to 255.

    Args:
        config: A path, a bundled config's name, or a Config.
        checkpoint: A path, a URL or hf://owner/repo/file.
        output: An .onnx file for the graph, or a .safetensors file for the backbone's weights.
        backbone: Export only the backbone of the model. Detectors need it.
        fixed_size: The one (height, width) that the graph takes, at a batch of 1.
        cfg_options: Values by dotted key.

    Raises:
        ExportError: ONNX Runtime's results differ from PyTorch's. Nothing is then written.
    """
    path = output_file(output, ".onnx", ".safetensors")
    if path.resolve() == Path(checkpoint).expanduser().resolve():
        raise ConfigError(f"The output would replace the checkpoint {path}. Choose another name.")
    is_graph = path.suffix.lower() == ".onnx"
    refuse_foreign(path, _is_our_graph if is_graph else _are_exported_weights)
    if fixed_size and not is_graph:
        raise ConfigError("--fixed-size is for .onnx files. Weights take any size.")
    trained = load_trained(config, checkpoint, cfg_options)
    trunk = getattr(trained.model, "backbone", None)
    if not isinstance(trunk, StagedBackbone):
        raise ConfigError("export needs a model whose backbone is an SCFormer or an IFormer.")
    if not is_graph:
        kept = {key: value for key, value in trained.meta.items() if key in ("run", "iter")}
        save_backbone(trunk, path, float16=False, **kept)
        return Exported(path)

    task = task_of(trained.cfg)
    if task.backbone_lacks:
        raise ConfigError(f"A graph of this model would lack {task.backbone_lacks}.")
    module: nn.Module
    if backbone:
        module, outputs = trunk, _map_names(trunk)
    elif exportable := task.exportable:
        module, outputs = exportable(trained.model)
    else:
        raise ConfigError(
            f"A whole {type(trained.model).__name__} cannot be exported, only classifiers and "
            "segmentors. Add --backbone for its feature maps."
        )
    mean, std, is_bgr = normalisation_of(trained.model)
    original = Normalised(module, 255 * mean, 255 * std, is_bgr).eval()
    smallest = None if fixed_size else trunk.smallest_export
    traced, *checked = _shapes(trunk.in_channels, trunk.smallest_export, fixed_size)
    fused = fuse(original)
    try:
        graph = to_onnx(fused, torch.zeros(traced), outputs, dynamic=not fixed_size)
    except RuntimeError as error:
        raise ExportError(f"PyTorch cannot export it: {str(error)[:300]}\n{_REMEDY}") from error
    notes = {"input": _INPUT, "smallest_side": smallest, "classes": trained.classes}
    graph = _with_notes(graph, {**notes, "classes": None} if backbone else notes)
    errors = _check(graph, original, checked)
    with atomic_write(path) as file:
        file.write(graph)
    return Exported(path, outputs, smallest, errors)


def _is_our_graph(path: Path) -> bool:
    notes = require("onnx").load(path, load_external_data=False).metadata_props
    return any((note.key, note.value) == ("input", json.dumps(_INPUT)) for note in notes)


def _are_exported_weights(path: Path) -> bool:
    meta = Checkpoint.read(path).meta
    return "mmscformer_version" in meta and "warm_start" not in meta


def _map_names(trunk: StagedBackbone) -> list[str]:
    """A dilated stage shares its stride with the one before, so its name has its number too."""
    return [
        f"stride{stride}" + (f"_stage{stage}" if stride < STRIDES[stage] else "")
        for stage, stride in zip(trunk.out_indices, trunk.out_strides, strict=True)
    ]


def _shapes(channels: int, smallest: int, fixed: Sequence[int] | None) -> list[tuple[int, ...]]:
    """The shape to trace at, then those to check."""
    if fixed:
        return [(1, channels, *fixed)] * 2
    side = 32 * (smallest // 32 + 2)
    return [
        (1, channels, side, side + 32),
        (2, channels, smallest, smallest + 50),
        (1, channels, side + 67, smallest),
    ]


def _with_notes(graph: bytes, notes: Mapping[str, object]) -> bytes:
    onnx = require("onnx")
    model = onnx.load_from_string(graph)
    texts = {key: json.dumps(value) for key, value in notes.items() if value is not None}
    onnx.helper.set_model_props(model, texts)
    return model.SerializeToString()


@torch.no_grad()
def _check(
    graph: bytes, original: nn.Module, shapes: Sequence[tuple[int, ...]]
) -> dict[tuple[int, ...], float]:
    require("onnxruntime")
    errors = {}
    for shape in shapes:
        pixels = 255 * torch.rand(shape, generator=torch.Generator().manual_seed(0))
        try:
            results = onnxruntime_session(graph)(pixels.numpy())
        except Exception as error:  # Its errors share no base class.
            raise ExportError(f"ONNX Runtime failed at {shape}: {error}\n{_REMEDY}") from error
        errors[shape] = 0.0
        for result, tensor in zip(results, original(pixels), strict=True):
            expected = tensor.numpy()
            if result.shape != expected.shape:
                fault = f"has the shape {result.shape}, not {expected.shape}"
            elif tensor.is_floating_point():
                error_size = np.linalg.norm(result - expected) / (np.linalg.norm(expected) + 1e-30)
                errors[shape] = max(errors[shape], float(error_size))
                fault = "" if error_size < _TOLERANCE else f"is off by {error_size:.1e}"
            else:
                fault = "" if (result != expected).mean() < _LABEL_TOLERANCE else "has other labels"
            if fault:
                raise ExportError(f"At {shape}, an output of ONNX Runtime {fault}. {_REMEDY}")
    return errors
