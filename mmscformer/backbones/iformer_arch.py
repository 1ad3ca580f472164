"""iFormer's variants, as data."""

from dataclasses import dataclass

from ..errors import ConfigError
from .archs import are_positive_ints, check_one_a_stage, refusal

HEAD_WIDTH = 32


@dataclass(frozen=True)
class IFormerArch:
    """The shape of a network. Tuples hold one entry for each of the four stages.

    Attributes:
        channels: The widths.
        attention_heads: For each block, how many heads of 32 channels go to attention. The
            other channels go to the conv and the max-pool.
        attention_strides: How far the map is pooled for attention.
        kernel_size: Of the depthwise convs.
    """

    channels: tuple[int, ...]
    attention_heads: tuple[tuple[int, ...], ...]
    attention_strides: tuple[int, ...] = (2, 2, 1, 1)
    kernel_size: int = 3

    @property
    def depths(self) -> tuple[int, ...]:
        return tuple(map(len, self.attention_heads))

    def __post_init__(self) -> None:
        check_one_a_stage(self, "channels", "attention_strides")
        if type(self.kernel_size) is not int or self.kernel_size < 1 or not self.kernel_size % 2:
            raise refusal(self, "kernel_size", "a positive odd integer")
        stages = self.attention_heads
        if not (
            isinstance(stages, tuple)
            and len(stages) == 4
            and all(isinstance(s, tuple) and s and are_positive_ints(s, len(s)) for s in stages)
        ):
            raise refusal(self, "attention_heads", "four lists of positive integers, one a block")
        for stage, (width, heads) in enumerate(zip(self.channels, stages, strict=True)):
            if width % 2 or width <= HEAD_WIDTH * max(heads):
                raise ConfigError(
                    f"arch: stage {stage} has {width} channels, which must be even, and more than "
                    f"its {max(heads)} heads of {HEAD_WIDTH}. Change 'channels' or "
                    "'attention_heads'."
                )


IFORMER_VARIANTS = {
    "s": IFormerArch((96, 192, 320, 384), ((1,) * 3, (3,) * 3, (7,) * 4 + (9,) * 5, (11,) * 3)),
    "b": IFormerArch((96, 192, 384, 512), ((1,) * 4, (3,) * 6, (8,) * 7 + (10,) * 7, (15,) * 6)),
    "l": IFormerArch((96, 192, 448, 640), ((1,) * 4, (3,) * 6, (10,) * 9 + (12,) * 9, (19,) * 8)),
}
