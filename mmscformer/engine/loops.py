"""Training loops that stop on request, notice divergence, and resume at any step."""

from itertools import islice
from typing import Any, NoReturn

from mmengine.hooks import EMAHook, Hook
from mmengine.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from torch import nn

from ..errors import ConfigError
from . import divergence
from .accumulation import accumulated_step, is_between_updates
from .batches import endless_indices, epoch_indices, load_batches
from .distributed import largest_over_ranks
from .seeding import Purpose, reseed
from .signals import StopRequest, TrainingStopped


class _ValidationAbandoned(Exception):
    pass


class _AbandonValidationHook(Hook):
    """Ends a validation on a stop request: it can take longer than a scheduler waits."""

    def __init__(self, loop: "_SafeSteps") -> None:
        self.loop = loop
        self.shared_batches = 0

    def before_val_epoch(self, runner: Any) -> None:
        # The ranks can agree only during the batches that all of them have.
        self.shared_batches = -largest_over_ranks(-len(runner.val_dataloader))[0]

    def before_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if batch_idx < self.shared_batches and self.loop.poll_stop_request():
            raise _ValidationAbandoned


class _SafeSteps:
    """What the epoch loop and the iteration loop share."""

    runner: Any
    dataloader: Any
    val_begin: int
    val_interval: int
    _iter: int
    _epoch: int

    epoch_start_iter = 0
    validation_pending = False
    metrics: dict[str, Any] | None = None  # Of the latest validation.
    _stop_signal = 0
    _skipped_steps = 0

    def run(self) -> nn.Module:
        self.runner.register_hook(_AbandonValidationHook(self))
        with StopRequest() as self._stop_request:
            self.runner.call_hook("before_train")
            if self.validation_pending:
                self._validate()
            self._run_steps()
            divergence.check_weights(self.runner.bare_model, self._iter)
            self.runner.call_hook("after_train")
        return self.runner.model

    def _run_steps(self) -> None:
        raise NotImplementedError

    def poll_stop_request(self) -> bool:
        """Whether any rank has been asked to stop. All of them must call it."""
        (self._stop_signal,) = largest_over_ranks(self._stop_request.signal_number)
        return bool(self._stop_signal)

    def _load(self, indices: Any) -> Any:
        runner = self.runner
        return load_batches(self.dataloader, indices, self._iter, runner.seed, runner.accumulate)

    def _step(self, batch_idx: int, pieces: list[Any]) -> None:
        runner = self.runner
        reseed(runner.seed, Purpose.STEP, runner.rank, self._iter)
        runner.call_hook("before_train_iter", batch_idx=batch_idx, data_batch=pieces[0])
        outputs = self._update(pieces)
        bad_losses = divergence.non_finite_losses(outputs)
        any_bad, self._stop_signal = largest_over_ranks(
            len(bad_losses), self._stop_request.signal_number
        )
        self._skipped_steps = self._skipped_steps + 1 if any_bad else 0
        if any_bad:  # Before the hooks, one of which saves.
            self._refuse_bad_loss(", ".join(bad_losses) or "on another process")
        runner.call_hook(
            "after_train_iter", batch_idx=batch_idx, data_batch=pieces[0], outputs=outputs
        )
        self._iter += 1

    def _update(self, pieces: list[Any]) -> dict[str, Any]:
        model, wrapper = self.runner.model, self.runner.optim_wrapper
        try:
            if self.runner.accumulate > 1:
                return accumulated_step(model, pieces, wrapper)
            return model.train_step(pieces[0], optim_wrapper=wrapper)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(
                "A BatchNorm got one value a channel to train on, as UperNet's pooled branch does "
                "at a batch of 1. Set train_dataloader.batch_size to 2 or more (with_cp saves "
                "memory), or give that part GroupNorm: --cfg-options "
                "model.decode_head.norm_cfg.type=GN +model.decode_head.norm_cfg.num_groups=32"
            ) from error

    def _refuse_bad_loss(self, names: str) -> None:
        what, step = f"the loss is not finite ({names})", self._iter + 1
        if not divergence.skips_bad_steps(self.runner.optim_wrapper):
            raise divergence.divergence(what, step)
        if self._skipped_steps >= divergence.MAX_SKIPPED_STEPS:
            raise divergence.divergence(f"{what} for {self._skipped_steps} steps in a row", step)
        divergence.check_weights(self.runner.bare_model, step)

    @property
    def _must_stop(self) -> bool:
        return bool(self._stop_signal) and not is_between_updates(self.runner.optim_wrapper)

    def _validate_or_stop(self, position: int, end: int) -> None:
        """Act on what is due after ``position`` epochs or iterations, of ``end``."""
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
        divergence.check_weights(self.runner.bare_model, self._iter)
        try:
            self.metrics = self.runner.val_loop.run()
        except _ValidationAbandoned:
            for hook in self.runner.hooks:
                if isinstance(hook, EMAHook):  # It has swapped the averaged weights in.
                    hook.after_val_epoch(self.runner)
            self._save_and_exit()
        self.validation_pending = False
        self.poll_stop_request()  # Computing the metrics can take minutes.

    def _save_and_exit(self) -> NoReturn:
        path = self.runner.save_for_stop()
        self.runner.logger.info(
            f"Stopped after iteration {self._iter} and saved {path}. Continue with --resume."
        )
        for hook in self.runner.hooks:
            hook.after_run(self.runner)  # Lets the log back ends flush.
        raise TrainingStopped(self._stop_signal, path)


@LOOPS.register_module()
class ResumableEpochLoop(_SafeSteps, EpochBasedTrainLoop):
    """Takes the place, and the arguments, of EpochBasedTrainLoop."""

    def _run_steps(self) -> None:
        while self._epoch < self._max_epochs and not self.stop_training:
            self.run_epoch()
            self._decide_current_val_interval()
            self._validate_or_stop(self._epoch, self._max_epochs)

    def run_epoch(self) -> None:
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        done = self._iter - self.epoch_start_iter
        indices = islice(epoch_indices(self.dataloader, self._epoch), done, None)
        for batch_idx, pieces in enumerate(self._load(indices), done):
            self._step(batch_idx, pieces)
            if self._must_stop and batch_idx + 1 < len(self.dataloader):
                self._save_and_exit()
        self.epoch_start_iter = self._iter
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1


@LOOPS.register_module()
class ResumableIterLoop(_SafeSteps, IterBasedTrainLoop):
    """Takes the place, and the arguments, of IterBasedTrainLoop."""

    def __init__(
        self,
        runner: Any,
        dataloader: Any,
        max_iters: int,
        val_begin: int = 1,
        val_interval: int = 1000,
        dynamic_intervals: list[tuple[int, int]] | None = None,
    ) -> None:
        if isinstance(dataloader, dict):
            per_rank = runner._randomness_cfg.get("diff_rank_seed", False)
            dataloader = runner.build_dataloader(dataloader, runner.seed, per_rank)
        # The parent starts iterating at once, which would use up the sampler's first indices.
        idle = _Idle(dataloader.dataset)
        super().__init__(runner, idle, max_iters, val_begin, val_interval, dynamic_intervals)
        self.dataloader = dataloader

    def _run_steps(self) -> None:
        self.runner.call_hook("before_train_epoch")
        end = max(self._iter, self._max_iters)
        for pieces in self._load(islice(endless_indices(self.dataloader), self._iter, end)):
            self.runner.model.train()
            self._step(self._iter, pieces)
            self._decide_current_val_interval()
            self._validate_or_stop(self._iter, self._max_iters)
            if self.stop_training:
                break
        self.runner.call_hook("after_train_epoch")


class _Idle(list[Any]):
    """A loader with a data set and no batches."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
