"""What checks have found out about files, for as long as those are unchanged."""

import hashlib
import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_SETTLED_SECONDS = 2  # Some file systems give one time to all the changes within this.
Known = dict[str, list[Any]]  # By path: the file's size and times, and the answers by question.


class Checks:
    """What is known of one data set's files. Faults are not kept, and so are found anew."""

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
    """``find_out()``, which gives what JSON keeps, unless ``checked_once`` already knows it."""
    checks = ACTIVE.get()
    return checks.answer(os.fspath(path), question, find_out) if checks else find_out()
