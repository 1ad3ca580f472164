"""What a data set tells ``check-data`` and ``init`` about itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from PIL import Image

from .findings import Findings


@dataclass(frozen=True)
class Survey:
    """A data set as it was read.

    Attributes:
        findings: Its faults.
        paths: Its usable pictures.
        classes: Its class names, in label order.
        counts: For each thing counted, such as 'objects', one number a class.
        draw: Gives the picture at an index of ``paths`` with its labels drawn on it.
    """

    findings: Findings
    paths: Sequence[str]
    classes: Sequence[str]
    counts: dict[str, Sequence[int]]
    draw: Callable[[int], Image.Image]


@runtime_checkable
class Checked(Protocol):
    """A data set that checks its files: ours, and users' subclasses."""

    def survey(self) -> Survey: ...
