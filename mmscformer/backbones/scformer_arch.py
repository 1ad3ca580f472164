"""SCFormer's variants, as data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any

from torch import Tensor

from ..errors import ConfigError

PoolSizes = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class SCFormerArch:
    """The shape of a network. Tuples hold one entry for each of the four stages."""

    channels: tuple[int, ...]
    depths: tuple[int, ...]
    expansions: tuple[int, ...]
    depthwise_ffn_stages: int
    num_heads: tuple[int, ...] = (1, 2, 5, 8)
    pool_sizes: tuple[PoolSizes, ...] = (
        ((12, 6), (6, 12), (8, 8)),
        ((8, 4), (4, 8), (4, 4)),
        ((6, 3), (3, 6), (2, 2)),
        ((3, 1), (1, 3), (1, 1)),
    )

    def __post_init__(self) -> None:
        for name in ("channels", "depths", "expansions", "num_heads"):
            if not _are_positive_ints(getattr(self, name), count=4):
                raise self._refusal(name, "four positive integers, one a stage")
        if type(self.depthwise_ffn_stages) is not int or not 0 <= self.depthwise_ffn_stages <= 4:
            raise self._refusal("depthwise_ffn_stages", "an integer from 0 to 4")
        if not _are_pool_sizes(self.pool_sizes):
            raise self._refusal("pool_sizes", "four lists of (height, width) pairs, one a stage")
        for stage, (width, heads) in enumerate(zip(self.channels, self.num_heads, strict=True)):
            if width % 4 or width % heads:
                raise ConfigError(
                    f"arch: stage {stage} has {width} channels, which must be a multiple of 4 and "
                    f"of its {heads} heads. Change 'channels' or 'num_heads'."
                )

    def _refusal(self, name: str, expected: str) -> ConfigError:
        return ConfigError(f"arch: {name!r} must be {expected}, not {getattr(self, name)!r}.")


def _are_positive_ints(values: object, count: int) -> bool:
    return (
        isinstance(values, tuple)
        and len(values) == count
        and all(type(value) is int and value > 0 for value in values)
    )


def _are_pool_sizes(stages: object) -> bool:
    return (
        isinstance(stages, tuple)
        and len(stages) == 4
        and all(isinstance(sizes, tuple) and sizes for sizes in stages)
        and all(_are_positive_ints(size, count=2) for sizes in stages for size in sizes)
    )


SCFORMER_VARIANTS = {
    "xxs": SCFormerArch((24, 48, 120, 192), (2, 2, 4, 2), (8, 4, 4, 4), 3),
    "xs": SCFormerArch((32, 64, 160, 256), (2, 2, 6, 2), (4, 4, 4, 4), 3),
    "s": SCFormerArch((40, 80, 200, 320), (2, 2, 8, 2), (4, 4, 4, 4), 2),
    "m": SCFormerArch((48, 96, 200, 384), (2, 2, 10, 4), (4, 4, 4, 4), 2),
    "ml": SCFormerArch((64, 128, 300, 512), (2, 4, 12, 4), (4, 4, 4, 3), 1),
    "l": SCFormerArch((72, 144, 320, 512), (4, 4, 16, 4), (4, 4, 4, 4), 1),
}


def _as_tuples(value: Any) -> Any:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(_as_tuples(item) for item in value)
    return value


def resolve_arch(arch: str | Mapping[str, Any]) -> SCFormerArch:
    """Return the checked shape for a variant's name, in any letter case, or for a dict."""
    if isinstance(arch, str) and arch.lower() in SCFORMER_VARIANTS:
        return SCFORMER_VARIANTS[arch.lower()]
    if not isinstance(arch, Mapping):
        raise ConfigError(
            f"SCFormer has no arch {arch!r}. Use one of {', '.join(SCFORMER_VARIANTS)}, or a dict."
        )
    required = [field.name for field in fields(SCFormerArch) if field.default is MISSING]
    optional = [field.name for field in fields(SCFormerArch) if field.default is not MISSING]
    faults = [f"unknown key {key!r}" for key in arch if key not in required + optional]
    faults += [f"no {key!r}" for key in required if key not in arch]
    if faults:
        raise ConfigError(
            f"arch has {' and '.join(faults)}. It needs {required} and may have {optional}."
        )
    return SCFormerArch(**{key: _as_tuples(value) for key, value in arch.items()})


def name_variant(state: Mapping[str, Tensor]) -> str:
    """Name the variant whose stages a backbone's state dict holds, for messages."""
    widths: dict[int, int] = {}
    depths: dict[int, int] = {}
    for key, tensor in state.items():
        if match := re.fullmatch(r"stages\.(\d+)\.blocks\.(\d+)\.ffn\.reduce\.bias", key):
            stage, block = map(int, match.groups())
            widths[stage] = tensor.numel()
            depths[stage] = max(depths.get(stage, 0), block + 1)
    if not widths:
        return "no SCFormer stage"
    stages = sorted(widths)
    shape = tuple(widths[i] for i in stages), tuple(depths[i] for i in stages)
    for name, arch in SCFORMER_VARIANTS.items():
        if shape == (arch.channels[: len(stages)], arch.depths[: len(stages)]):
            cut = f" up to stage {stages[-1]}" if len(stages) < 4 else ""
            return f"SCFormer-{name.upper()} (arch={name!r}){cut}"
    return f"SCFormer with channels {shape[0]} and depths {shape[1]}"
