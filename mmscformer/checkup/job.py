"""Runs every trial, whichever fail, and reports on them."""

import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..apis.env import describe_environment
from ..compat.device import checked_device, running_on
from ..data.progress import with_progress
from ..errors import MissingDependencyError
from ..extras import missing_packages_explained
from . import trials


@dataclass
class Checkup:
    """``str()`` of it is the report to send.

    Attributes:
        environment: As ``describe_environment`` gives it, and the device that was tried.
        outcomes: By trial: 'ok', 'skipped' or 'FAILED'; what was seen; and the seconds taken.
    """

    environment: dict[str, str]
    outcomes: dict[str, tuple[str, str, float]] = field(default_factory=dict)

    @property
    def failed(self) -> list[str]:
        return [name for name, (status, *_) in self.outcomes.items() if status == "FAILED"]

    def __str__(self) -> str:
        lines = [*(f"{name:<16}{value}" for name, value in self.environment.items()), ""]
        for name, (status, seen, seconds) in self.outcomes.items():
            lines.append(f"{status:<9}{name} ({seconds:.0f} s): {seen}")
        verdict = "Please send this report with your bug report." if self.failed else "None failed."
        return "\n".join([*lines, "", verdict])


def check_environment(device: str | None = None) -> Checkup:
    """Try the ops, the backbone, and training both dense tasks. It needs no data or network."""
    target = str(checked_device(device))
    report = Checkup({**describe_environment(), "checked on": target})
    with tempfile.TemporaryDirectory() as folder, running_on(target):
        planned: dict[str, Callable[[str], str]] = {
            "ops": trials.ops,
            "gradients": trials.gradients,
            "fuse": trials.fusion,
            "Mask R-CNN": partial(trials.training, Path(folder, "det"), "det"),
            "Semantic FPN": partial(trials.training, Path(folder, "seg"), "seg"),
        }
        for name, trial in with_progress(planned.items(), "Checking"):
            started = time.monotonic()
            report.outcomes[name] = *_outcome(trial, target), time.monotonic() - started
    return report


def _outcome(trial: Callable[[str], str], device: str) -> tuple[str, str]:
    try:
        with missing_packages_explained():
            return "ok", trial(device)
    except MissingDependencyError as error:
        return "skipped", str(error)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-6:]  # Without the user's folders.
        places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return "FAILED", f"{type(error).__name__}: {error}\n{'':<9}at {places}"
