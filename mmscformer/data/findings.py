"""Collects what is wrong with a data set, so that each kind of fault is reported once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from weakref import WeakKeyDictionary

from ..errors import DataError
from .log import run_logger

_EXAMPLES_SHOWN = 5


def switch(flag: str, setting: str | None = None) -> str:
    """Names a reading option for whoever gets the message: only ``init`` has the flags."""
    setting = setting or f"{flag.removeprefix('--').replace('-', '_')}=True"
    return f"{flag} (a flag of init; in a config, give the data set {setting})"


SKIP_REMEDY = f"{switch('--skip-bad')} leaves such pictures out."


class Severity(Enum):
    NOTE = "note"  # Repaired, or merely worth knowing.
    RECORD = "record"  # An error in one picture or its labels, which `skip_bad` can leave out.
    FATAL = "fatal"


@dataclass(frozen=True)
class Fault:
    severity: Severity
    summary: str
    remedy: str = ""


class Faulty(Exception):
    """Raised for one record, and filed under its fault by whoever reads the records."""

    def __init__(self, fault: Fault, detail: str = "") -> None:
        super().__init__(f"{fault.summary}{': ' + detail if detail else ''}. {fault.remedy}")
        self.fault, self.detail = fault, detail


@contextmanager
def faults_as_errors(path: object) -> Iterator[None]:
    """For a file that is read alone, where there is no list to put its fault on."""
    try:
        yield
    except Faulty as error:
        raise DataError(f"{path}: {error}".rstrip()) from error


@dataclass
class _Cases:
    count: int = 0
    examples: list[str] = field(default_factory=list)


_already_logged: WeakKeyDictionary[logging.Logger, set[str]] = WeakKeyDictionary()


class Findings:
    """The faults found in one annotation file or folder.

    Args:
        source: The file or folder, for messages.
        skip_bad: Whether faulty records are being left out, which makes them notes.
    """

    def __init__(self, source: object, skip_bad: bool = False) -> None:
        self.source = str(source)
        self.skip_bad = skip_bad
        self._cases: dict[tuple[Fault, str], _Cases] = {}

    def about(self, source: object) -> "Findings":
        """A view that files into this list, under another file or folder."""
        view = Findings(source, self.skip_bad)
        view._cases = self._cases
        return view

    def add(self, fault: Fault, example: str = "") -> None:
        cases = self._cases.setdefault((fault, self.source), _Cases())
        cases.count += 1
        if example and len(cases.examples) < _EXAMPLES_SHOWN:
            cases.examples.append(example)

    def file(self, error: Faulty, record: str) -> None:
        self.add(error.fault, f"{record} ({error.detail})" if error.detail else record)

    def count(self, fault: Fault) -> int:
        return self._cases.get((fault, self.source), _Cases()).count

    def forget(self, fault: Fault) -> None:
        self._cases.pop((fault, self.source), None)

    @property
    def errors(self) -> list[str]:
        return [self._describe(*key) for key in self._cases if self._is_error(key[0])]

    @property
    def notes(self) -> list[str]:
        return [self._describe(*key) for key in self._cases if not self._is_error(key[0])]

    def _is_error(self, fault: Fault) -> bool:
        return fault.severity is Severity.FATAL or (
            fault.severity is Severity.RECORD and not self.skip_bad
        )

    def _describe(self, fault: Fault, source: str) -> str:
        cases = self._cases[fault, source]
        text = f"{source}: {fault.summary}"
        if cases.examples:
            more = cases.count - len(cases.examples)
            text += f": {'; '.join(cases.examples)}{f'; and {more} more' if more else ''}"
        remedy = fault.remedy
        if fault.severity is Severity.RECORD:
            remedy = "These pictures are left out." if self.skip_bad else f"{remedy} {SKIP_REMEDY}"
        return f"{text}. {remedy}".strip()

    def log_notes(self) -> None:
        """Log each note, unless this run has already: a file may serve several splits."""
        logger = run_logger() or logging.getLogger(__name__)
        logged = _already_logged.setdefault(logger, set())
        for note in self.notes:
            if note not in logged:
                logged.add(note)
                logger.warning(note)


def raise_errors(*all_findings: Findings) -> None:
    """Raise one DataError that lists every error, if there is any."""
    errors = list(dict.fromkeys(error for findings in all_findings for error in findings.errors))
    if len(errors) == 1:
        raise DataError(errors[0])
    if errors:
        raise DataError("\n- ".join([f"The data has {len(errors)} problems:", *errors]))
