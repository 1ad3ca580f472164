"""Reads a checkpoint from a path, URL or hub name. Nothing in the file is run."""

import hashlib
import json
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, cast

import torch

from ..errors import CheckpointError
from ..extras import require
from ..fileio import PathLike
from ..remote import fetch, is_url
from . import safe_pickle
from .records import Meta, RunRecord
from .state import State, model_state
from .trained_on import TrainedOn

FORMAT_VERSION = 1
INT8_FORMAT_VERSION = 2  # Only for int8 weights, so older releases can read all other files.
SAFETENSORS_META_KEY = "mmscformer"
MapLocation = str | torch.device | Callable[..., Any] | dict[str, str] | None
_ZIP_START = b"PK\x03\x04"
_PRE_ZIP_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # torch.save before 1.6
_COPY_AGAIN = "Copy or download it again, or use an earlier checkpoint."


class DamagedCheckpointError(CheckpointError):
    """The file is cut short or corrupt, or is no checkpoint at all."""


class NewerFormatError(CheckpointError):
    """A later release wrote the file."""


def read_checkpoint(source: PathLike, map_location: MapLocation = "cpu") -> dict[str, Any]:
    """Return a checkpoint's contents. Nothing in the file is run.

    Args:
        source: A path, an http(s) URL or ``hf://owner/repo/file``, of a file written by
            ``torch.save`` or safetensors. Its first bytes decide which, not its name.
        map_location: As for ``torch.load``. A safetensors file is always read to the CPU.

    Raises:
        CheckpointError: The file is missing, damaged or foreign, or holds more than data.
    """
    path = fetch(source)
    try:
        contents = _read_file(path, str(source), map_location)
    except DamagedCheckpointError:
        if is_url(source):
            path.unlink(missing_ok=True)  # Otherwise the bad copy would stay in the cache.
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {source}: {error}.") from error
    if not isinstance(contents, dict):
        raise CheckpointError(
            f"{source} holds a {type(contents).__name__}, not a checkpoint or a state dict."
        )
    version = meta_of(contents).get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > INT8_FORMAT_VERSION:
        raise NewerFormatError(
            f"{source} has checkpoint format {version!r}, and this release reads up to "
            f"{INT8_FORMAT_VERSION}. Upgrade mmscformer."
        )
    return contents


def meta_of(checkpoint: Mapping[str, object]) -> Meta:
    """Return the checkpoint's ``meta``, which is empty for bare weights."""
    meta = checkpoint.get("meta")
    return cast(Meta, meta if isinstance(meta, dict) else {})


def _read_file(path: Path, name: str, map_location: MapLocation) -> object:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(_ZIP_START):
        _check_archive(path, name, verify_checksums=map_location != "meta")
        return _unpickle(path, name, map_location)
    if _PRE_ZIP_MAGIC in start and not tarfile.is_tarfile(path):
        return _unpickle(path, name, map_location)
    if start[8:9] == b"{" and start[5:8] == bytes(3):  # A 64-bit length, then JSON.
        return _read_safetensors(path, name)
    if _ZIP_START.startswith(start):
        raise DamagedCheckpointError(f"{name} is empty or truncated. {_COPY_AGAIN}")
    raise DamagedCheckpointError(
        f"{name} is not a checkpoint. Give a file written by torch.save or safetensors, and not a "
        "web page, a Git LFS pointer or an archive."
    )


def _check_archive(path: Path, name: str, verify_checksums: bool) -> None:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise DamagedCheckpointError(f"{name} is truncated. {_COPY_AGAIN}") from error
    with archive:
        records = {member.partition("/")[2] for member in archive.namelist()}
        if "constants.pkl" in records:  # torch.load would hand it to torch.jit.load.
            raise CheckpointError(
                f"{name} is a TorchScript program, not a checkpoint. Save its state_dict() instead."
            )
        if "data.pkl" not in records:
            raise DamagedCheckpointError(f"{name} is a zip archive, not a checkpoint. Unpack it.")
        # torch.load skips the checksums, and so would load flipped bits as weights.
        has_checksums = any(member.CRC for member in archive.infolist())
        try:
            is_corrupt = verify_checksums and has_checksums and archive.testzip() is not None
        except (zlib.error, EOFError, RuntimeError, ValueError):
            is_corrupt = True
        if is_corrupt:
            raise DamagedCheckpointError(f"{name} is corrupt: a checksum fails. {_COPY_AGAIN}")


def _unpickle(path: Path, name: str, map_location: MapLocation) -> object:
    # Given a file, not a name, torch.load does not choose a reader by the extension.
    with path.open("rb") as file:
        try:
            return torch.load(file, map_location, pickle_module=safe_pickle, weights_only=False)
        except safe_pickle.ForbiddenObjectError as error:
            raise CheckpointError(
                f"{name} holds {error}, which is not plain data; loading it could run code. If you "
                "trust the file, open it where it was made and save its state_dict() alone."
            ) from error
        except MemoryError:
            raise
        except Exception as error:  # A broken pickle can raise almost anything.
            raise DamagedCheckpointError(
                f"{name} is truncated or corrupt ({error}). {_COPY_AGAIN}"
            ) from error


def _read_safetensors(path: Path, name: str) -> dict[str, Any]:
    safetensors = require("safetensors")
    try:
        state = require("safetensors.torch").load_file(path)
        with safetensors.safe_open(path, "pt") as file:
            meta = (file.metadata() or {}).get(SAFETENSORS_META_KEY)
        return {"meta": json.loads(meta), "state_dict": state} if meta else state
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise DamagedCheckpointError(
            f"{name} is truncated or corrupt ({error}). {_COPY_AGAIN}"
        ) from error


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Any file of weights: ours or another program's, a full checkpoint or a bare state dict.

    Attributes:
        name: Where it came from, as the user wrote it.
        contents: All that the file holds.
    """

    name: str
    contents: dict[str, Any] = field(repr=False)

    @classmethod
    def read(cls, source: "CheckpointSource", map_location: MapLocation = "cpu") -> "Checkpoint":
        """Read ``source`` with ``read_checkpoint``, unless it is already a Checkpoint."""
        if isinstance(source, Checkpoint):
            return source
        return cls(os.fspath(source), read_checkpoint(source, map_location))

    @classmethod
    def read_metadata(cls, source: "CheckpointSource") -> "Checkpoint":
        """Read the metadata and the tensors' shapes, but not their values. This is fast."""
        if isinstance(source, Checkpoint):
            return source
        return cls(os.fspath(source), read_checkpoint(source, "meta"))

    def with_state(self, state: State) -> "Checkpoint":
        """Return a checkpoint with the same ``meta`` and other weights."""
        return Checkpoint(self.name, {"meta": self.meta, "state_dict": state})

    @cached_property
    def state(self) -> State:
        """The weights to predict with: the EMA weights, if the file has them."""
        return model_state(self.contents, self.name)

    @property
    def digest(self) -> str:
        """A hash of the weights, which does not depend on the file's name or its ``meta``."""
        digest = hashlib.sha256()
        for key in sorted(self.state):
            digest.update(key.encode())
            digest.update(self.state[key].detach().float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    @property
    def meta(self) -> Meta:
        return meta_of(self.contents)

    @property
    def trained_on(self) -> TrainedOn:
        """The images that the weights were trained on, as far as they are recorded."""
        return TrainedOn.from_meta(self.meta)

    @property
    def classes(self) -> list[str] | None:
        """The class names, in label order."""
        meta = self.meta
        dataset_classes = (meta.get("dataset_meta") or {}).get("classes")
        names = meta.get("classes") or dataset_classes or meta.get("CLASSES")
        if isinstance(names, str):
            return [names]
        return [str(name) for name in names] if names else None

    @property
    def run(self) -> RunRecord | None:
        return run_of(self.meta)

    @property
    def is_warm_start(self) -> bool:
        """Whether ``warm-start`` wrote it, as it did the starter weights.

        Such a file holds a backbone, and may also hold a classifier that imitates the teacher's.
        """
        return "warm_start" in self.meta

    @property
    def has_progress(self) -> bool:
        """Whether it records the epoch and the iteration at which it was saved."""
        return all(isinstance(self.meta.get(key), int) for key in ("epoch", "iter"))

    @property
    def is_resumable(self) -> bool:
        return self.has_progress and {"optimizer", "state_dict"} <= self.contents.keys()


CheckpointSource: TypeAlias = PathLike | Checkpoint


def run_of(meta: Meta) -> RunRecord | None:
    """Return the run record in ``meta``, adding whether the run had finished at that point."""
    run = meta.get("run")
    if not isinstance(run, dict):
        return None
    return {**run, "finished": meta.get("iter") == run.get("iterations")}
