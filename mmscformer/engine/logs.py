"""What a run tells its user."""

import logging
import math
import time

from mmengine.hooks import EMAHook, LoggerHook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from .mmengine_private import batches_per_update

_SILENCE_SECONDS = 30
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
    """A LoggerHook that also logs after 30 silent seconds: 50 steps on a CPU can take an hour."""

    def before_run(self, runner: Runner) -> None:
        super().before_run(runner)
        self._logged_at = time.monotonic()

    def every_n_inner_iters(self, batch_idx: int, n: int) -> bool:
        now = time.monotonic()
        if super().every_n_inner_iters(batch_idx, n) or now - self._logged_at > _SILENCE_SECONDS:
            self._logged_at = now
            return True
        return False


def log_departures_from_recipe(runner: Runner, is_resumed: bool) -> None:
    """State the total batch against the recipe's, and whether the backbone starts from scratch."""
    logger, total, recipe = runner.logger, runner.total_batch, runner.recipe_batch
    per_process = math.ceil(total / runner.world_size / runner.accumulate)
    message = (
        f"Total batch: {total} ({runner.world_size} process(es) x {per_process} pictures x "
        f"{runner.accumulate} accumulated)."
    )
    if recipe is None or total == recipe:
        logger.info(message + (f" The recipe's is {recipe}." if recipe else ""))
    elif runner.cfg.get("accumulate") == "auto":
        logger.info(f"{message} No nearer to the recipe's {recipe} divides among the processes.")
    elif runner.auto_scale_lr.get("enable"):
        logger.info(f"{message} The recipe's is {recipe}; the learning rate is scaled to match.")
    else:
        logger.warning(
            f"{message} The recipe's is {recipe}, and its learning rate assumes that. "
            "--accumulate auto restores it; --auto-scale-lr scales the rate instead."
        )
    if batches_per_update(runner.optim_wrapper) > 1:
        logger.warning(
            "optim_wrapper.accumulative_counts divides the number of updates, as lengths and "
            "schedules still count single batches. --accumulate keeps the recipe unchanged."
        )
    for hook in runner.hooks:
        momentum = hook.ema_cfg.get("momentum", 2e-4) if isinstance(hook, EMAHook) else 1
        if (stale := (1 - momentum) ** runner.max_iters) > 0.01:
            logger.warning(
                f"After this run's {runner.max_iters} steps, the averaged weights, which are the "
                f"ones scored and saved, will still be {stale:.0%} the initial ones. Raise the "
                f"EMAHook's momentum to about {min(0.5, 20 / runner.max_iters):.2g}."
            )
    is_random = any(
        getattr(module, "has_loaded_weights", None) is False for module in runner.model.modules()
    )
    if is_random and not is_resumed and not runner.cfg.get("pretraining"):
        logger.warning(
            "Training from scratch: the backbone has random weights. The paper's figures assume "
            "ImageNet pre-training, so expect much lower accuracy. Give --pretrained FILE, or "
            "--pretrained starter; `mmscformer warm-start` makes weights from unlabelled pictures."
        )
