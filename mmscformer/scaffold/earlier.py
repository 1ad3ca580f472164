"""Reads the shape of an earlier model's neck and heads from its checkpoint."""

from typing import Any, Protocol

from ..weights import Checkpoint
from ..weights.records import value_at


def width_of(checkpoint: Checkpoint, layer: str) -> int | None:
    """A layer's number of outputs; None if the model has no such layer."""
    weight = checkpoint.state.get(f"{layer}.weight")
    return None if weight is None else len(weight)


def recorded_model(checkpoint: Checkpoint, dotted_key: str) -> Any:
    """A setting of its model's config; None unless our Runner recorded it."""
    return value_at(checkpoint.run, f"recipe.model.{dotted_key}")


class _Capacity(Protocol):
    @property
    def neck_width(self) -> int: ...

    @property
    def lr(self) -> float: ...


def rate_for(neck_width: int, own: _Capacity, wide: _Capacity) -> float:
    """A neck as wide as a GPU's needs that plan's lower rate, on any device."""
    return (wide if neck_width >= wide.neck_width else own).lr
