"""Checks the backbones' arguments, and identifies the variant in a state dict."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from ..errors import ConfigError
from .iformer import HEAD_WIDTH, IFormerArch
from .scformer import SCFormerArch

NUM_STAGES = 4
_MIXERS = ("conv7", "ilr", "sca")
InitCfg = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def resolve_out_indices(out_indices: int | Sequence[int]) -> tuple[int, ...]:
    """Return the stages to output, in the order given, with negative ones counted from the end."""
    given = list(out_indices) if isinstance(out_indices, Sequence) else [out_indices]
    if given and all(_is_integer(i) and -NUM_STAGES <= i < NUM_STAGES for i in given):
        stages = tuple(int(i) % NUM_STAGES for i in given)
        if len(set(stages)) == len(stages):
            return stages
    raise ConfigError(
        f"out_indices must name one or more of the stages 0 to 3, each once, not {out_indices!r}."
    )


def check_arguments(in_channels: int, drop_path_rate: float, frozen_stages: int) -> None:
    if not _is_integer(in_channels) or in_channels < 1:
        raise ConfigError(f"in_channels must be a positive integer, not {in_channels!r}.")
    if not isinstance(drop_path_rate, Real) or not 0 <= float(drop_path_rate) < 1:
        raise ConfigError(f"drop_path_rate must be from 0 to below 1, not {drop_path_rate!r}.")
    if not _is_integer(frozen_stages) or not -1 <= frozen_stages <= NUM_STAGES:
        raise ConfigError(
            "frozen_stages must be -1 (nothing), 0 (the stem) or 1 to 4 (the stem and that many "
            f"stages), not {frozen_stages!r}."
        )


def check_output_stride(output_stride: int, supported: Sequence[int], family: str) -> None:
    if not _is_integer(output_stride) or output_stride not in supported:
        choices = " or ".join(map(str, supported))
        raise ConfigError(f"{family}'s output_stride must be {choices}, not {output_stride!r}.")


def check_booleans(**arguments: object) -> None:
    """Refuse values such as the string 'false', which would count as true."""
    for name, value in arguments.items():
        if value not in (True, False):
            raise ConfigError(f"{name} must be True or False, not {value!r}.")


def split_init_cfg(init_cfg: InitCfg) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
    """Return the ``Pretrained`` entry, if there is one, and the other initialisers."""
    entries = [init_cfg] if isinstance(init_cfg, Mapping | str) else list(init_cfg or [])
    if not all(isinstance(entry, Mapping) and "type" in entry for entry in entries):
        raise ConfigError(
            f"init_cfg must be like dict(type='Pretrained', checkpoint=FILE), not {init_cfg!r}."
        )
    pretrained: list[dict[str, Any]] = []
    others: list[dict[str, Any]] = []
    for entry in entries:
        kind = getattr(entry["type"], "__name__", entry["type"])
        (pretrained if kind in ("Pretrained", "PretrainedInit") else others).append(dict(entry))
    for entry in pretrained:
        unknown = set(entry) - {"type", "checkpoint", "prefix", "map_location"}
        if (
            unknown
            or len(pretrained) > 1
            or not isinstance(entry.get("checkpoint"), str | os.PathLike)
        ):
            raise ConfigError(
                "init_cfg takes one dict(type='Pretrained', checkpoint=FILE), with an optional "
                f"prefix, not {init_cfg!r}."
            )
    return (pretrained[0] if pretrained else None), others


def _are_positive_ints(values: object, count: int) -> bool:
    return (
        isinstance(values, tuple)
        and len(values) == count
        and all(type(value) is int and value > 0 for value in values)
    )


def _invalid_field(arch: object, name: str, expected: str) -> ConfigError:
    return ConfigError(f"arch: {name!r} must be {expected}, not {getattr(arch, name)!r}.")


def _check_per_stage(arch: object, *names: str) -> None:
    for name in names:
        if not _are_positive_ints(getattr(arch, name), count=4):
            raise _invalid_field(arch, name, "four positive integers, one per stage")


def _check_scformer_arch(arch: SCFormerArch) -> None:
    _check_per_stage(arch, "channels", "depths", "expansions", "num_heads")
    if arch.mixers is not None and not _has_valid_mixers(arch):
        raise _invalid_field(arch, "mixers", f"lists of {_MIXERS}, of the lengths {arch.depths}")
    if type(arch.depthwise_ffn_stages) is not int or not 0 <= arch.depthwise_ffn_stages <= 4:
        raise _invalid_field(arch, "depthwise_ffn_stages", "an integer from 0 to 4")
    has_windows = _is_tuple_per_stage(arch.pool_sizes) and all(
        _are_positive_ints(size, 2) for sizes in arch.pool_sizes for size in sizes
    )
    if not has_windows:
        raise _invalid_field(arch, "pool_sizes", "four lists of (height, width) pairs")
    for stage, (width, heads) in enumerate(zip(arch.channels, arch.num_heads, strict=True)):
        if width % 4 or width % heads:
            raise ConfigError(
                f"arch: stage {stage} has {width} channels, which must be a multiple of 4 and "
                f"of its {heads} heads. Change 'channels' or 'num_heads'."
            )


def _has_valid_mixers(arch: Any) -> bool:
    return (
        _is_tuple_per_stage(arch.mixers)
        and tuple(map(len, arch.mixers)) == arch.depths
        and all(name in _MIXERS for names in arch.mixers for name in names)
    )


def _check_iformer_arch(arch: IFormerArch) -> None:
    _check_per_stage(arch, "channels", "attention_strides")
    if type(arch.kernel_size) is not int or arch.kernel_size < 1 or not arch.kernel_size % 2:
        raise _invalid_field(arch, "kernel_size", "a positive odd integer")
    has_heads = _is_tuple_per_stage(arch.attention_heads) and all(
        _are_positive_ints(heads, len(heads)) for heads in arch.attention_heads
    )
    if not has_heads:
        expected = "four lists of positive integers, one per block"
        raise _invalid_field(arch, "attention_heads", expected)
    for stage, (width, heads) in enumerate(zip(arch.channels, arch.attention_heads, strict=True)):
        if width % 2 or width <= HEAD_WIDTH * max(heads):
            raise ConfigError(
                f"arch: stage {stage} has {width} channels, which must be even, and more than "
                f"its {max(heads)} heads of {HEAD_WIDTH}. Change 'channels' or 'attention_heads'."
            )


def _is_tuple_per_stage(value: object) -> bool:
    """Return whether this is four tuples, none of them empty."""
    if not isinstance(value, tuple) or len(value) != NUM_STAGES:
        return False
    return all(isinstance(item, tuple) and item for item in value)


def _as_tuples(value: object) -> object:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(_as_tuples(item) for item in value)
    return value


def resolve_arch(arch: str | Mapping[str, Any], variants: Mapping[str, Any], family: str) -> Any:
    """Return the arch dataclass for a variant's name, or for a dict with an optional ``base``."""
    if isinstance(arch, str) and arch.lower() in variants:
        return variants[arch.lower()]
    if not isinstance(arch, Mapping):
        raise ConfigError(
            f"{family} has no arch {arch!r}. Use one of {', '.join(variants)}, or a dict."
        )
    given = dict(arch)
    if "base" in given:
        given = vars(resolve_arch(given.pop("base"), variants, family)) | given
    arch_class = type(next(iter(variants.values())))
    required = [field.name for field in fields(arch_class) if field.default is MISSING]
    optional = [field.name for field in fields(arch_class) if field.default is not MISSING]
    problems = [f"unknown key {key!r}" for key in given if key not in required + optional]
    problems += [f"no {key!r}" for key in required if key not in given]
    if problems:
        raise ConfigError(
            f"arch has {' and '.join(problems)}. It needs {required}, or a variant's name as "
            f"'base', and may have {optional}."
        )
    shape = arch_class(**{key: _as_tuples(value) for key, value in given.items()})
    if isinstance(shape, SCFormerArch):
        _check_scformer_arch(shape)
    else:
        _check_iformer_arch(shape)
    return shape


def stage_shapes(
    state: Mapping[str, Tensor], bias_pattern: str
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the widths and the depths of the stages in a state dict.

    ``bias_pattern`` matches one bias of each block, and captures its stage and position.
    """
    widths: dict[int, int] = {}
    depths: dict[int, int] = {}
    for key, tensor in state.items():
        match = re.fullmatch(bias_pattern, key)
        if match:
            stage, block = map(int, match.groups())
            widths[stage] = tensor.numel()
            depths[stage] = max(depths.get(stage, 0), block + 1)
    stages = sorted(widths)
    return tuple(widths[i] for i in stages), tuple(depths[i] for i in stages)


def describe_variant(
    state: Mapping[str, Tensor], bias_pattern: str, variants: Mapping[str, Any], family: str
) -> str:
    """Describe the variant whose stages a state dict holds, for messages."""
    widths, depths = stage_shapes(state, bias_pattern)
    stages = len(widths)
    if not stages:
        return f"no {family} stage"
    for name, arch in variants.items():
        if widths == arch.channels[:stages] and depths == arch.depths[:stages]:
            extent = f" up to stage {stages - 1}" if stages < NUM_STAGES else ""
            return f"{family}-{name.upper()} (arch={name!r}){extent}"
    return f"{family} with channels {widths} and depths {depths}"
