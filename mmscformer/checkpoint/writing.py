"""Writes checkpoints, and a backbone's weights alone."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError
from ..extras import require
from ..fileio import atomic_write
from ..text import format_list
from ..version import __version__
from .loading import BACKBONE, Loadable
from .reading import FORMAT_VERSION, INT8_FORMAT_VERSION, SAFETENSORS_META_KEY
from .state import State, non_finite_keys, quantise

WEIGHT_SUFFIXES = (".pth", ".safetensors")


def write_checkpoint(checkpoint: Mapping[str, Any], path: Path, remedy: str = "") -> None:
    """Write a checkpoint atomically. A .safetensors file keeps ``state_dict`` and ``meta`` only."""
    # Serialise in memory first, because torch.save reports a failed write with an unrelated error.
    buffer = io.BytesIO()
    if path.suffix.lower() == ".safetensors":
        metadata = {"format": "pt", SAFETENSORS_META_KEY: json.dumps(checkpoint["meta"])}
        buffer.write(require("safetensors.torch").save(checkpoint["state_dict"], metadata))
    else:
        torch.save(checkpoint, buffer)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(buffer.getbuffer())
    except OSError as error:
        raise CheckpointError(
            f"Could not write {path} ({buffer.tell() / 1e6:.1f} MB): {error.strerror or error}. "
            + (remedy or "Make room, or choose another place.")
        ) from error


def save_backbone(
    backbone: Loadable,
    path: Path,
    *,
    classifier: State | None = None,
    float16: bool = False,
    int8: bool = False,
    **meta: object,
) -> None:
    """Write a file for ``--pretrained``, which records ``meta`` and the backbone's arch.

    With the ``neck.`` and ``head.`` tensors of a ``classifier``, the keys are a whole model's.
    """
    state = backbone.state_dict()
    if classifier:
        state = {BACKBONE + key: tensor for key, tensor in state.items()} | classifier
    meta = {"arch": backbone.arch_record, **meta}
    if int8:
        state = quantise(state)
        meta["format_version"] = INT8_FORMAT_VERSION
    save_weights(state, path, float16, **meta)


def save_weights(state: State, path: Path, float16: bool = False, /, **meta: object) -> None:
    state = {
        key: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, tensor in state.items()
    }
    if float16:
        state = {key: t.half() if t.is_floating_point() else t for key, t in state.items()}
        too_large = non_finite_keys(state)
        if too_large:
            raise CheckpointError(
                f"float16 cannot hold {format_list(too_large)}. Leave --float16 out, and "
                "add --resume."
            )
    record = {"format_version": FORMAT_VERSION, "mmscformer_version": __version__}
    write_checkpoint({"meta": {**record, **meta}, "state_dict": state}, path)
