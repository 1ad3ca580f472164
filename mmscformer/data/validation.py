"""Collects what is wrong with a dataset, so that each kind of fault is reported once."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol, runtime_checkable
from weakref import WeakKeyDictionary

from PIL import Image

from ..console import run_logger
from ..errors import DataError

_EXAMPLES_SHOWN = 5
_already_logged: WeakKeyDictionary[logging.Logger, set[str]] = WeakKeyDictionary()


def switch(flag: str, setting: str | None = None) -> str:
    """Names a reading option for whoever gets the message: only ``init`` has the flags."""
    setting = setting or f"{flag.removeprefix('--').replace('-', '_')}=True"
    return f"{flag} (a flag of init; in a config, give the dataset {setting})"


SKIP_REMEDY = f"{switch('--skip-bad')} leaves such images out."


class Severity(Enum):
    NOTE = "note"  # Repaired, or merely worth knowing.
    RECORD = "record"  # An error in one image or its labels, which `skip_bad` can leave out.
    FATAL = "fatal"


@dataclass(frozen=True)
class Issue:
    severity: Severity
    summary: str
    remedy: str = ""


class BadSample(Exception):
    """Raised for one record, and filed under its fault by whoever reads the records."""

    def __init__(self, fault: Issue, detail: str = "") -> None:
        super().__init__(f"{fault.summary}{': ' + detail if detail else ''}. {fault.remedy}")
        self.fault, self.detail = fault, detail


@contextmanager
def raising_data_errors(path: object) -> Iterator[None]:
    """For a file that is read alone, where there is no list to put its fault on."""
    try:
        yield
    except BadSample as error:
        raise DataError(f"{path}: {error}".rstrip()) from error


@dataclass
class _Cases:
    count: int = 0
    examples: list[str] = field(default_factory=list)


class IssueLog:
    """The faults found in one annotation file or folder.

    Args:
        source: The file or folder, for messages.
        skip_bad: Whether faulty records are being left out, which makes them notes.
    """

    def __init__(self, source: object, skip_bad: bool = False) -> None:
        self.source = str(source)
        self.skip_bad = skip_bad
        self._cases: dict[tuple[Issue, str], _Cases] = {}

    def about(self, source: object) -> "IssueLog":
        """A view that files into this list, under another file or folder."""
        view = IssueLog(source, self.skip_bad)
        view._cases = self._cases
        return view

    def add(self, fault: Issue, example: str = "") -> None:
        cases = self._cases.setdefault((fault, self.source), _Cases())
        cases.count += 1
        if example and len(cases.examples) < _EXAMPLES_SHOWN:
            cases.examples.append(example)

    def file(self, error: BadSample, record: str) -> None:
        self.add(error.fault, f"{record} ({error.detail})" if error.detail else record)

    def count(self, fault: Issue) -> int:
        return self._cases.get((fault, self.source), _Cases()).count

    def forget(self, fault: Issue) -> None:
        self._cases.pop((fault, self.source), None)

    @property
    def errors(self) -> list[str]:
        return [self._describe(*key) for key in self._cases if self._is_error(key[0])]

    @property
    def notes(self) -> list[str]:
        return [self._describe(*key) for key in self._cases if not self._is_error(key[0])]

    def _is_error(self, fault: Issue) -> bool:
        return fault.severity is Severity.FATAL or (
            fault.severity is Severity.RECORD and not self.skip_bad
        )

    def _describe(self, fault: Issue, source: str) -> str:
        cases = self._cases[fault, source]
        text = f"{source}: {fault.summary}"
        if cases.examples:
            more = cases.count - len(cases.examples)
            text += f": {'; '.join(cases.examples)}{f'; and {more} more' if more else ''}"
        remedy = fault.remedy
        if fault.severity is Severity.RECORD:
            remedy = "These images are left out." if self.skip_bad else f"{remedy} {SKIP_REMEDY}"
        return f"{text}. {remedy}".strip()

    def log_notes(self) -> None:
        """Log each note, unless this run has already: a file may serve several splits."""
        logger = run_logger() or logging.getLogger(__name__)
        logged = _already_logged.setdefault(logger, set())
        for note in self.notes:
            if note not in logged:
                logged.add(note)
                logger.warning(note)


def raise_errors(*all_issues: IssueLog) -> None:
    """Raise one DataError that lists every error, if there is any."""
    errors = list(dict.fromkeys(error for issues in all_issues for error in issues.errors))
    if len(errors) == 1:
        raise DataError(errors[0])
    if errors:
        raise DataError("\n- ".join([f"The data has {len(errors)} problems:", *errors]))


@dataclass(frozen=True)
class DatasetStats:
    """A dataset as it was read.

    Attributes:
        issues: Its faults.
        paths: Its usable images.
        classes: Its class names, in label order.
        counts: For each thing counted, such as 'objects', one number a class.
        draw: Gives the image at an index of ``paths`` with its labels drawn on it.
    """

    issues: IssueLog
    paths: Sequence[str]
    classes: Sequence[str]
    counts: dict[str, Sequence[int]]
    draw: Callable[[int], Image.Image]


@runtime_checkable
class CheckedDataset(Protocol):
    """A dataset that checks its files: ours, and users' subclasses."""

    def survey(self) -> DatasetStats: ...
