"""The choice of the weights that a network starts from, in every form that users write it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..fileio import PathLike
from ..remote import is_remote
from .reading import Checkpoint
from .records import ArchRecord, InitialWeightsRecord
from .starter import STARTER, starter_file, starter_names

_FAMILY = "SCFormer"  # Only it has starter weights.


@dataclass(frozen=True)
class InitialWeights:
    """Random weights, the starter weights, or a file's.

    Attributes:
        source: As a config states it: None for random weights, 'starter', a variant's name for that
            variant's starter weights, a path, a URL or hf://owner/repo/file.
    """

    source: str | None = None

    @classmethod
    def parse(cls, choice: PathLike | bool | None) -> "InitialWeights":
        """Read a flag's or an argument's value. True is 'starter', and False or None is random."""
        if choice is None or isinstance(choice, bool):
            return cls(STARTER if choice else None)
        return cls(os.fspath(choice))

    @property
    def is_random(self) -> bool:
        return self.source is None

    @property
    def is_starter(self) -> bool:
        """Whether these are starter weights. A local file of the same name wins."""
        if self.source == STARTER:
            return not Path(STARTER).is_file()
        return self.variant is not None

    @property
    def variant(self) -> str | None:
        """The variant whose starter weights were asked for by its name, such as 's'."""
        name = (self.source or "").lower()
        is_variant = f"{_FAMILY.lower()}_{name}" in starter_names()
        return name if is_variant and not Path(str(self.source)).is_file() else None

    @property
    def init_cfg(self) -> dict[str, Any] | None:
        """A backbone's ``init_cfg`` that loads these weights."""
        return None if self.is_random else dict(type="Pretrained", checkpoint=self.source)

    def absolute(self) -> "InitialWeights":
        """Return the same choice in a form that holds in any working directory."""
        if self.source is None or self.is_starter or is_remote(self.source):
            return self
        return InitialWeights(str(Path(self.source).expanduser().resolve()))

    def file(self, arch: ArchRecord | None = None) -> PathLike:
        """Return the path or address of the weights, for a backbone with this ``arch_record``."""
        if self.source is None:
            raise ValueError("Random weights have no file.")
        if not self.is_starter:
            return self.source
        if self.variant:
            return starter_file({"type": _FAMILY, "name": self.variant})
        if arch is None:
            raise CheckpointError(
                "The starter weights are for SCFormer, which is not this model's backbone. Give a "
                "checkpoint."
            )
        return starter_file(arch)

    def read(self, arch: ArchRecord | None = None) -> Checkpoint:
        """Read the weights, for a backbone with this ``arch_record``."""
        return Checkpoint.read(self.file(arch))

    def record(self, checkpoint: Checkpoint) -> InitialWeightsRecord:
        """Return what a run stores about this choice, once ``read`` has given ``checkpoint``."""
        source = STARTER if self.is_starter else str(self.source)
        record: InitialWeightsRecord = {"source": source, "run": checkpoint.run}
        if checkpoint.is_warm_start:
            record["digest"] = checkpoint.digest
            record["warm_start"] = checkpoint.meta["warm_start"]
        return record

    def __str__(self) -> str:
        """The choice in words, to follow "starts from"."""
        if self.is_starter:
            return "the starter weights"
        return self.source or "random weights"


RANDOM_WEIGHTS = InitialWeights()
STARTER_WEIGHTS = InitialWeights(STARTER)
