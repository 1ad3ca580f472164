"""Reads a checkpoint file, and names what is wrong with one that cannot be read."""

import io
import json
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import torch

from ..errors import CheckpointError
from ..extras import require
from ..files import PathLike
from . import data_pickle
from .records import Meta
from .sources import fetch, is_url

FORMAT_VERSION = 1
INT8_FORMAT_VERSION = 2  # Only for files with 8-bit weights, so that the others stay as portable.
SAFETENSORS_META_KEY = "mmscformer"
MapLocation = str | torch.device | Callable[..., Any] | dict[str, str] | None

_ZIP_START = b"PK\x03\x04"
_PRE_ZIP_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # torch.save before 1.6
_KNOWN_STARTS = {
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
    b"<": "a web page (use the direct download link)",
    b"\x1f\x8b": "a gzip archive (unpack it)",
}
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
            path.unlink(missing_ok=True)  # Or the cache would serve the bad copy for ever.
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


def outline_checkpoint(source: PathLike) -> dict[str, Any]:
    """Return a checkpoint's contents quickly, where it can with None in place of each tensor."""
    path = fetch(source)
    try:
        with zipfile.ZipFile(path) as archive:
            (record,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            outline = data_pickle.OutlineUnpickler(io.BytesIO(archive.read(record))).load()
    except Exception:  # The full reader knows the other formats, and names each fault.
        outline = None
    return outline if isinstance(outline, dict) else read_checkpoint(source)


def meta_of(checkpoint: Mapping[str, object]) -> Meta:
    """The checkpoint's ``meta``, which is empty for bare weights."""
    meta = checkpoint.get("meta")
    return cast(Meta, meta if isinstance(meta, dict) else {})


def _read_file(path: Path, name: str, map_location: MapLocation) -> object:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(_ZIP_START):
        _check_archive(path, name)
        return _unpickle(path, name, map_location)
    if _PRE_ZIP_MAGIC in start and not tarfile.is_tarfile(path):
        return _unpickle(path, name, map_location)
    if start[8:9] == b"{" and start[5:8] == bytes(3):  # A 64-bit length, then JSON.
        return _read_safetensors(path, name)
    if _ZIP_START.startswith(start):
        raise DamagedCheckpointError(f"{name} is empty or truncated. {_COPY_AGAIN}")
    kinds = [kind for magic, kind in _KNOWN_STARTS.items() if start.lstrip().startswith(magic)]
    raise DamagedCheckpointError(
        f"{name} is not a checkpoint{': it looks like ' + kinds[0] if kinds else ''}. "
        "Give a file written by torch.save or safetensors."
    )


def _check_archive(path: Path, name: str) -> None:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise DamagedCheckpointError(f"{name} is truncated. {_COPY_AGAIN}") from error
    with archive:
        records = {member.partition("/")[2] for member in archive.namelist()}
        if "constants.pkl" in records:
            raise CheckpointError(
                f"{name} is a TorchScript program, not a checkpoint. Save its state_dict() instead."
            )
        if "data.pkl" not in records:
            raise DamagedCheckpointError(f"{name} is a zip archive, not a checkpoint. Unpack it.")
        # torch.load skips the checksums, and so would load flipped bits as weights.
        has_checksums = any(member.CRC for member in archive.infolist())
        try:
            is_corrupt = has_checksums and archive.testzip() is not None
        except (zlib.error, EOFError, RuntimeError, ValueError):
            is_corrupt = True
        if is_corrupt:
            raise DamagedCheckpointError(f"{name} is corrupt: a checksum fails. {_COPY_AGAIN}")


def _unpickle(path: Path, name: str, map_location: MapLocation) -> object:
    # Given a file, not a name, torch.load does not choose a reader by the extension.
    with path.open("rb") as file:
        try:
            return torch.load(file, map_location, pickle_module=data_pickle, weights_only=False)
        except data_pickle.ForbiddenObjectError as error:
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
