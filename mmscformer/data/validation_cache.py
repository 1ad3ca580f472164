"""Caches the results of checking a dataset's files, for as long as they are unchanged."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..console import is_main_process
from ..fileio import atomic_write
from ..version import __version__

# Maps a path to [[size, mtime, ctime, inode], {check's key: result}].
Entries = dict[str, list[Any]]

_CHECKS_VERSION = 2  # Increase this when a check changes, so that files are checked again.
_MTIME_RESOLUTION = 2  # Seconds. A newer file could change again and keep its timestamps.
# The last dataset's entries stay in memory, because its metric reads the same files next.
_latest: dict[Path, Entries] = {}


def file_stamp(path: str | Path) -> list[int] | None:
    """Return a file's size, times and inode, which change when it does. None if it is missing."""
    try:
        status = os.stat(path)  # noqa: PTH116  # Path is slow for 100,000 names.
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


class ValidationCache:
    """The results of checks on one dataset's files. A check that raises is not cached."""

    def __init__(self, previous: Entries) -> None:
        self._previous = previous
        self.entries: Entries = {}
        self.has_new_results = False
        self._digest = hashlib.sha256()

    @property
    def digest(self) -> str:
        """A hash of each lookup's file name, size and result, in order. Checkpoints depend on it.

        It leaves out the folders, so that a dataset can be moved.
        """
        return self._digest.hexdigest()

    def get(self, path: str, key: str, compute: Callable[[], Any]) -> Any:
        stamp = file_stamp(path)
        if stamp is None:
            return compute()
        size, modified_ns = stamp[:2]
        entry = self.entries.get(path) or self._previous.get(path)
        if not entry or entry[0] != stamp:
            entry = [stamp, {}]
        results = entry[1]
        if key not in results:
            # Through JSON, so that the digest is the same when the result comes from the file.
            results[key] = json.loads(json.dumps(compute()))
            self.has_new_results = True
        if abs(time.time() - modified_ns / 1e9) > _MTIME_RESOLUTION:
            self.entries[path] = entry
        name = os.path.basename(path)  # noqa: PTH119
        self._digest.update(ascii((name, size, results[key])).encode())
        return results[key]


_ACTIVE: ContextVar[ValidationCache | None] = ContextVar("validation_cache", default=None)


def cached(path: str | Path, key: str, compute: Callable[[], Any]) -> Any:
    """Return ``compute()``, or its cached result. The result must be JSON-serialisable."""
    cache = _ACTIVE.get()
    return cache.get(os.fspath(path), key, compute) if cache else compute()


def cache_file(*key: object) -> Path:
    """Return the file in which to cache the results that ``key`` identifies."""
    # Imported here because predicting with ONNX reads images, and needs no torch.
    import torch

    name = hashlib.sha256(ascii([__version__, _CHECKS_VERSION, *key]).encode()).hexdigest()
    return Path(torch.hub.get_dir(), "mmscformer_checks", name)


@contextmanager
def validation_cache(*source: str | Path | None) -> Iterator[ValidationCache]:
    """Make ``cached`` cache its results for the dataset at these paths.

    In a distributed run, the main rank checks the files, and the others wait for its results.
    """
    from ..engine.distributed import long_timeout_group

    file = cache_file(*(Path(path).absolute() for path in source if path))
    with long_timeout_group() as group:
        is_leader = group is None or is_main_process()
        cache = ValidationCache(_load(file) if is_leader else _broadcast(None, group))
        token = _ACTIVE.set(cache)
        try:
            yield cache
        finally:
            _ACTIVE.reset(token)
            _latest.clear()
            _latest[file] = cache.entries
            if cache.has_new_results and is_main_process():
                _save(cache.entries, file)
            if is_leader and group is not None:
                _broadcast(cache.entries, group)


def _broadcast(entries: Entries | None, group: Any) -> Entries:
    import torch

    objects: list[Any] = [entries]
    torch.distributed.broadcast_object_list(objects, 0, group, torch.device("cpu"))
    return objects[0]


def _load(file: Path) -> Entries:
    with suppress(OSError, ValueError):
        return _latest.get(file) or json.loads(file.read_bytes())
    return {}


def _save(entries: Entries, file: Path) -> None:
    with suppress(OSError):  # With a read-only cache folder, the files are just checked again.
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as stream:
            stream.write(json.dumps(entries).encode())
