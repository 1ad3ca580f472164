"""The Runner that bundled configs name in ``runner_type``."""

import copy
import difflib
import glob
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier, is_distributed, is_main_process
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.model import BaseModel, is_model_wrapper, revert_sync_batchnorm
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIMIZERS, RUNNERS
from mmengine.runner import BaseLoop, Priority, Runner
from mmengine.visualization import Visualizer
from torch import nn
from torch.utils.data import DataLoader, Dataset

from ..backbones.registered import backbones_in
from ..checkpoint import transfer
from ..checkpoint.initial_weights import InitialWeights
from ..checkpoint.loading import check_same_classes, state_for_model
from ..checkpoint.pretrained_init import checked_pretrained_init
from ..checkpoint.reading import Checkpoint, CheckpointSource, MapLocation
from ..checkpoint.records import Meta, RunRecord
from ..checkpoint.starter_heads import has_their_backbone, starter_heads
from ..checkpoint.state import State, with_keys_revised
from ..checkpoint.trained_on import TrainedOn
from ..device import check_gpu_works, device_type, use_device
from ..errors import ConfigError
from ..fileio import atomic_write, check_overwrite, json_matching, lock_folder
from ..optim import MergedAdamW, SafeAmpOptimWrapper, StagedLayerDecay, is_stock_layer_decay
from ..signals import stop_with_launcher
from .batches import (
    CANNOT_ACCUMULATE,
    LoaderSource,
    Purpose,
    dataset_too_small_error,
    reseed,
    shielded,
)
from .checkpointing import (
    SafeCheckpointHook,
    checkpoint_hook_of,
    class_names,
    save_checkpoint,
    to_plain,
)
from .compile import compile_backbones
from .config import QuickConfig, check_neck_fits, explain_build_errors
from .config_keys import ConfigKey
from .datasets import build_dataset
from .distributed import check_launcher, on_all_ranks, on_main_rank, start_cpu_group
from .freezing import check_nothing_random_is_frozen
from .logs import PacedLoggerHook, log_summary, shorten_console
from .loops import ResumableEpochLoop, ResumableIterLoop, SafeLoop
from .memory import SharingCollate
from .norms import FrozenStatisticsHook
from .resume import (
    StartPlan,
    check_can_resume,
    check_initial_weights,
    check_source_stays,
    describe_schedule,
    is_fine_tuning,
    loads_whole_model,
    plan_start,
    restore_message_hub,
    restore_position,
    restore_schedule,
)
from .run_record import RECORD_NAME, begin_record, record_training_images, write_record
from .runner_utils import OpenRunner, bare_model, recipe_batch, total_batch
from .schedule import fit_schedule
from .sync_norm import replace_sync_batchnorm
from .tracking import TRACKING_NAME, continuing, read_tracking, write_tracking
from .work_dir import set_aside

# Configs keep mmengine's names, so any config gets these classes just by using this Runner.
_REPLACEMENTS = {
    "EpochBasedTrainLoop": ResumableEpochLoop,
    "IterBasedTrainLoop": ResumableIterLoop,
    "CheckpointHook": SafeCheckpointHook,
    "LoggerHook": PacedLoggerHook,
    "AmpOptimWrapper": SafeAmpOptimWrapper,
    "AdamW": MergedAdamW,
}
_RESULT_FILES = ("report.html", "report.json", RECORD_NAME, TRACKING_NAME)
# A rank may wait long for another's evaluation. NCCL would give up after ten minutes, but a rank
# that has failed is noticed by the launcher and by our watchdog.
_TIMEOUT_SECONDS = 6 * 3600


def _with_replaced_type(cfg: Any) -> Any:
    if not isinstance(cfg, dict) or "type" not in cfg:
        return cfg
    name = str(getattr(cfg["type"], "__name__", cfg["type"])).removeprefix("mmengine.")
    return {**cfg, "type": _REPLACEMENTS.get(name, cfg["type"])}


def _check_optimizer_type(name: object) -> None:
    """For an unknown optimiser, mmengine raises a TypeError that does not name it."""
    if not isinstance(name, str):
        return
    with OPTIMIZERS.switch_scope_and_registry(None) as registry:
        if registry.get(name) is None:
            (nearest,) = difflib.get_close_matches(name, OPTIMIZERS.module_dict, n=1, cutoff=0)
            raise ConfigError(
                f"optim_wrapper.optimizer.type={name} is no optimiser. The nearest is {nearest}."
            )


def check_amp_device() -> None:
    if device_type() in ("cpu", "mps"):
        raise ConfigError(
            "AmpOptimWrapper needs a CUDA GPU, but PyTorch finds none. (--amp also works on a CPU "
            "that supports bfloat16.) To train in float32, leave --amp out, or pass --cfg-options "
            "optim_wrapper.type=OptimWrapper. `mmscformer env` shows the device."
        )


@RUNNERS.register_module()
class MMSCFormerRunner(OpenRunner):
    """A Runner that saves safely, resumes exactly and loads strictly: see docs/training.md.

    Beyond mmengine's config keys it reads those of ``ConfigKey``. ``resume`` may also be 'auto' or
    a file.
    """

    accumulate = 1
    is_unfrozen = False  # Whether --no-pretrained changed the config, as a resume must again.
    initial_schedule: dict[str, Any] | None = None
    run_record: RunRecord | None = None
    start_plan: StartPlan | None = None  # Set once training is under way.
    preloaded: Checkpoint | None = None  # Used once, to avoid reading the same file again.
    trained_on = TrainedOn()  # The images of this run, and of those that it started from.
    _is_loaded = False
    _resume_optimizer = True
    _resume_schedulers = True
    _resumed_meta: Meta | None = None

    bare_model = property(bare_model)
    total_batch = property(total_batch)
    recipe_batch = property(recipe_batch)
    checkpoint_hook = property(checkpoint_hook_of)
    save_checkpoint = save_checkpoint

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.run_device = ConfigKey.RUN_DEVICE.get(kwargs.get("cfg") or {})
        if self.run_device in (None, "cuda"):
            check_gpu_works()
        if isinstance(kwargs.get("cfg"), Config):
            kwargs["cfg"] = QuickConfig.of(kwargs["cfg"])
        with use_device(self.run_device):
            super().__init__(*args, **kwargs)
        self.frozen_statistics = FrozenStatisticsHook()
        self.register_hook(self.frozen_statistics)

    @classmethod
    def from_cfg(cls, cfg: Config) -> Runner:
        cfg = copy.deepcopy(cfg)
        change = fit_schedule(cfg)
        runner = super().from_cfg(cfg)
        if change:
            runner.logger.info(change)
        return runner

    @property
    def config_copy(self) -> Path:
        """The path of the run's full config.

        It is in the work directory, or in the log folder if that would overwrite a user's file.
        Every log folder keeps a copy, so a file that matches none of them is the user's.
        """
        source = Path(self.cfg.filename or "config.py")
        target = Path(self.work_dir, source.name).with_suffix(".py")
        can_write = self.cfg.filename and target.resolve() != source.resolve()
        if can_write and target.is_file():
            logged = Path(self.work_dir).glob(f"[0-9]*/{glob.escape(target.name)}")
            can_write = target.read_bytes() in (path.read_bytes() for path in logged)
        return target if can_write else Path(self.log_dir, target.name)

    # Building

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        if self.distributed and not is_distributed():
            check_launcher(self.launcher)
            stop_with_launcher()
            dist_cfg = {"timeout": _TIMEOUT_SECONDS, **env_cfg.get("dist_cfg", {})}
            env_cfg = {**env_cfg, "dist_cfg": dist_cfg}
            if device_type() == "cpu":
                start_cpu_group(self.launcher, dist_cfg)
        super().setup_env(env_cfg)
        self.make_timestamp_unique()

    def set_randomness(
        self, seed: int | None, diff_rank_seed: bool = False, deterministic: bool = False
    ) -> None:
        self._seeding = seed, diff_rank_seed, deterministic
        super().set_randomness(*self._seeding)

    def build_visualizer(self, visualizer: Visualizer | dict[str, Any] | None = None) -> Visualizer:
        # Visualizers are cached by name, so a second run would reuse the first one's log folder.
        self._tracking = read_tracking(self.cfg, Path(self.work_dir))
        if isinstance(visualizer, dict):
            visualizer = {**visualizer, "name": self.experiment_name}
            if self._tracking and visualizer.get("vis_backends"):
                backends = visualizer["vis_backends"]
                visualizer["vis_backends"] = [continuing(item, self._tracking) for item in backends]
        return super().build_visualizer(visualizer)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        shorten_console(logger)
        return logger

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if self.world_size > 1:
            for backbone in backbones_in(model):
                replace_sync_batchnorm(backbone)
        if self.distributed and device_type() == "cpu" and not is_model_wrapper(model):
            if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
                self.logger.info(
                    "PyTorch's SyncBN needs GPUs: outside our backbones, each CPU process keeps "
                    "its own statistics."
                )
            model = revert_sync_batchnorm(model)
            default = {
                "broadcast_buffers": False,
                "find_unused_parameters": self.cfg.get("find_unused_parameters", False),
            }
            model_wrapper_cfg = {**(model_wrapper_cfg or default), "device_ids": None}
        return super().wrap_model(model_wrapper_cfg, model)

    def build_model(self, model: nn.Module | dict[str, Any]) -> BaseModel:
        with explain_build_errors():
            built = super().build_model(model)
        check_neck_fits(built)
        return built

    def register_hook(
        self, hook: Hook | dict[str, Any], priority: Priority | str | int | None = None
    ) -> None:
        super().register_hook(_with_replaced_type(hook), priority)

    @staticmethod
    def build_dataloader(
        dataloader: LoaderSource, seed: int | None = None, diff_rank_seed: bool = False
    ) -> DataLoader:
        if isinstance(dataloader, DataLoader):
            return dataloader
        settings = dict(dataloader)
        if not settings.get("num_workers"):  # PyTorch refuses these without workers.
            settings.update(persistent_workers=False, prefetch_factor=None)
        if isinstance(settings["dataset"], dict):
            settings["dataset"] = _Uncopied(build_dataset(settings["dataset"]))
        loader = shielded(Runner.build_dataloader(settings, seed, diff_rank_seed))
        if loader.num_workers:
            loader.collate_fn = SharingCollate(loader.collate_fn)
        return loader

    def build_train_loop(self, loop: BaseLoop | dict[str, Any]) -> BaseLoop:
        if not isinstance(loop, dict):
            return super().build_train_loop(loop)
        if "type" not in loop:
            loop = dict(loop)
            loop["type"] = "EpochBasedTrainLoop" if loop.pop("by_epoch") else "IterBasedTrainLoop"
        reseed(self.seed, Purpose.SAMPLER, self.rank, 0)
        with on_all_ranks():
            built = super().build_train_loop(_with_replaced_type(loop))
        if isinstance(built, SafeLoop):
            self.accumulate = built.accumulate
        elif ConfigKey.ACCUMULATE.get(self.cfg) not in (None, 1):
            raise ConfigError(CANNOT_ACCUMULATE)
        loader = built.dataloader
        if isinstance(loader, DataLoader) and len(loader) == 0:
            raise dataset_too_small_error(loader)  # A scheduler would divide by its length.
        return built

    build_val_loop = on_all_ranks()(Runner.build_val_loop)
    build_test_loop = on_all_ranks()(Runner.build_test_loop)

    def build_optim_wrapper(self, optim_wrapper: OptimWrapper | dict[str, Any]) -> OptimWrapper:
        if isinstance(optim_wrapper, dict) and "AmpOptimWrapper" in str(optim_wrapper.get("type")):
            check_amp_device()
        if isinstance(optim_wrapper, dict):
            optimizer = optim_wrapper.get("optimizer")
            if isinstance(optimizer, dict):
                _check_optimizer_type(optimizer.get("type"))
                optim_wrapper = {**optim_wrapper, "optimizer": _with_replaced_type(optimizer)}
        is_stock = isinstance(optim_wrapper, dict) and is_stock_layer_decay(optim_wrapper)
        if is_stock and backbones_in(self.model):
            optim_wrapper = {**optim_wrapper, "constructor": StagedLayerDecay}
        return super().build_optim_wrapper(_with_replaced_type(optim_wrapper))

    def dump_config(self) -> None:
        """Copy the config into the work directory, once a training run is sure to start."""
        if self.start_plan is None or not is_main_process():
            return
        portable = self.cfg.copy()
        for key in ("resume", "restart", "launcher", "run_device"):  # Specific to this launch.
            portable.pop(key, None)
        text = portable.pretty_text
        target = self.config_copy
        for path in (Path(self.log_dir, target.name), target):
            with atomic_write(path) as file:
                file.write(text.encode())

    # Starting

    def train(self) -> nn.Module:
        with ExitStack() as locks, use_device(self.run_device):
            on_main_rank(lambda: self._lock_folders(locks))
            return self._train()

    def test(self) -> dict[str, Any]:
        with use_device(self.run_device):
            return super().test()

    def _lock_folders(self, locks: ExitStack) -> None:
        for folder in {Path(self.work_dir).resolve(), self.checkpoint_hook.folder(self).resolve()}:
            locks.enter_context(lock_folder(folder, "--work-dir"))
        check_overwrite(
            Path(self.work_dir, RECORD_NAME), json_matching(lambda run: "recipe" in run)
        )

    def _train(self) -> nn.Module:
        self.start_plan = on_main_rank(self._plan_start)
        self.resume_setting = self.start_plan.resume_from is not None
        seed = self.start_plan.seed
        if seed is not None:  # Restore it before the sampler is built from it.
            if self._seeding[0] not in (None, seed):
                self.logger.warning(f"A resumed run keeps its seed, {seed}, not the config's.")
            self.set_randomness(seed, *self._seeding[1:])
        options = ConfigKey.COMPILE_BACKBONE.get(self.cfg)
        if options:
            compile_backbones(self.bare_model, **({} if options is True else options))
        model = super().train()
        write_record(self, has_ended=True)
        return model

    def _plan_start(self) -> StartPlan:
        folder = self.checkpoint_hook.folder(self)
        restart = bool(ConfigKey.RESTART.get(self.cfg))
        resume = self.resume_setting
        if resume is True and is_fine_tuning(self.cfg):
            resume = "auto"
        start = plan_start(
            folder, resume, self.load_from, restart, self.logger, self._resume_optimizer
        )
        if start.to_set_aside:
            check_source_stays(self.cfg, start.to_set_aside)
        check_initial_weights(self.bare_model, start, self.load_from)
        self.preloaded = self.preloaded or start.checkpoint
        return replace(start, checkpoint=None)  # The other ranks read the file themselves.

    def initialise_weights(self) -> None:
        if self.resume_setting or self._is_loaded:
            return
        backbone = getattr(self.bare_model, "backbone", None)
        is_ours = hasattr(backbone, "has_loaded_weights")
        if backbone is not None and is_ours and loads_whole_model(self.bare_model, self.load_from):
            backbone.is_init = True
        with checked_pretrained_init():
            super().initialise_weights()

    def load_or_resume(self) -> None:
        if self.start_plan is None:
            if self.load_from and not self._is_loaded:
                self.resume_setting = False  # Otherwise EMAHook would load the non-EMA weights.
                self.load_checkpoint(self.load_from)
            return
        if self.initial_schedule is not None:
            return
        self.initial_schedule = to_plain(describe_schedule(self))
        if self.start_plan.resume_from:
            self.resume(
                self.start_plan.resume_from, self._resume_optimizer, self._resume_schedulers
            )
        else:
            if not self._is_loaded:
                self._load_source_checkpoint()
            check_nothing_random_is_frozen(self.bare_model)
            self.frozen_statistics.choose(self)
        files = self.start_plan.to_set_aside
        if files:
            barrier()  # Another rank may still be loading one of them.
            results = [Path(self.work_dir, name) for name in _RESULT_FILES]
            files = [*files, *filter(Path.exists, results)]
            on_main_rank(lambda: set_aside(files, f"before_{self.timestamp}"))
        for backbone in backbones_in(self.bare_model):
            self.trained_on |= backbone.trained_on
        self.trained_on |= on_main_rank(lambda: record_training_images(self))
        self.dump_config()
        self.run_record = begin_record(self, self._resumed_meta)
        write_record(self, has_ended=False)
        if is_main_process():
            write_tracking(self.cfg, Path(self.work_dir), Path(self.log_dir), self._tracking)
        log_summary(self, bool(self.resume_setting))

    # Loading

    def _read(self, source: CheckpointSource, map_location: MapLocation = "cpu") -> Checkpoint:
        preloaded = self.preloaded
        self.preloaded = None
        if preloaded and preloaded.name == source:
            return preloaded
        return Checkpoint.read(source, map_location)

    def _load_source_checkpoint(self) -> None:
        heads_from = ConfigKey.HEADS_FROM.get(self.cfg)
        if InitialWeights.parse(heads_from).is_starter:
            heads_from = None
            if not self.load_from:
                self._load_starter_heads()
        if self.load_from and heads_from:
            raise ConfigError("load_from and heads_from would both load the heads. Remove one.")
        source = self.load_from or heads_from
        if not source:
            return
        classes = class_names(self.train_dataloader.dataset) or []
        layers = ConfigKey.CLASS_LAYERS.get(self.cfg) or {}
        checkpoint = self._read(source)
        checkpoint, messages = transfer.adapt_checkpoint(
            checkpoint, self.bare_model, classes, layers, bool(heads_from)
        )
        for line in messages:
            self.logger.info(line)
        if heads_from:
            self._load_state(checkpoint, checkpoint.state)
        else:
            self.load_checkpoint(checkpoint, strict=False)

    def _load_starter_heads(self) -> None:
        if has_their_backbone(self.bare_model):
            heads = starter_heads(self.bare_model)
            self._load_state(heads, heads.state)
        else:
            self.logger.info(
                "The heads start at random: the starter heads need the backbone's starter weights."
            )

    def load_checkpoint(
        self,
        filename: CheckpointSource,
        map_location: MapLocation = "cpu",
        strict: bool = True,
        revise_keys: Sequence[tuple[str, str]] = (),
    ) -> dict[str, Any]:
        """Load a whole model's weights. Unless ``strict``, parts after the backbone may differ."""
        checkpoint = self._read(filename, map_location)
        revised = checkpoint.with_state(with_keys_revised(checkpoint.state, revise_keys))
        state = state_for_model(self.bare_model, revised, allow_new_heads=not strict)
        if strict:
            for loop in self.built_loops:
                check_same_classes(checkpoint, class_names(loop.dataloader.dataset))
        return self._load_state(checkpoint, state)

    def _load_state(self, checkpoint: Checkpoint, state: State) -> dict[str, Any]:
        contents = {**checkpoint.contents, "state_dict": state}
        self.call_hook("after_load_checkpoint", checkpoint=contents)
        self.bare_model.load_state_dict(contents["state_dict"], strict=False)
        self._is_loaded = True
        self.trained_on |= checkpoint.trained_on
        count, total = len(state), len(self.bare_model.state_dict())
        self.logger.info(f"Loaded {count} of the model's {total} tensors from {checkpoint.name}.")
        return contents

    def resume(
        self,
        filename: str,
        resume_optimizer: bool = True,
        resume_param_scheduler: bool = True,
        map_location: MapLocation = "cpu",
    ) -> None:
        """Continue from a checkpoint. Before ``train()``, this takes effect when that is called."""
        name = os.fspath(filename)
        if map_location not in ("cpu", "default"):
            self.preloaded = Checkpoint.read(name, map_location)
        if self.start_plan is None:  # train() has to see the seed before it builds the sampler.
            self.resume_setting = name
            self._resume_optimizer = resume_optimizer
            self._resume_schedulers = resume_param_scheduler
            return
        checkpoint = self._read(name)
        check_can_resume(checkpoint, resume_optimizer)
        self.load_checkpoint(checkpoint)
        self._resumed_meta = checkpoint.meta
        restore_position(self, checkpoint.meta, name)
        restore_message_hub(self, checkpoint.contents)
        restore_schedule(self, checkpoint, resume_optimizer, resume_param_scheduler)
        self.logger.info(f"Resumed from {name} after {self.epoch} epochs, {self.iter} iterations.")


class _Uncopied:
    """Carries a built dataset through mmengine's deep copy of the loader's settings."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __deepcopy__(self, memo: object) -> Dataset:
        return self.dataset
