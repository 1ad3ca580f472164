"""What a training run logs: a summary before its first step, then its progress."""

import logging
import math
import time
from typing import Any

import torch
from mmengine.hooks import EMAHook, LoggerHook
from mmengine.registry import HOOKS
from mmengine.runner import EpochBasedTrainLoop, Runner

from ..checkpoint.initial_weights import InitialWeights
from ..device import device_type
from .config_keys import ConfigKey
from .runner_utils import batches_per_update

_MAX_SILENT_SECONDS = 30
_TIMED_STEPS = 50
_RECENT_STEPS = 10
_FILE_ONLY_PREFIXES = (
    "paramwise_options",
    "Config:\n",
    "Hooks will be executed",
    "\n" + "-" * 60 + "\nSystem environment",
)


def log_summary(runner: Runner, is_resumed: bool) -> None:
    _log_devices(runner)
    _log_batch(runner, is_resumed)
    if not is_resumed:
        _log_weights(runner)
    _warn_of_stale_ema(runner)


def _log_devices(runner: Runner) -> None:
    processes = runner.world_size
    kind = device_type()
    if kind == "cuda":
        devices = f"{processes} x {torch.cuda.get_device_name()}"
    elif kind == "cpu":
        devices = f"the CPU ({processes} process(es) x {torch.get_num_threads()} thread(s))"
    else:
        devices = f"{processes} x {kind}"
    length = f"{runner.max_iters:,} steps"
    if isinstance(runner.train_loop, EpochBasedTrainLoop):
        length = f"{runner.max_epochs} epoch(s), {length}"
    images = len(runner.train_dataloader.dataset)
    runner.logger.info(f"Training on {devices}: {images:,} images, {length}.")
    has_device_index = ":" in (runner.run_device or "")
    if kind == "cuda" and not has_device_index:
        visible = torch.cuda.device_count()
        if processes < visible:
            runner.logger.warning(
                f"{visible - processes} of the {visible} visible GPUs will be idle. To use them, "
                "run `mmscformer train` with --gpus all."
            )


def _log_batch(runner: Runner, is_resumed: bool) -> None:
    logger = runner.logger
    total, recipe = runner.total_batch, runner.recipe_batch
    per_process = math.ceil(total / runner.world_size / runner.accumulate)
    message = (
        f"Total batch: {total} ({runner.world_size} process(es) x {per_process} images x "
        f"{runner.accumulate} accumulated)."
    )
    if recipe is None or total == recipe:
        logger.info(message + (f" The recipe's is {recipe}." if recipe else ""))
    elif runner.auto_scale_lr.get("enable"):
        logger.info(f"{message} The recipe's is {recipe}; the learning rate is scaled to match.")
    elif is_resumed:
        logger.info(f"{message} The recipe's is {recipe}, but a resumed run keeps its own.")
    elif total == runner.world_size * max(1, round(recipe / runner.world_size)):
        logger.info(
            f"{message} The recipe's is {recipe}, which does not divide among the processes."
        )
    else:
        can_accumulate = not getattr(runner.bare_model, "needs_whole_batch", False)
        remedy = "--accumulate auto" if can_accumulate else "The config's own batch size"
        logger.warning(
            f"{message} The recipe's is {recipe}, and its learning rate assumes that. "
            f"{remedy} restores it; --auto-scale-lr scales the learning rate instead."
        )
    if batches_per_update(runner.optim_wrapper) > 1:
        logger.warning(
            "optim_wrapper.accumulative_counts reduces the number of updates, as the training "
            "length and schedules still count micro-batches. --accumulate keeps the recipe "
            "unchanged."
        )


def _log_weights(runner: Runner) -> None:
    weights = InitialWeights((runner.run_record["initial_weights"] or {}).get("source"))
    if not all(getattr(module, "has_loaded_weights", True) for module in runner.model.modules()):
        if not ConfigKey.PRETRAINING.get(runner.cfg):
            runner.logger.warning(
                "Training from scratch: the backbone has random weights. The paper's figures "
                "assume ImageNet pre-training, so expect much lower accuracy."
            )
    elif weights.is_starter and runner.recipe_batch:  # Configs written by `init` have no recipe.
        arch = runner.run_record["arch"]
        runner.logger.info(
            "Weights: the starter weights. The paper's figures need ImageNet weights: train them "
            f"with `mmscformer train scformer_{arch['name']}_300e_in1k`, then use --pretrained."
        )
    elif not weights.is_random:
        runner.logger.info(f"Weights: {weights}.")


def _warn_of_stale_ema(runner: Runner) -> None:
    for hook in runner.hooks:
        if not isinstance(hook, EMAHook):
            continue
        stale = (1 - hook.ema_cfg.get("momentum", 2e-4)) ** runner.max_iters
        if stale > 0.01:
            runner.logger.warning(
                f"After this run's {runner.max_iters} steps, the EMA weights, which are the "
                f"ones scored and saved, will still be {stale:.0%} the initial ones. Raise the "
                f"EMAHook's momentum to about {min(0.5, 20 / runner.max_iters):.2g}."
            )


def shorten_console(logger: logging.Logger) -> None:
    """Send mmengine's long start-up output to the log file only, so that warnings stand out."""
    for handler in logger.handlers:
        if not isinstance(handler, logging.FileHandler):
            handler.addFilter(_is_for_console)


def _is_for_console(record: logging.LogRecord) -> bool:
    text = str(record.msg)
    return not (text.startswith(_FILE_ONLY_PREFIXES) or text.endswith("its requires_grad=False"))


@HOOKS.register_module()
class PacedLoggerHook(LoggerHook):
    """A LoggerHook that also logs after 30 silent seconds: 50 steps on a CPU can take an hour.

    Args:
        estimate_time: Whether to log, after the first steps, how long training will take.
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
        if super().every_n_inner_iters(batch_idx, n) or now - self._logged_at > _MAX_SILENT_SECONDS:
            self._logged_at = now
            return True
        return False

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        steps_left = runner.max_iters - runner.iter - 1
        growth = 1.0
        batch_sampler = getattr(runner.train_dataloader, "batch_sampler", None)
        if batch_sampler is not None and hasattr(batch_sampler, "growth_ahead"):
            # mmengine's ETA would take the mean of the steps so far, which had smaller crops.
            growth = batch_sampler.growth_ahead(runner.iter / runner.max_iters)
            step_seconds = runner.message_hub.get_scalar("train/time").mean(_RECENT_STEPS)
            runner.message_hub.update_info("eta", step_seconds * growth * steps_left)
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        if not self.estimate_time:
            return
        # Timed from the end of the first step, which also starts workers and allocates memory.
        now = time.monotonic()
        self._first_step = self._first_step or (runner.iter, now)
        first_iter, first_time = self._first_step
        steps, seconds = runner.iter - first_iter, now - first_time
        if steps_left and (steps >= _TIMED_STEPS or seconds > _MAX_SILENT_SECONDS):
            self.estimate_time = False
            step_seconds = seconds / steps * growth
            runner.logger.info(
                f"At {step_seconds:.3g} s per step, the remaining {steps_left:,} steps will "
                f"take about {_format_duration(step_seconds * steps_left)}, plus validation."
            )


def _format_duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"
