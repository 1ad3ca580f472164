"""Finds the model's tensors in a checkpoint, and compares them with a model's."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from ..text import format_list

State = dict[str, Tensor]
# EMA weights come first, under timm's and DeiT's names. mmengine keeps its EMA weights in
# `state_dict`, and the raw ones in `ema_state_dict`.
_STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # Added by DDP and by torch.compile.
_SCALE_SUFFIX = ".int8_scale"
# Filters smaller than this, such as depthwise ones, take little room and suffer most from rounding.
_MIN_FAN_IN = 64


def model_state(checkpoint: Mapping[str, object], name: str) -> State:
    """Return the weights to predict with: the EMA weights, if the file has them."""
    for candidate in (*(checkpoint.get(key) for key in _STATE_KEYS), checkpoint):
        if not isinstance(candidate, Mapping):
            continue
        state = {str(key): value for key, value in candidate.items() if isinstance(value, Tensor)}
        if state:
            state = {
                _strip_wrapper_prefixes(key): value for key, value in dequantise(state).items()
            }
            return _convert_official_iformer(state)
    raise CheckpointError(
        f"{name} holds no weights. Its keys are {format_list(map(str, checkpoint))}; "
        "expected tensors at the top or under 'state_dict' or 'model'."
    )


def _convert_official_iformer(state: State) -> State:
    """Add backbone, neck and head prefixes to the keys of the iFormer authors' checkpoints."""
    if not {"patch_embed.proj1.weight", "pos_embed1", "norm.weight", "head.weight"} <= set(state):
        return state
    new_names = {"norm": "neck.norm", "head": "head.fc"}
    renamed = {}
    for key, tensor in state.items():
        part, dot, rest = key.partition(".")
        renamed[new_names.get(part, f"backbone.{part}") + dot + rest] = tensor
    return renamed


def _strip_wrapper_prefixes(key: str) -> str:
    while key.startswith(_WRAPPER_PREFIXES):
        key = key.partition(".")[2]
    return key


def strip_prefix(state: State, prefix: str) -> State:
    """Return the tensors whose keys start with ``prefix``, with the prefix removed."""
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def with_keys_revised(state: State, replacements: Iterable[tuple[str, str]]) -> State:
    """Apply each (pattern, replacement) in turn, as mmengine's ``revise_keys`` does."""
    for pattern, replacement in replacements:
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    return state


def matching_tensors(state: State, module: nn.Module, name: str) -> State:
    """Return the tensors whose keys and shapes match ``module``'s, for ``load_state_dict``."""
    wanted = module.state_dict()
    fitting = OrderedDict(
        (key, tensor)
        for key, tensor in state.items()
        if key in wanted and tensor.shape == wanted[key].shape
    )
    check_finite(fitting, name)
    # Without version metadata, some modules would rename the keys as if they were an old release's.
    fitting._metadata = getattr(wanted, "_metadata", None)  # type: ignore[attr-defined]
    return fitting


def describe_mismatches(given: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> list[str]:
    """Return one line for each way in which ``given`` differs from ``wanted`` in keys or shapes."""
    kinds = {
        "missing from the file": [
            key for key in wanted if key not in given and not key.endswith("num_batches_tracked")
        ],
        "of another shape": [
            f"{key} (file {tuple(given[key].shape)}, model {tuple(tensor.shape)})"
            for key, tensor in wanted.items()
            if key in given and given[key].shape != tensor.shape
        ],
        "not in the model": [
            key for key in given if key not in wanted and not key.endswith("num_batches_tracked")
        ],
    }
    return [f"{len(keys)} {kind}: {format_list(keys)}" for kind, keys in kinds.items() if keys]


def check_fit(
    given: Mapping[str, Tensor], wanted: Mapping[str, Tensor], heading: str, remedy: str
) -> None:
    """Raise CheckpointError, listing the differences, unless the keys and shapes agree."""
    lines = describe_mismatches(given, wanted)
    if lines:
        raise CheckpointError("\n".join([heading, *(f"  {line}" for line in lines), remedy]))


def non_finite_keys(state: Mapping[str, Tensor]) -> list[str]:
    """Return the keys of the tensors that hold a NaN or an infinity."""
    return [
        key
        for key, tensor in state.items()
        if tensor.is_floating_point() and not tensor.isfinite().all()
    ]


def check_finite(state: Mapping[str, Tensor], name: str) -> None:
    keys = non_finite_keys(state)
    if keys:
        raise CheckpointError(
            f"{name} has NaN or infinite values in {format_list(keys)}: the run that wrote it had "
            "diverged. Use an earlier checkpoint."
        )


def quantise(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Round each large weight to int8, and add a scale for each of its output channels."""
    stored = dict(state)
    for key, weight in state.items():
        if weight.is_floating_point() and weight.ndim > 1 and weight[0].numel() >= _MIN_FAN_IN:
            largest = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
            scale = (largest / 127).clamp_min(torch.finfo(weight.dtype).tiny)
            stored[key] = (weight / scale).round().to(torch.int8)
            stored[key + _SCALE_SUFFIX] = scale
    return stored


def dequantise(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo ``quantise``. Any other state dict is returned unchanged."""
    return {
        key: tensor * stored[key + _SCALE_SUFFIX] if key + _SCALE_SUFFIX in stored else tensor
        for key, tensor in stored.items()
        if not key.endswith(_SCALE_SUFFIX)
    }
