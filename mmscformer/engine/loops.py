"""Training loops that stop on request, notice divergence, and resume at any step.

They work under mmengine's Runner too.
"""

from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import torch
from mmengine.dist import all_gather_object
from mmengine.hooks import EMAHook, Hook
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..checkpoint.reading import meta_of
from ..checkpoint.records import Meta
from ..errors import ConfigError, DataError, UserError
from ..signals import StopRequest, TrainingStopped
from . import divergence
from .batches import (
    Batch,
    Indices,
    LoaderSource,
    MicroBatches,
    Purpose,
    accumulated_step,
    endless_indices,
    epoch_indices,
    is_between_updates,
    load_batches,
    reseed,
    with_accumulation,
)
from .checkpointing import checkpoint_hook_of
from .distributed import exit_if_a_rank_fails, max_over_ranks
from .memory import explain_memory_errors
from .norms import StatisticsSnapshot, running_statistics, share_main_ranks_statistics
from .resume import restore_position
from .runner_utils import bare_model, set_position

# Sent to the other ranks in place of a signal number. It exceeds them all, so it takes priority.
_BAD_DATA = 255


class _ValidationAbandoned(Exception):
    pass


class _LoopHook(Hook):
    """Passes a loaded checkpoint's meta to the loop, and prepares and watches each validation."""

    def __init__(self, loop: "SafeLoop") -> None:
        self.loop = loop
        self.polls_left = 0

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self.loop.loaded_meta = meta_of(checkpoint)

    def before_val_epoch(self, runner: Runner) -> None:
        # Polling is a collective, so it is limited to the smallest batch count of any rank.
        self.polls_left = -max_over_ranks(-len(runner.val_dataloader))[0]
        # This hook runs after EMAHook has put its weights into the model.
        share_main_ranks_statistics(bare_model(runner))

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Batch = None) -> None:
        """Abandon validation on a stop request, as a job scheduler may not wait for it."""
        if self.polls_left:
            self.polls_left -= 1
            if self.loop.poll_stop_request():
                raise _ValidationAbandoned


class SafeLoop:
    """The common base of the epoch loop and the iteration loop."""

    runner: Runner
    dataloader: DataLoader
    val_begin: int
    dynamic_milestones: list[int]
    dynamic_intervals: list[int]
    iter: int
    epoch: int

    accumulate = 1
    epoch_start_iter = 0
    validation_pending = False
    is_restored = False
    loaded_meta: Meta | None = None
    metrics: dict[str, Any] | None = None  # From the latest validation.
    _stop_request = StopRequest()
    _stop_signal = 0
    _skipped_steps = 0
    _first_iter = 0
    _statistics: list[
        Tensor
    ] = []  # Those that a step which the loss scaler skips must leave alone.
    _data_error: Exception | None = None

    def _prepare(self, runner: Runner, dataloader: LoaderSource) -> LoaderSource:
        self._loop_hook = _LoopHook(self)
        runner.register_hook(self._loop_hook)
        dataloader, self.accumulate = with_accumulation(runner, dataloader)
        return dataloader

    def run(self) -> nn.Module:
        if self.iter and self.loaded_meta and not self.is_restored:  # mmengine's Runner resumed.
            restore_position(self.runner, self.loaded_meta, "The checkpoint")
            if hasattr(self.dataloader.sampler, "seed"):  # It was built before the seed was read.
                self.dataloader.sampler.seed = self.loaded_meta.get("seed", self.runner.seed)
        self._first_iter = self.iter
        with exit_if_a_rank_fails(), StopRequest() as self._stop_request:
            self.runner.call_hook("before_train")
            if self.validation_pending:
                self._validate()
            if divergence.skips_bad_steps(self.runner.optim_wrapper):
                self._statistics = running_statistics(bare_model(self.runner))
            with explain_memory_errors(self.runner):
                self._run_steps()
            divergence.check_weights(bare_model(self.runner), self.iter)
            self.runner.call_hook("after_train")
        return self.runner.model

    def _run_steps(self) -> None:
        raise NotImplementedError

    def poll_stop_request(self) -> bool:
        """Return whether any rank has been asked to stop. Every rank must call it."""
        reason = _BAD_DATA if self._data_error else self._stop_request.signal_number
        (self._stop_signal,) = max_over_ranks(reason)
        return bool(self._stop_signal)

    def _load_steps(self, indices: Iterable[Indices]) -> Iterator[MicroBatches]:
        steps = load_batches(self.dataloader, indices, self.iter, self.runner.seed, self.accumulate)
        while True:
            try:
                micro_batches = next(steps, None)
            except Exception as error:  # A loading error leaves the weights valid, so save them.
                micro_batches = None
                self._data_error = error
            if self.poll_stop_request() and self._stop_signal == _BAD_DATA:
                self._save_and_exit()
            if micro_batches is None:
                return
            yield micro_batches

    def _step(self, batch_idx: int, micro_batches: MicroBatches) -> None:
        runner = self.runner
        reseed(runner.seed, Purpose.STEP, runner.rank, self.iter)
        runner.call_hook("before_train_iter", batch_idx=batch_idx, data_batch=micro_batches[0])
        snapshot = StatisticsSnapshot(self._statistics) if self._statistics else None
        outputs = _on_cpu(self._update(micro_batches))
        bad_losses = divergence.non_finite_losses(outputs)
        any_bad, self._stop_signal = max_over_ranks(
            len(bad_losses), self._stop_request.signal_number
        )
        self._skipped_steps = self._skipped_steps + 1 if any_bad else 0
        if any_bad:  # Check before the hooks run, because one of them saves checkpoints.
            if snapshot:
                snapshot.restore()
            self._handle_bad_loss(", ".join(bad_losses) or "on another process")
        runner.call_hook(
            "after_train_iter", batch_idx=batch_idx, data_batch=micro_batches[0], outputs=outputs
        )
        set_position(self, self.epoch, self.iter + 1)

    def _update(self, micro_batches: MicroBatches) -> dict[str, Tensor]:
        model, wrapper = self.runner.model, self.runner.optim_wrapper
        try:
            if self.accumulate > 1:
                return accumulated_step(model, micro_batches, wrapper)
            return model.train_step(micro_batches[0], optim_wrapper=wrapper)
        except ValueError as error:
            if not str(error).startswith("Expected more than 1 value per channel"):
                raise
            raise ConfigError(
                "A BatchNorm got only one value per channel in training, as UperNet's pooled "
                "branch does at batch size 1. Set train_dataloader.batch_size to 2 or more "
                "(with_cp saves memory), or use GroupNorm in that part: --cfg-options "
                "model.decode_head.norm_cfg.type=GN +model.decode_head.norm_cfg.num_groups=32"
            ) from error

    def _handle_bad_loss(self, names: str) -> None:
        what = f"the loss is not finite ({names})"
        step = self.iter + 1
        if not divergence.skips_bad_steps(self.runner.optim_wrapper):
            raise divergence.divergence_error(what, step)
        if self._skipped_steps >= divergence.MAX_SKIPPED_STEPS:
            what += f" for {self._skipped_steps} steps in a row"
            raise divergence.divergence_error(what, step)
        divergence.check_weights(bare_model(self.runner), step)

    @property
    def _must_stop(self) -> bool:
        return bool(self._stop_signal) and not is_between_updates(self.runner.optim_wrapper)

    def _validate_or_stop(self, position: int, end: int) -> None:
        """Validate or stop, if either is due after ``position`` of ``end`` epochs or iterations."""
        self.val_interval = self.dynamic_intervals[
            bisect(self.dynamic_milestones, position + 1) - 1
        ]
        self.validation_pending = (
            self.runner.val_loop is not None
            and position >= self.val_begin
            and (position % self.val_interval == 0 or position == end)
        )
        if self.validation_pending and not self._must_stop:
            self._validate()
        if self._must_stop:
            self._save_and_exit()

    def _validate(self) -> None:
        divergence.check_weights(bare_model(self.runner), self.iter)
        try:
            self.metrics = self.runner.val_loop.run()
        except Exception as error:
            if not isinstance(error, _ValidationAbandoned):
                # After the last poll, the other ranks can no longer be told about the error.
                if not self._loop_hook.polls_left:
                    raise
                self._data_error = error
                self.poll_stop_request()
            for hook in self.runner.hooks:
                if isinstance(hook, EMAHook):  # Swap the training weights back in for the EMA.
                    hook.after_val_epoch(self.runner)
            self._save_and_exit()
        self.validation_pending = False
        self.poll_stop_request()  # Computing the metrics can take minutes.

    def _save_state(self) -> Path:
        return checkpoint_hook_of(self.runner).save_for_stop(self.runner)

    def _save_and_exit(self) -> NoReturn:
        if self._stop_signal == _BAD_DATA:
            self._save_and_report_bad_data()
        path = self._save_state()
        self.runner.logger.info(
            f"Stopped after iteration {self.iter} and saved {path}. Continue with --resume."
        )
        for hook in self.runner.hooks:
            hook.after_run(self.runner)  # Lets the logging backends flush.
        raise TrainingStopped(self._stop_signal, path)

    def _save_and_report_bad_data(self) -> NoReturn:
        error = self._data_error
        self._data_error = None
        message = None
        if isinstance(error, UserError):
            message = str(error)
        elif error is not None:  # A data worker puts its traceback above the message.
            message = str(error).strip().split("\n")[-1]
        message = next(text for text in all_gather_object(message) if text is not None)
        saved = ""
        if self.iter > self._first_iter and not is_between_updates(self.runner.optim_wrapper):
            path = self._save_state()
            saved = f"Iteration {self.iter} is saved in {path}. Continue with --resume."
        if error is None or (isinstance(error, DataError | OSError) and saved):
            raise DataError(f"{message}\n{saved}".strip()) from error
        if saved:
            self.runner.logger.info(saved)
        raise error


@LOOPS.register_module()
class ResumableEpochLoop(SafeLoop, EpochBasedTrainLoop):
    """A drop-in EpochBasedTrainLoop that can stop and resume at any step."""

    def __init__(self, runner: Runner, dataloader: LoaderSource, *args: Any, **kwargs: Any) -> None:
        super().__init__(runner, self._prepare(runner, dataloader), *args, **kwargs)

    def _run_steps(self) -> None:
        while self.epoch < self.max_epochs and not self.stop_training:
            self.run_epoch()
            self._validate_or_stop(self.epoch, self.max_epochs)

    def run_epoch(self) -> None:
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        done = self.iter - self.epoch_start_iter
        indices = islice(epoch_indices(self.dataloader, self.epoch), done, None)
        for batch_idx, micro_batches in enumerate(self._load_steps(indices), done):
            self._step(batch_idx, micro_batches)
            if self._must_stop and batch_idx + 1 < len(self.dataloader):
                self._save_and_exit()
        self.epoch_start_iter = self.iter
        self.runner.call_hook("after_train_epoch")
        set_position(self, self.epoch + 1, self.iter)


@LOOPS.register_module()
class ResumableIterLoop(SafeLoop, IterBasedTrainLoop):
    """A drop-in IterBasedTrainLoop that can stop and resume at any step."""

    def __init__(self, runner: Runner, dataloader: LoaderSource, *args: Any, **kwargs: Any) -> None:
        BaseLoop.__init__(self, runner, self._prepare(runner, dataloader))
        built = self.dataloader
        # The parent starts iterating at once, which would use up the sampler's first indices.
        super().__init__(runner, _EmptyLoader(built.dataset), *args, **kwargs)
        self.dataloader = built

    def _run_steps(self) -> None:
        self.runner.call_hook("before_train_epoch")
        end = max(self.iter, self.max_iters)
        for micro_batches in self._load_steps(
            islice(endless_indices(self.dataloader), self.iter, end)
        ):
            self.runner.model.train()
            self._step(self.iter, micro_batches)
            self._validate_or_stop(self.iter, self.max_iters)
            if self.stop_training:
                break
        self.runner.call_hook("after_train_epoch")


class _EmptyLoader(list[Batch]):
    """A loader with a dataset and no batches."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset


def _on_cpu(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fetch a step's logged scalars together, or the hooks would wait for the GPU once for each."""
    device = getattr((outputs or {}).get("loss"), "device", None)
    scalars = {
        name: value.detach().float()
        for name, value in (outputs or {}).items()
        if isinstance(value, Tensor) and value.device == device and value.ndim == 0
    }
    if not scalars:
        return outputs
    return outputs | dict(zip(scalars, torch.stack(list(scalars.values())).cpu(), strict=True))
