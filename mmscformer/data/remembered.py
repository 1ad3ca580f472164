"""Checks each file once: one rank does it for all, and not again while it is unchanged."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_main_process

from ..engine.side_channel import patient_group
from ..files import atomic_write
from ..version import __version__
from .checks import ACTIVE, Checks, Known

_RULES = 2  # Raise it when a check changes, so that what passed the old one is read again.
_LATEST: dict[Path, Known] = {}  # A metric reads the files that its data set has just read.


@contextmanager
def checked_once(*source: str | Path | None) -> Iterator[Checks]:
    """Let ``recall`` remember, for the data set at these paths."""
    name = ascii([__version__, _RULES, *(Path(each).absolute() for each in source if each)])
    file = Path(torch.hub.get_dir(), "mmscformer_checks", hashlib.sha256(name.encode()).hexdigest())
    with patient_group() as group:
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
