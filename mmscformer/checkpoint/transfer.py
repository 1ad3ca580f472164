"""Carries what an earlier model has learnt over to other classes, or to another backbone."""

from collections.abc import Mapping, Sequence

from torch import nn

from ..errors import CheckpointError, ConfigError
from ..text import format_list, normalize_name
from .loading import BACKBONE
from .reading import Checkpoint
from .state import State, matching_tensors


def adapted(
    checkpoint: Checkpoint,
    model: nn.Module,
    classes: Sequence[str],
    class_layers: Mapping[str, int],
    heads_only: bool,
) -> tuple[Checkpoint, list[str]]:
    """The checkpoint's weights as ``model`` can use them, and what was taken, in words.

    Args:
        checkpoint: The earlier model.
        model: Its own values fill the rows of the new classes.
        classes: The model's, in label order.
        class_layers: For each layer with outputs for each class, its rows for one. Classes that
            have the same name keep theirs; so does the background, whose rows come last.
        heads_only: Take only the layers after the backbone that fit.
    """
    state, account = checkpoint.state, []
    if class_layers:
        state, kept = with_classes_matched(checkpoint, model, classes, class_layers)
        account.append(describe_match(kept, classes))
    if heads_only:
        state = borrowed_heads(checkpoint.with_state(state), model)
        account.append(f"Taken from {checkpoint.name}: {', '.join(layers_of(state))}.")
    return checkpoint.with_state(state), account


def with_classes_matched(
    checkpoint: Checkpoint, model: nn.Module, classes: Sequence[str], layers: Mapping[str, int]
) -> tuple[State, list[str]]:
    """The weights with their output layers rebuilt for ``classes``, and the classes kept."""
    state, wanted = dict(checkpoint.state), model.state_dict()
    before = list(map(normalize_name, checkpoint.classes or []))
    kept = {name: before.index(key) for name in classes if (key := normalize_name(name)) in before}
    for layer, rows in layers.items():
        if (new := wanted.get(f"{layer}.weight")) is None or len(new) < rows * len(classes):
            raise ConfigError(
                f"class_layers names {layer}, and the model has no such layer of {rows} rows for "
                f"each of the {len(classes)} classes. Correct it, or remove class_layers."
            )
        background = len(new) - rows * len(classes)
        old = {key: state.pop(key, None) for key in (f"{layer}.weight", f"{layer}.bias")}
        fitting_shape = (rows * len(before) + background, *new.shape[1:])
        if not before or getattr(old[f"{layer}.weight"], "shape", None) != fitting_shape:
            continue
        places = [(classes.index(name) * rows, label * rows, rows) for name, label in kept.items()]
        places.append((rows * len(classes), rows * len(before), background))
        for key, tensor in old.items():
            if tensor is not None and key in wanted:
                state[key] = wanted[key].clone()
                for here, there, count in places:
                    state[key][here : here + count] = tensor[there : there + count]
    return state, list(kept) if any(f"{layer}.weight" in state for layer in layers) else []


def describe_match(kept: Sequence[str], classes: Sequence[str]) -> str:
    new = [name for name in classes if name not in kept]
    return (
        f"Classes that keep their outputs: {format_list(map(repr, kept), 10)}. "
        f"New: {format_list(map(repr, new), 10)}."
    )


def borrowed_heads(checkpoint: Checkpoint, model: nn.Module) -> State:
    """The layers after the backbone that fit whole. A bias is no use without its weights."""
    wanted = {key: _layer(key) for key in model.state_dict() if not key.startswith(BACKBONE)}
    state = matching_tensors(
        {k: v for k, v in checkpoint.state.items() if k in wanted}, model, checkpoint.name
    )
    broken = {
        layer
        for key, layer in wanted.items()
        if key not in state and not key.endswith("num_batches_tracked")
    }
    # A norm beside a conv that starts new has the statistics of other features.
    blocks = tuple(layer.removesuffix("conv") for layer in broken if layer.endswith(".conv"))
    for key in [key for key in state if wanted[key] in broken or key.startswith(blocks)]:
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
