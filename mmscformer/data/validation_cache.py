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

import torch
from mmengine.dist import is_main_process

from ..engine.distributed import long_timeout_group
from ..fileio import atomic_write
from ..version import __version__

_SETTLED_SECONDS = 2  # Some file systems give one time to all the changes within this.
Known = dict[str, list[Any]]  # By path: the file's size and times, and the answers by question.
_RULES = 2  # Raise it when a check changes, so that what passed the old one is read again.
_LATEST: dict[Path, Known] = {}  # A metric reads the files that its dataset has just read.


class Checks:
    """What is known of one dataset's files. Faults are not kept, and so are found anew."""

    def __init__(self, known: Known) -> None:
        self._before, self.known, self.has_learnt = known, Known(), False
        self._digest = hashlib.sha256()

    @property
    def digest(self) -> str:
        """Of the files' names and sizes and the answers given, wherever the files lie."""
        return self._digest.hexdigest()

    def answer(self, path: str, question: str, find_out: Callable[[], Any]) -> Any:
        try:
            status = os.stat(path)  # noqa: PTH116  # Path is slow for 100,000 names.
        except (OSError, ValueError):
            return find_out()
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        entry = self.known.get(path) or self._before.get(path)
        if not entry or entry[0] != stamp:
            entry = [stamp, {}]
        if question not in entry[1]:
            entry[1][question], self.has_learnt = find_out(), True
        if abs(time.time() - status.st_mtime) > _SETTLED_SECONDS:
            self.known[path] = entry
        name = os.path.basename(path)  # noqa: PTH119
        self._digest.update(ascii((name, status.st_size, entry[1][question])).encode())
        return entry[1][question]


ACTIVE: ContextVar[Checks | None] = ContextVar("checks", default=None)


def recall(path: str | Path, question: str, find_out: Callable[[], Any]) -> Any:
    """``find_out()``, which gives what JSON keeps, unless ``validation_cache`` already knows it."""
    checks = ACTIVE.get()
    return checks.answer(os.fspath(path), question, find_out) if checks else find_out()


@contextmanager
def validation_cache(*source: str | Path | None) -> Iterator[Checks]:
    """Let ``recall`` remember, for the dataset at these paths."""
    name = ascii([__version__, _RULES, *(Path(each).absolute() for each in source if each)])
    file = Path(torch.hub.get_dir(), "mmscformer_checks", hashlib.sha256(name.encode()).hexdigest())
    with long_timeout_group() as group:
        leads = group is None or is_main_process()
        checks = Checks(_stored(file) if leads else _shared(None, group))
        token = ACTIVE.set(checks)
        try:
            yield checks
        finally:
            ACTIVE.reset(token)
            _LATEST.clear()
            _LATEST[file] = checks.known
            if checks.has_learnt and is_main_process():
                _store(checks.known, file)
            if leads and group is not None:
                _shared(checks.known, group)


def _shared(known: Known | None, group: Any) -> Known:
    parcel: list[Any] = [known]
    torch.distributed.broadcast_object_list(parcel, 0, group, torch.device("cpu"))
    return parcel[0]


def _stored(file: Path) -> Known:
    with suppress(OSError, ValueError):
        return _LATEST.get(file) or json.loads(file.read_bytes())
    return {}


def _store(known: Known, file: Path) -> None:
    with suppress(OSError):  # A home that cannot be written costs only time.
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as stored:
            stored.write(json.dumps(known).encode())
