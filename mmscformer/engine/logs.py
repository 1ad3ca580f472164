"""Keeps a run's console short, and its user informed of its progress."""

import logging
import time
from typing import Any

from mmengine.hooks import LoggerHook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

_SILENCE_SECONDS, _TIMED_STEPS = 30, 50
_FILE_ONLY = (
    "paramwise_options",
    "Config:\n",
    "Hooks will be executed",
    "\n" + "-" * 60 + "\nSystem environment",
)


def shorten_console(logger: logging.Logger) -> None:
    """Keep mmengine's hundreds of opening lines in the log file, so that warnings get seen."""
    for handler in logger.handlers:
        if not isinstance(handler, logging.FileHandler):
            handler.addFilter(_is_for_console)


def _is_for_console(record: logging.LogRecord) -> bool:
    text = str(record.msg)
    return not (text.startswith(_FILE_ONLY) or text.endswith("its requires_grad=False"))


@HOOKS.register_module()
class PacedLoggerHook(LoggerHook):
    """A LoggerHook that also logs after 30 silent seconds: 50 steps on a CPU can take an hour.

    Args:
        estimate_time: Whether to say, after the first steps, how long training will take.
    """

    def __init__(self, *args: Any, estimate_time: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.estimate_time = estimate_time
        self._first_step: tuple[int, float] | None = None

    def before_run(self, runner: Runner) -> None:
        super().before_run(runner)
        self._logged_at = time.monotonic()

    def every_n_inner_iters(self, batch_idx: int, n: int) -> bool:
        now = time.monotonic()
        if super().every_n_inner_iters(batch_idx, n) or now - self._logged_at > _SILENCE_SECONDS:
            self._logged_at = now
            return True
        return False

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        if not self.estimate_time:
            return
        # Timed from the end of the first step, which also starts workers and allocates memory.
        now = time.monotonic()
        self._first_step = self._first_step or (runner.iter, now)
        steps, seconds = runner.iter - self._first_step[0], now - self._first_step[1]
        steps_left = runner.max_iters - runner.iter - 1
        if steps_left and (steps >= _TIMED_STEPS or seconds > _SILENCE_SECONDS):
            self.estimate_time = False
            runner.logger.info(
                f"At {seconds / steps:.3g} s a step, the remaining {steps_left:,} steps will take "
                f"about {_duration(seconds / steps * steps_left)}, plus validation."
            )


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"
