"""Reads the shape of an earlier model's neck and heads from its checkpoint."""

from typing import Any

from ..weights import Checkpoint
from ..weights.records import value_at


def width_of(checkpoint: Checkpoint, layer: str) -> int | None:
    """A layer's number of outputs; None if the model has no such layer."""
    weight = checkpoint.state.get(f"{layer}.weight")
    return None if weight is None else len(weight)


def recorded_model(checkpoint: Checkpoint, dotted_key: str) -> Any:
    """A setting of its model's config; None unless our Runner recorded it."""
    return value_at(checkpoint.run, f"recipe.model.{dotted_key}")
