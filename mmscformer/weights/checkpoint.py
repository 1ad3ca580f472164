"""A checkpoint that has been read. It is passed on, so that no file is read twice."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from ..files import PathLike
from .reading import MapLocation, meta_of, outline_checkpoint, read_checkpoint
from .records import Meta, RunRecord
from .state import State, model_state


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Any file of weights: ours or another program's, a whole run or a bare state dict.

    Attributes:
        name: Where it came from, as the user wrote it.
        contents: All that the file holds.
    """

    name: str
    contents: dict[str, Any] = field(repr=False)

    @classmethod
    def read(cls, source: "CheckpointSource", map_location: MapLocation = "cpu") -> "Checkpoint":
        """See ``read_checkpoint``. A Checkpoint is returned as it is."""
        if isinstance(source, Checkpoint):
            return source
        return cls(os.fspath(source), read_checkpoint(source, map_location))

    @classmethod
    def outline(cls, source: "CheckpointSource") -> "Checkpoint":
        """Quickly, for all but ``state``."""
        if isinstance(source, Checkpoint):
            return source
        return cls(os.fspath(source), outline_checkpoint(source))

    def with_state(self, state: State) -> "Checkpoint":
        """The same record, with other weights."""
        return Checkpoint(self.name, {"meta": self.meta, "state_dict": state})

    @cached_property
    def state(self) -> State:
        """The weights to predict with: the averaged ones, where the file has both kinds."""
        return model_state(self.contents, self.name)

    @property
    def meta(self) -> Meta:
        return meta_of(self.contents)

    @property
    def classes(self) -> list[str] | None:
        """The names of its outputs, in label order."""
        meta = self.meta
        of_data = (meta.get("dataset_meta") or {}).get("classes")
        names = meta.get("classes") or of_data or meta.get("CLASSES")
        if isinstance(names, str):
            return [names]
        return [str(name) for name in names] if names else None

    @property
    def run(self) -> RunRecord | None:
        return run_of(self.meta)

    @property
    def has_position(self) -> bool:
        return all(isinstance(self.meta.get(key), int) for key in ("epoch", "iter"))

    @property
    def is_resumable(self) -> bool:
        return self.has_position and {"optimizer", "state_dict"} <= self.contents.keys()


CheckpointSource: TypeAlias = PathLike | Checkpoint


def run_of(meta: Meta) -> RunRecord | None:
    """The record in a checkpoint's ``meta``, with how far that checkpoint had got."""
    run = meta.get("run")
    if not isinstance(run, dict):
        return None
    return {**run, "finished": meta.get("iter") == run.get("iterations")}
