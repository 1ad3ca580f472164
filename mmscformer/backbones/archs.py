"""Turns an ``arch`` argument into a family's checked shape, and a state dict into a name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

from torch import Tensor

from ..errors import ConfigError


def are_positive_ints(values: object, count: int) -> bool:
    return (
        isinstance(values, tuple)
        and len(values) == count
        and all(type(value) is int and value > 0 for value in values)
    )


def refusal(arch: object, name: str, expected: str) -> ConfigError:
    return ConfigError(f"arch: {name!r} must be {expected}, not {getattr(arch, name)!r}.")


def check_one_a_stage(arch: object, *names: str) -> None:
    for name in names:
        if not are_positive_ints(getattr(arch, name), count=4):
            raise refusal(arch, name, "four positive integers, one a stage")


def _as_tuples(value: object) -> object:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(_as_tuples(item) for item in value)
    return value


def resolve_arch(arch: str | Mapping[str, Any], variants: Mapping[str, Any], family: str) -> Any:
    """``arch`` is a variant's name in any letter case, or a dict, which may have a ``base``."""
    if isinstance(arch, str) and arch.lower() in variants:
        return variants[arch.lower()]
    if not isinstance(arch, Mapping):
        raise ConfigError(
            f"{family} has no arch {arch!r}. Use one of {', '.join(variants)}, or a dict."
        )
    given = dict(arch)
    if "base" in given:
        given = vars(resolve_arch(given.pop("base"), variants, family)) | given
    shape = type(next(iter(variants.values())))
    required = [field.name for field in fields(shape) if field.default is MISSING]
    optional = [field.name for field in fields(shape) if field.default is not MISSING]
    faults = [f"unknown key {key!r}" for key in given if key not in required + optional]
    faults += [f"no {key!r}" for key in required if key not in given]
    if faults:
        raise ConfigError(
            f"arch has {' and '.join(faults)}. It needs {required}, or a variant's name as "
            f"'base', and may have {optional}."
        )
    return shape(**{key: _as_tuples(value) for key, value in given.items()})


def shape_in(
    state: Mapping[str, Tensor], bias_pattern: str
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The stages' widths, and their depths.

    ``bias_pattern`` matches one bias of each block, and captures its stage and position.
    """
    widths: dict[int, int] = {}
    depths: dict[int, int] = {}
    for key, tensor in state.items():
        if match := re.fullmatch(bias_pattern, key):
            stage, block = map(int, match.groups())
            widths[stage] = tensor.numel()
            depths[stage] = max(depths.get(stage, 0), block + 1)
    stages = sorted(widths)
    return tuple(widths[i] for i in stages), tuple(depths[i] for i in stages)


def name_variant(
    state: Mapping[str, Tensor], bias_pattern: str, variants: Mapping[str, Any], family: str
) -> str:
    shape = shape_in(state, bias_pattern)
    if not (stages := len(shape[0])):
        return f"no {family} stage"
    for name, arch in variants.items():
        if shape == (arch.channels[:stages], arch.depths[:stages]):
            cut = f" up to stage {stages - 1}" if stages < 4 else ""
            return f"{family}-{name.upper()} (arch={name!r}){cut}"
    return f"{family} with channels {shape[0]} and depths {shape[1]}"
