"""Collects a dataset's issues, so that each kind is reported once, with a few examples."""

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

_MAX_EXAMPLES = 5
_already_logged: WeakKeyDictionary[logging.Logger, set[str]] = WeakKeyDictionary()


def describe_option(flag: str, setting: str | None = None) -> str:
    """Describe an option as a flag and as a dataset setting, since only ``init`` has the flags."""
    setting = setting or f"{flag.removeprefix('--').replace('-', '_')}=True"
    return f"{flag} (a flag of init; in a config, give the dataset {setting})"


SKIP_REMEDY = f"{describe_option('--skip-bad')} leaves such images out."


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
    """Raised for one bad record. The reader catches it and adds it to an ``IssueLog``."""

    def __init__(self, fault: Issue, detail: str = "") -> None:
        summary = f"{fault.summary}: {detail}" if detail else fault.summary
        super().__init__(f"{summary}. {fault.remedy}")
        self.issue = fault
        self.detail = detail


@contextmanager
def raising_data_errors(path: object) -> Iterator[None]:
    """Turn BadSample into DataError, for a single file that is read without an ``IssueLog``."""
    try:
        yield
    except BadSample as error:
        raise DataError(f"{path}: {error}".rstrip()) from error


@dataclass
class _Occurrences:
    count: int = 0
    examples: list[str] = field(default_factory=list)


class IssueLog:
    """The issues found in one annotation file or folder.

    Args:
        source: The file or folder, for messages.
        skip_bad: Whether bad records are skipped. They are then notes instead of errors.
    """

    def __init__(self, source: object, skip_bad: bool = False) -> None:
        self.source = str(source)
        self.skip_bad = skip_bad
        self._occurrences: dict[tuple[Issue, str], _Occurrences] = {}

    def for_source(self, source: object) -> "IssueLog":
        """Return a view of this log that records issues under another file or folder."""
        view = IssueLog(source, self.skip_bad)
        view._occurrences = self._occurrences
        return view

    def add(self, issue: Issue, example: str = "") -> None:
        found = self._occurrences.setdefault((issue, self.source), _Occurrences())
        found.count += 1
        if example and len(found.examples) < _MAX_EXAMPLES:
            found.examples.append(example)

    def add_error(self, error: BadSample, record: str) -> None:
        """Add the issue of a caught error, with the name of its record as the example."""
        self.add(error.issue, f"{record} ({error.detail})" if error.detail else record)

    def count(self, issue: Issue) -> int:
        return self._occurrences.get((issue, self.source), _Occurrences()).count

    def discard(self, issue: Issue) -> None:
        self._occurrences.pop((issue, self.source), None)

    @property
    def errors(self) -> list[str]:
        return [self._describe(*key) for key in self._occurrences if self._is_error(key[0])]

    @property
    def notes(self) -> list[str]:
        return [self._describe(*key) for key in self._occurrences if not self._is_error(key[0])]

    def _is_error(self, issue: Issue) -> bool:
        return issue.severity is Severity.FATAL or (
            issue.severity is Severity.RECORD and not self.skip_bad
        )

    def _describe(self, issue: Issue, source: str) -> str:
        found = self._occurrences[issue, source]
        text = f"{source}: {issue.summary}"
        if found.examples:
            text += f": {'; '.join(found.examples)}"
            if found.count > len(found.examples):
                text += f"; and {found.count - len(found.examples)} more"
        remedy = issue.remedy
        if issue.severity is Severity.RECORD:
            remedy = "These images are left out." if self.skip_bad else f"{remedy} {SKIP_REMEDY}"
        return f"{text}. {remedy}".strip()

    def log_notes(self) -> None:
        log_once(self.notes)


def log_once(notes: Sequence[str]) -> None:
    """Log each note once per run, even if several splits use the same file."""
    logger = run_logger() or logging.getLogger(__name__)
    logged = _already_logged.setdefault(logger, set())
    for note in notes:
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
    """What ``check-data`` learns from reading a whole dataset.

    Attributes:
        issues: Its errors and notes.
        paths: Its usable images.
        classes: Its class names, in label order.
        counts: Per-class counts, by what is counted, such as 'objects'.
        draw: Returns the image at an index of ``paths`` with its labels drawn on it.
    """

    issues: IssueLog
    paths: Sequence[str]
    classes: Sequence[str]
    counts: dict[str, Sequence[int]]
    draw: Callable[[int], Image.Image]


@runtime_checkable
class CheckedDataset(Protocol):
    """A dataset that checks its files, as ours and their subclasses do."""

    def collect_stats(self) -> DatasetStats: ...
