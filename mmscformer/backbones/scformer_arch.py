"""SCFormer's variants, as data."""

from dataclasses import dataclass

from ..errors import ConfigError
from .archs import are_positive_ints, check_one_a_stage, refusal

MIXERS = ("conv7", "ilr", "sca")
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
    mixers: tuple[tuple[str, ...], ...] | None = (
        None  # For each block. None alternates ILR and SCA.
    )

    def __post_init__(self) -> None:
        check_one_a_stage(self, "channels", "depths", "expansions", "num_heads")
        if self.mixers is not None and not _are_mixers(self.mixers, self.depths):
            raise refusal(self, "mixers", f"lists of {MIXERS}, of the lengths {self.depths}")
        if type(self.depthwise_ffn_stages) is not int or not 0 <= self.depthwise_ffn_stages <= 4:
            raise refusal(self, "depthwise_ffn_stages", "an integer from 0 to 4")
        if not _are_pool_sizes(self.pool_sizes):
            raise refusal(self, "pool_sizes", "four lists of (height, width) pairs, one a stage")
        for stage, (width, heads) in enumerate(zip(self.channels, self.num_heads, strict=True)):
            if width % 4 or width % heads:
                raise ConfigError(
                    f"arch: stage {stage} has {width} channels, which must be a multiple of 4 and "
                    f"of its {heads} heads. Change 'channels' or 'num_heads'."
                )

    def mixers_of(self, stage: int) -> tuple[str, ...]:
        if self.mixers is None:
            return tuple(("ilr", "sca")[block % 2] for block in range(self.depths[stage]))
        return self.mixers[stage]


def _are_mixers(stages: object, depths: tuple[int, ...]) -> bool:
    return (
        isinstance(stages, tuple)
        and all(isinstance(names, tuple) for names in stages)
        and tuple(map(len, stages)) == depths
        and all(name in MIXERS for names in stages for name in names)
    )


def _are_pool_sizes(stages: object) -> bool:
    return (
        isinstance(stages, tuple)
        and len(stages) == 4
        and all(isinstance(sizes, tuple) and sizes for sizes in stages)
        and all(are_positive_ints(size, count=2) for sizes in stages for size in sizes)
    )


SCFORMER_VARIANTS = {
    "xxs": SCFormerArch((24, 48, 120, 192), (2, 2, 4, 2), (8, 4, 4, 4), 3),
    "xs": SCFormerArch((32, 64, 160, 256), (2, 2, 6, 2), (4, 4, 4, 4), 3),
    "s": SCFormerArch((40, 80, 200, 320), (2, 2, 8, 2), (4, 4, 4, 4), 2),
    "m": SCFormerArch((48, 96, 200, 384), (2, 2, 10, 4), (4, 4, 4, 4), 2),
    "ml": SCFormerArch((64, 128, 300, 512), (2, 4, 12, 4), (4, 4, 4, 3), 1),
    "l": SCFormerArch((72, 144, 320, 512), (4, 4, 16, 4), (4, 4, 4, 4), 1),
}
