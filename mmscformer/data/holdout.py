"""Splits one set of pictures into a training and a validation part."""

import hashlib
import math
from collections.abc import Sequence
from typing import TypedDict

from ..errors import ConfigError


class Holdout(TypedDict):
    part: str
    share: float
    seed: int


def in_part(names: Sequence[str], holdout: Holdout | None) -> list[bool]:
    """Whether each picture belongs to the part that ``holdout`` names; all do if it is None.

    ``holdout`` is ``dict(part='train' or 'val', share=..., seed=...)``. The split depends on the
    names alone, so it is the same on any machine and in any order.
    """
    if holdout is None:
        return [True] * len(names)
    if set(holdout) != {"part", "share", "seed"} or not (
        holdout["part"] in ("train", "val") and 0 < holdout["share"] < 1
    ):
        raise ConfigError(
            f"holdout must be like dict(part='val', share=0.2, seed=0), not {holdout}."
        )

    def lot(name: str) -> bytes:
        return hashlib.sha256(f"{holdout['seed']}/{name}".encode(errors="replace")).digest()

    count = min(math.ceil(len(names) * holdout["share"]), len(names) - 1)
    held_out = set(sorted(names, key=lot)[:count])
    return [(name in held_out) == (holdout["part"] == "val") for name in names]
