"""Helpers for any Runner. Only this file of the engine uses mmengine's private names."""

from collections import Counter
from collections.abc import Mapping

from mmengine.model import BaseModel, BaseTTAModel, is_model_wrapper
from mmengine.optim import OptimWrapper
from mmengine.runner import BaseLoop, Runner
from torch.utils.data import DataLoader

_RUNS_BY_TIMESTAMP: Counter[str] = Counter()


def bare_model(runner: Runner) -> BaseModel:
    """Return the model without distributed or test-time wrappers."""
    model = runner.model
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.module
    return model


def total_batch(runner: Runner) -> int:
    """Return the number of samples in one iteration, over all processes."""
    return runner.world_size * batch_size_of(runner.train_dataloader)


def recipe_batch(runner: Runner) -> int | None:
    return (runner.auto_scale_lr or {}).get("base_batch_size")


def batch_size_of(loader: DataLoader) -> int:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1)


class OpenRunner(Runner):
    """A Runner that exposes to subclasses the private attributes and methods they need."""

    _resume: bool | str
    _timestamp: str

    @property
    def resume_setting(self) -> bool | str:
        return self._resume

    @resume_setting.setter
    def resume_setting(self, value: bool | str) -> None:
        self._resume = value  # EMAHook reads it too.

    @property
    def load_from(self) -> str | None:
        return self._load_from

    @property
    def built_loops(self) -> list[BaseLoop]:
        """The loops built so far. Runner's own properties would build a loop and read its data."""
        loops = self._train_loop, self._val_loop, self._test_loop
        return [loop for loop in loops if isinstance(loop, BaseLoop)]

    def make_timestamp_unique(self) -> None:
        """Add a counter, or runs started in the same second would share loggers and hubs."""
        _RUNS_BY_TIMESTAMP[self.timestamp] += 1
        count = _RUNS_BY_TIMESTAMP[self.timestamp]
        if count > 1:
            self._timestamp += f"_{count}"

    def initialise_weights(self) -> None:
        """Initialise the model's weights. Subclasses override this, not the private method."""
        super()._init_model_weights()

    def _init_model_weights(self) -> None:
        self.initialise_weights()


def replace_train_loader(runner: Runner, settings: Mapping[str, object]) -> None:
    runner._train_dataloader = settings  # auto_scale_lr reads the batch size from here.


def set_position(loop: BaseLoop, epoch: int, iteration: int) -> None:
    loop._epoch, loop._iter = epoch, iteration


def batches_per_update(wrapper: OptimWrapper) -> int:
    return getattr(wrapper, "_accumulative_counts", 1)


def begin_update(wrapper: OptimWrapper, batches: int) -> None:
    """Reset the wrapper's counters, so that it steps after ``batches`` micro-batches."""
    wrapper._accumulative_counts = batches
    wrapper._inner_count = 0
    wrapper._max_counts = -1
