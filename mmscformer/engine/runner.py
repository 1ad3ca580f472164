"""The Runner that bundled configs name in ``runner_type``."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from mmengine.device import get_device
from mmengine.dist import barrier, is_distributed, is_main_process
from mmengine.model import BaseTTAModel, is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from ..atomic import atomic_write
from ..backbones.compiling import compile_backbones
from ..errors import ConfigError
from ..weights import read_checkpoint
from ..weights.writing import write_checkpoint
from . import checkpoint_format, distributed, divergence, loading, logs, resuming, schedule
from .accumulation import resolve_accumulation
from .batches import batch_size_of, too_small_for_a_batch
from .checkpoint_folder import set_aside
from .checkpoint_hook import SafeCheckpointHook
from .config import escape_templates
from .datasets import build_dataset
from .loops import ResumableEpochLoop, ResumableIterLoop
from .run_record import begin_record, write_record
from .seeding import Purpose, reseed
from .signals import ShieldedWorkerInit
from .start import Start, check_resumable, fine_tunes, plan_start

# Configs keep mmengine's names, so that any config gains these by naming this Runner.
REPLACEMENTS = {
    "EpochBasedTrainLoop": ResumableEpochLoop,
    "IterBasedTrainLoop": ResumableIterLoop,
    "CheckpointHook": SafeCheckpointHook,
    "LoggerHook": logs.PacedLoggerHook,
}
_RUNS_BY_TIMESTAMP: Counter[str] = Counter()


def _with_our_type(cfg: Any) -> Any:
    if not isinstance(cfg, dict) or "type" not in cfg:
        return cfg
    name = str(getattr(cfg["type"], "__name__", cfg["type"])).removeprefix("mmengine.")
    return {**cfg, "type": REPLACEMENTS.get(name, cfg["type"])}


def check_amp_device() -> None:
    if get_device() in ("cpu", "mps"):
        raise ConfigError(
            "Mixed precision (--amp, AmpOptimWrapper) needs a CUDA GPU, and PyTorch finds none. "
            "To train in float32, leave --amp out, or give --cfg-options "
            "optim_wrapper.type=OptimWrapper. `mmscformer env` shows the device."
        )


@RUNNERS.register_module()
class MMSCFormerRunner(Runner):
    """A Runner that saves safely, resumes exactly and loads strictly: see docs/training.md.

    Beyond mmengine's config keys it reads ``accumulate``, ``restart``, ``pretraining`` and
    ``compile_backbone``, and ``resume`` may also be 'auto' or a file.
    """

    _resume: bool | str
    _train_dataloader: Any
    _randomness_cfg: dict[str, Any]
    accumulate = 1
    initial_schedule: dict[str, Any] | None = None
    run_record: dict[str, Any] | None = None
    _resumed_meta: dict[str, Any] | None = None
    _start: Start | None = None  # Set once training is under way.

    @property
    def bare_model(self) -> Any:
        """The model without distributed or test-time wrappers."""
        model: Any = self.model
        while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
            model = model.module
        return model

    @property
    def total_batch(self) -> int:
        """Samples in one iteration, over all processes."""
        return self.world_size * batch_size_of(self.train_dataloader)

    @property
    def recipe_batch(self) -> int | None:
        return (self.auto_scale_lr or {}).get("base_batch_size")

    @property
    def checkpoint_hook(self) -> SafeCheckpointHook:
        hooks = (hook for hook in self.hooks if isinstance(hook, SafeCheckpointHook))
        return next(hooks, None) or SafeCheckpointHook()

    @property
    def config_copy(self) -> Path:
        """Where training writes the config in full: never over the user's own file."""
        source = Path(self.cfg.filename or "config.py")
        copy = Path(self.work_dir, source.name).with_suffix(".py")
        may_be_theirs = copy.resolve() == source.resolve() or not self.cfg.filename
        return Path(self.log_dir, copy.name) if may_be_theirs else copy

    # Building

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        if self.distributed and not is_distributed():
            distributed.check_launcher(self.launcher)
            if get_device() == "cpu":
                distributed.start_cpu_group(self.launcher, env_cfg.get("dist_cfg", {}))
        super().setup_env(env_cfg)
        # mmengine shares loggers and message hubs by a name that ends in this second's time.
        _RUNS_BY_TIMESTAMP[self._timestamp] += 1
        if (count := _RUNS_BY_TIMESTAMP[self._timestamp]) > 1:
            self._timestamp += f"_{count}"

    def build_visualizer(self, visualizer: Any = None) -> Any:
        if isinstance(visualizer, dict):  # Also shared by name, with the first run's log folder.
            visualizer = {**visualizer, "name": self.experiment_name}
        return super().build_visualizer(visualizer)

    def build_logger(self, *args: Any, **kwargs: Any) -> Any:
        logger = super().build_logger(*args, **kwargs)
        logs.shorten_console(logger)
        return logger

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if self.distributed and get_device() == "cpu" and not is_model_wrapper(model):
            self.logger.info("SyncBN needs GPUs: on the CPU each process keeps its own statistics.")
            model = revert_sync_batchnorm(model)
            default = {
                "broadcast_buffers": False,
                "find_unused_parameters": self.cfg.get("find_unused_parameters", False),
            }
            model_wrapper_cfg = {**(model_wrapper_cfg or default), "device_ids": None}
        return super().wrap_model(model_wrapper_cfg, model)

    def build_model(self, model: Any) -> nn.Module:
        try:
            return super().build_model(model)
        except (KeyError, TypeError) as error:
            if not re.search("is not in the .* registry|unexpected keyword argument", str(error)):
                raise
            reason = str(error.args[0]).partition(" Please check")[0]
            raise ConfigError(
                f"The config's model cannot be built: {reason}\nCheck the spelling. When you "
                "replace a part with one of another type, give it _delete_=True."
            ) from error

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        super().register_hook(_with_our_type(hook), priority)

    @staticmethod
    def build_dataloader(
        dataloader: Any, seed: int | None = None, diff_rank_seed: bool = False
    ) -> DataLoader[Any]:
        if isinstance(dataloader, DataLoader):
            return dataloader
        settings = dict(dataloader)
        if not settings.get("num_workers"):  # PyTorch refuses these without workers.
            settings.update(persistent_workers=False, prefetch_factor=None)
        if isinstance(settings["dataset"], dict):
            settings["dataset"] = _Uncopied(build_dataset(settings["dataset"]))
        loader = Runner.build_dataloader(settings, seed, diff_rank_seed)
        loader.worker_init_fn = ShieldedWorkerInit(loader.worker_init_fn)
        return loader

    def build_train_loop(self, loop: Any) -> Any:
        if not isinstance(loop, dict):
            return super().build_train_loop(loop)
        if "type" not in loop:
            loop = dict(loop)
            loop["type"] = "EpochBasedTrainLoop" if loop.pop("by_epoch") else "IterBasedTrainLoop"
        loop = _with_our_type(loop)
        self._enlarge_batch_for_accumulation(loop["type"])
        reseed(self.seed, Purpose.SAMPLER, self.rank, 0)
        built = super().build_train_loop(loop)
        if isinstance(loader := built.dataloader, DataLoader) and len(loader) == 0:
            raise too_small_for_a_batch(loader)  # Before a scheduler divides by its length.
        return built

    def _enlarge_batch_for_accumulation(self, loop_type: Any) -> None:
        requested = self.cfg.get("accumulate", 1)
        if requested == 1:
            return
        loader: Any = self._train_dataloader
        if (
            loop_type not in REPLACEMENTS.values()
            or not isinstance(loader, dict)
            or self.cfg.optim_wrapper.get("accumulative_counts", 1) > 1
        ):
            raise ConfigError(
                "--accumulate needs mmengine's epoch or iteration loop, and no "
                "optim_wrapper.accumulative_counts. Remove one or the other."
            )
        size = loader.get("batch_size", 1)
        self.accumulate = resolve_accumulation(requested, size * self.world_size, self.recipe_batch)
        self._train_dataloader = {**loader, "batch_size": size * self.accumulate}

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if isinstance(optim_wrapper, dict) and "AmpOptimWrapper" in str(optim_wrapper.get("type")):
            check_amp_device()
        return super().build_optim_wrapper(optim_wrapper)

    def dump_config(self) -> None:
        """Copy the config into the work directory, once a training run is sure to start."""
        if self._start is None or not is_main_process():
            return
        portable = self.cfg.copy()
        for key in ("resume", "restart", "launcher"):  # They describe this start, not the run.
            portable.pop(key, None)
        with atomic_write(self.config_copy) as file:
            file.write(escape_templates(portable.pretty_text).encode())

    # Starting

    def train(self) -> nn.Module:
        folder, restart = self.checkpoint_hook.folder(self), self.cfg.get("restart", False)
        resume = "auto" if self._resume is True and fine_tunes(self.cfg) else self._resume
        self._start = distributed.on_main_rank(
            lambda: plan_start(folder, resume, self._load_from, restart, self.logger)
        )
        self._resume = self._start.resume_from is not None
        seed = self._start.seed
        if seed is not None:  # Before the sampler is built from it.
            if self._randomness_cfg.get("seed") not in (None, seed):
                self.logger.warning(f"A resumed run keeps its seed, {seed}, not the config's.")
            self._randomness_cfg = {**self._randomness_cfg, "seed": seed}
            self.set_randomness(**self._randomness_cfg)
        if options := self.cfg.get("compile_backbone"):
            compile_backbones(self.bare_model, **({} if options is True else options))
        model = super().train()
        write_record(self, has_ended=True)
        return model

    def _init_model_weights(self) -> None:
        if self._resume or self._has_loaded:
            return
        backbone = getattr(self.bare_model, "backbone", None)
        if self._load_from and hasattr(backbone, "has_loaded_weights"):
            backbone.is_init = True  # type: ignore[union-attr]  # load_from will replace it all.
        with loading.checked_pretrained_init():
            super()._init_model_weights()

    def load_or_resume(self) -> None:
        if self._start is None:
            if self._load_from and not self._has_loaded:
                self._resume = False  # Or EMAHook would score the raw weights.
                self.load_checkpoint(self._load_from)
            return
        if self.initial_schedule is not None:
            return
        self.initial_schedule = checkpoint_format.to_plain(schedule.describe_schedule(self))
        if self._start.resume_from:
            self.resume(self._start.resume_from)
        elif self._load_from and not self._has_loaded:
            self.load_checkpoint(self._load_from, strict=False)
        if files := self._start.to_set_aside:
            barrier()  # Another rank may still be loading one of them.
            distributed.on_main_rank(lambda: set_aside(files, f"before_{self.timestamp}"))
        self.dump_config()
        self.run_record = begin_record(self, self._resumed_meta)
        write_record(self, has_ended=False)
        logs.log_departures_from_recipe(self, bool(self._resume))

    # Loading

    def load_checkpoint(
        self, filename: str, map_location: Any = "cpu", strict: bool = True
    ) -> dict[str, Any]:
        """Load a whole model's weights. Unless ``strict``, parts after the backbone may differ."""
        checkpoint = read_checkpoint(filename)
        self._load_weights(checkpoint, str(filename), strict)
        return checkpoint

    def _check_classes(self, checkpoint: dict[str, Any], name: str) -> None:
        for loop in (self._train_loop, self._val_loop, self._test_loop):
            if loader := getattr(loop, "dataloader", None):
                classes = checkpoint_format.class_names(loader.dataset)
                loading.check_classes(checkpoint, classes, name)

    def _load_weights(self, checkpoint: dict[str, Any], name: str, strict: bool) -> None:
        model = self.bare_model
        checkpoint["state_dict"] = loading.fitting_state(model, checkpoint, name, not strict)
        if strict:
            self._check_classes(checkpoint, name)
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        model.load_state_dict(checkpoint["state_dict"], strict=False)  # Checked just above.
        self._has_loaded = True
        count, total = len(checkpoint["state_dict"]), len(model.state_dict())
        self.logger.info(f"Loaded {count} of the model's {total} tensors from {name}.")

    def resume(
        self,
        filename: str,
        resume_optimizer: bool = True,
        resume_param_scheduler: bool = True,
        map_location: Any = "cpu",
    ) -> None:
        """Continue from a checkpoint. Set ``resume`` in the config rather than calling this."""
        if self._start is None:  # train() has to see the seed before it builds the sampler.
            self._resume = os.fspath(filename)
            return
        name = str(filename)
        checkpoint = read_checkpoint(filename)
        check_resumable(checkpoint, name)
        self._load_weights(checkpoint, name, strict=True)
        self._resumed_meta = checkpoint["meta"]
        resuming.restore_position(self, checkpoint["meta"], name)
        resuming.restore_message_hub(self, checkpoint)
        if resume_optimizer:
            schedule.restore_optimizer(self, checkpoint, name, resume_param_scheduler)
        self.logger.info(f"Resumed from {name} after {self.epoch} epochs, {self.iter} iterations.")

    # Saving

    def save_checkpoint(
        self,
        out_dir: str | Path,
        filename: str,
        file_client_args: None = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict[str, Any] | None = None,
        by_epoch: bool = True,
        backend_args: None = None,
    ) -> None:
        """Write a checkpoint, whole or not at all. Every rank must call it."""
        position = {"epoch": self.epoch + by_epoch, "iter": self.iter + (not by_epoch)}
        meta = {**position, **(meta or {})}
        divergence.check_weights(self.bare_model, meta["iter"])

        def write() -> None:
            checkpoint = checkpoint_format.pack(self, meta, save_optimizer, save_param_scheduler)
            remedy = "Earlier checkpoints are untouched. Make room, then continue with --resume."
            write_checkpoint(checkpoint, Path(out_dir, filename), remedy)

        distributed.on_main_rank(write)

    def save_for_stop(self) -> Path:
        return self.checkpoint_hook.save_for_stop(self)


class _Uncopied:
    """Carries a built data set through mmengine's deep copy of the loader's settings."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __deepcopy__(self, memo: Any) -> Any:
        return self.dataset
