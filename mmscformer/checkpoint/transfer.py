"""Transfers a source checkpoint's weights to a model with other classes or another backbone."""

from collections.abc import Mapping, Sequence

from torch import nn

from ..errors import CheckpointError, ConfigError
from ..text import format_list, normalize_name
from .loading import BACKBONE
from .reading import Checkpoint
from .state import State, matching_tensors


def adapt_checkpoint(
    checkpoint: Checkpoint,
    model: nn.Module,
    classes: Sequence[str],
    class_layers: Mapping[str, int],
    heads_only: bool,
) -> tuple[Checkpoint, list[str]]:
    """Return the checkpoint adapted to ``model``, and log lines that say what was transferred.

    Args:
        checkpoint: The source checkpoint.
        model: The target model. Its current values initialise the rows of new classes.
        classes: The target's class names, in label order.
        class_layers: Layers with per-class outputs, and their rows per class. A class with the same
            name keeps its weights. So does the background, whose rows come last.
        heads_only: Whether to take only the neck and head layers that fit.
    """
    state = checkpoint.state
    messages = []
    if class_layers:
        state, kept = _match_classes(checkpoint, model, classes, class_layers)
        messages.append(_describe_match(kept, classes))
    if heads_only:
        state = _matching_heads(checkpoint.with_state(state), model)
        messages.append(f"Taken from {checkpoint.name}: {', '.join(layers_of(state))}.")
    return checkpoint.with_state(state), messages


def _match_classes(
    checkpoint: Checkpoint, model: nn.Module, classes: Sequence[str], layers: Mapping[str, int]
) -> tuple[State, list[str]]:
    """Return the weights with output layers rebuilt for ``classes``, and the classes kept."""
    state, wanted = dict(checkpoint.state), model.state_dict()
    source_classes = list(map(normalize_name, checkpoint.classes or []))
    source_labels = {
        name: source_classes.index(normalize_name(name))
        for name in classes
        if normalize_name(name) in source_classes
    }
    for layer, rows in layers.items():
        weight = wanted.get(f"{layer}.weight")
        if weight is None or len(weight) < rows * len(classes):
            raise ConfigError(
                f"class_layers names {layer}, and the model has no such layer of {rows} rows for "
                f"each of the {len(classes)} classes. Correct it, or remove class_layers."
            )
        background_rows = len(weight) - rows * len(classes)
        source = {key: state.pop(key, None) for key in (f"{layer}.weight", f"{layer}.bias")}
        source_weight = source[f"{layer}.weight"]
        expected_shape = (rows * len(source_classes) + background_rows, *weight.shape[1:])
        if not source_classes or source_weight is None or source_weight.shape != expected_shape:
            continue
        copies = [
            (classes.index(name) * rows, label * rows, rows)
            for name, label in source_labels.items()
        ]
        copies.append((rows * len(classes), rows * len(source_classes), background_rows))
        for key, tensor in source.items():
            if tensor is not None and key in wanted:
                state[key] = wanted[key].clone()
                for to_row, from_row, count in copies:
                    state[key][to_row : to_row + count] = tensor[from_row : from_row + count]
    any_transferred = any(f"{layer}.weight" in state for layer in layers)
    return state, list(source_labels) if any_transferred else []


def _describe_match(kept: Sequence[str], classes: Sequence[str]) -> str:
    new = [name for name in classes if name not in kept]
    return (
        f"Classes that keep their outputs: {format_list(map(repr, kept), 10)}. "
        f"New: {format_list(map(repr, new), 10)}."
    )


def _matching_heads(checkpoint: Checkpoint, model: nn.Module) -> State:
    """Return the neck and head layers whose tensors all fit: a bias is useless on its own."""
    wanted = {key: _layer(key) for key in model.state_dict() if not key.startswith(BACKBONE)}
    state = matching_tensors(
        {k: v for k, v in checkpoint.state.items() if k in wanted}, model, checkpoint.name
    )
    incomplete = {
        layer
        for key, layer in wanted.items()
        if key not in state and not key.endswith("num_batches_tracked")
    }
    # If a conv is newly initialised, the statistics of its norm no longer apply.
    blocks = tuple(layer.removesuffix("conv") for layer in incomplete if layer.endswith(".conv"))
    for key in [key for key in state if wanted[key] in incomplete or key.startswith(blocks)]:
        del state[key]
    if not state:
        raise CheckpointError(
            f"No layer of the neck or heads in {checkpoint.name} fits this model. Give a model of "
            "the same kind and widths."
        )
    return state


def layers_of(state: State) -> list[str]:
    return list(dict.fromkeys(map(_layer, state)))


def _layer(key: str) -> str:
    return key.rpartition(".")[0]
