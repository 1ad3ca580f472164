"""Decides where a training run starts, and restores its state from a checkpoint."""

import copy
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import EpochBasedTrainLoop, Runner
from torch import nn

from ..backbones.arguments import split_init_cfg
from ..backbones.registered import backbones_in
from ..checkpoint.initial_weights import InitialWeights
from ..checkpoint.reading import Checkpoint
from ..checkpoint.records import Meta, value_at
from ..checkpoint.starter import STARTER
from ..errors import CheckpointError, ConfigError
from ..text import format_list
from .checkpointing import TRANSIENT_INFO, scheduler_states
from .config_keys import ConfigKey
from .runner_utils import set_position, total_batch
from .work_dir import conflicting_files, newest_checkpoint, run_files

_FINE_TUNE_HINT = "To start a new run from its weights, use --cfg-options load_from=FILE."


@dataclass(frozen=True)
class StartPlan:
    """How a run starts. Every field but ``to_set_aside`` is None unless the run resumes."""

    resume_from: str | None = None
    seed: int | None = None
    to_set_aside: list[Path] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    total_batch: int | None = None


def _resume_plan(checkpoint: Checkpoint, to_set_aside: list[Path]) -> StartPlan:
    meta = checkpoint.meta
    return StartPlan(
        checkpoint.name, meta.get("seed"), to_set_aside, checkpoint, meta.get("total_batch")
    )


def loads_whole_model(model: nn.Module, load_from: str | None) -> bool:
    """Return whether a file will replace all weights, which makes the backbone's unnecessary."""
    init_cfg = getattr(model, "init_cfg", None) or []
    entries = init_cfg if isinstance(init_cfg, list | tuple) else [init_cfg]
    return bool(load_from) or any("Pretrained" in str(entry.get("type")) for entry in entries)


def check_initial_weights(model: nn.Module, start: StartPlan, load_from: str | None) -> None:
    """Reject initial weights that are missing or would be ignored, before the slow data loading."""
    is_replaced = loads_whole_model(model, load_from)
    for backbone in backbones_in(model):
        pretrained = split_init_cfg(backbone.init_cfg)[0] or {}
        weights = InitialWeights.parse(pretrained.get("checkpoint"))
        if start.checkpoint is not None:
            began_with = value_at(start.checkpoint.run, "initial_weights.source")
            if began_with == STARTER and not (weights.is_random or weights.is_starter):
                raise CheckpointError(
                    f"{start.resume_from} is from a run that began with the starter weights, so "
                    f"resuming it would ignore {weights}. Choose another --work-dir for a new run."
                )
        elif weights.is_starter and not (is_replaced or backbone.has_loaded_weights):
            weights.file(backbone.arch_record)  # Raises if this variant has none.


def check_can_resume(checkpoint: Checkpoint, with_optimizer: bool = True) -> None:
    if not (checkpoint.is_resumable if with_optimizer else checkpoint.has_progress):
        raise CheckpointError(
            f"{checkpoint.name} holds weights only, without the optimiser state and iteration "
            "that --resume needs. To start a new run from it, use --cfg-options load_from=FILE "
            "for the whole model, or --pretrained FILE for the backbone."
        )


def is_fine_tuning(cfg: Config) -> bool:
    """Return whether the config file sets ``load_from`` itself, rather than a tool that resumes."""
    if not (cfg.get("load_from") and cfg.filename and Path(cfg.filename).is_file()):
        return False
    written = Config.fromfile(cfg.filename)
    return written.get("load_from") == cfg.load_from and not written.get("resume")


def check_source_stays(cfg: Config, moved: list[Path]) -> None:
    """Refuse to move the checkpoint that the config file itself starts from."""
    sources = ConfigKey.HEADS_FROM.get(cfg), cfg.load_from if is_fine_tuning(cfg) else None
    for source in filter(None, sources):
        if Path(source).resolve() in map(Path.resolve, moved):
            raise CheckpointError(
                f"The config starts from {source}, which --restart would move and the new run "
                "could replace. Copy it to another folder and name the copy in the config, or "
                "choose another --work-dir."
            )


def plan_start(
    folder: Path,
    resume: bool | str,
    load_from: str | None,
    restart: bool,
    logger: MMLogger,
    with_optimizer: bool = True,
) -> StartPlan:
    """Choose the checkpoint to resume, if any, and the existing files that conflict with the run.

    Args:
        folder: Where the run saves.
        resume: False; 'auto' for the folder's newest checkpoint; a file; or True, which is 'auto'
            unless ``load_from`` is in the folder or the folder holds no run.
        load_from: The config's ``load_from``.
        restart: Whether conflicting files may be moved into a subfolder.
        logger: Receives warnings about the choice.
        with_optimizer: Whether a file to resume must hold the optimiser's state.
    """
    # mmdet's tool passes a file to resume as load_from; mmseg's leaves the config's value there.
    if resume is True and load_from:
        if Path(load_from).absolute().parent == folder or not run_files(folder):
            resume = load_from
        else:
            logger.warning(f"Resuming the run in {folder}, and not from load_from={load_from}.")
    if resume in (True, "auto"):
        if restart:
            raise ConfigError("--resume continues this run and --restart ends it. Choose one.")
        newest = newest_checkpoint(folder)
        if newest:
            return _resume_plan(newest, [])
        logger.warning(f"There is no checkpoint to resume in {folder}. Starting from iteration 0.")
        return StartPlan()

    if resume:
        named = Checkpoint.read(str(resume))
        check_can_resume(named, with_optimizer)
        start = _resume_plan(named, conflicting_files(folder, named.meta))
        problem = f"checkpoints that are later than {resume} or from another run"
    else:
        start = StartPlan(to_set_aside=run_files(folder))
        problem = "checkpoints"
    if start.to_set_aside and not restart:
        names = format_list(path.name for path in start.to_set_aside)
        raise CheckpointError(
            f"{folder} already holds {problem}: {names}. Continue from the newest with a plain "
            "--resume, choose another --work-dir, or add --restart to move them into a subfolder."
        )
    return start


def restore_position(runner: Runner, meta: Meta, name: str) -> None:
    """Move the loop to the checkpoint's step. The total batch and epoch length must match."""
    loop = runner.train_loop
    if meta.get("total_batch") not in (None, total_batch(runner)):
        raise CheckpointError(
            f"{name} was trained at a total batch of {meta['total_batch']}, but this run has "
            f"{total_batch(runner)}, so the schedule would no longer fit. Restore that total with "
            f"--accumulate, the batch size or the number of GPUs. {_FINE_TUNE_HINT}"
        )
    if isinstance(loop, EpochBasedTrainLoop):
        length = len(runner.train_dataloader)
        start = meta.get("epoch_start_iter")
        if start is not None:
            fits = meta["iters_per_epoch"] == length
        else:
            start = meta["epoch"] * length
            fits = start <= meta["iter"] <= start + length
        if not fits:
            raise CheckpointError(
                f"{name} is at iteration {meta['iter']} after {meta['epoch']} epochs, from a run "
                f"whose epochs were not {length} iterations long as they are now: the training "
                f"set or the total batch has changed. Restore it. {_FINE_TUNE_HINT}"
            )
        loop.epoch_start_iter = start
        is_finished = meta["epoch"] >= loop.max_epochs
    else:
        is_finished = meta["iter"] >= loop.max_iters
    set_position(loop, meta["epoch"], meta["iter"])
    loop.is_restored = True
    if is_finished:
        runner.logger.warning(f"{name} is at the end of the schedule: nothing is left to train.")
    is_pending = is_finished or meta.get("validation_pending", False)
    loop.validation_pending = is_pending and runner.val_loop is not None


def restore_message_hub(runner: Runner, checkpoint: dict[str, Any]) -> None:
    for key, value in checkpoint.get("message_hub", {}).get("runtime_info", {}).items():
        if key not in TRANSIENT_INFO:
            runner.message_hub.update_info(key, value)


def _flatten(groups: Any) -> list[Any]:
    if isinstance(groups, dict):
        return [item for group in groups.values() for item in group]
    return list(groups or [])


def _wrappers(wrapper: OptimWrapper) -> list[OptimWrapper]:
    return list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]


def _param_groups(wrapper: OptimWrapper) -> list[dict[str, Any]]:
    return [group for inner in _wrappers(wrapper) for group in inner.param_groups]


def describe_schedule(runner: Runner) -> dict[str, Any]:
    """Return the optimiser's settings and the schedulers' states. Call it before the first step."""
    settings = ("lr", "weight_decay", "momentum", "betas", "eps")
    wrappers = _wrappers(runner.optim_wrapper)
    names = [type(wrapper.optimizer).__name__ for wrapper in wrappers]
    return {
        # MergedAdamW has AdamW's state, so each resumes the other's run.
        "optimizers": ["AdamW" if name == "MergedAdamW" else name for name in names],
        "groups": [
            {name: group[name] for name in settings if name in group}
            for group in _param_groups(runner.optim_wrapper)
        ],
        "schedulers": copy.deepcopy(scheduler_states(runner.param_schedulers)),
    }


def restore_schedule(
    runner: Runner, checkpoint: Checkpoint, with_optimizer: bool, with_schedulers: bool
) -> None:
    """Load the optimiser's state, and advance the schedulers to the loop's current step.

    A part whose ``with_`` flag is False keeps its initial state.
    """
    configured = [
        {key: value for key, value in group.items() if key != "params"}
        for group in _param_groups(runner.optim_wrapper)
    ]
    if with_optimizer:
        _load_optimizer(runner, checkpoint)
    schedulers = _flatten(runner.param_schedulers)
    states = _flatten(checkpoint.contents.get("param_schedulers"))
    is_changed = checkpoint.meta.get("schedule") not in (None, runner.initial_schedule)
    if with_optimizer and with_schedulers and not is_changed and len(states) == len(schedulers):
        for scheduler, state in zip(schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        return
    if is_changed:
        runner.logger.warning(
            "The config's optimiser settings or schedule differ from the checkpoint's. "
            "From here on the run follows the config."
        )
    for group, settings in zip(_param_groups(runner.optim_wrapper), configured, strict=True):
        group.update(settings)
    if with_schedulers:
        _fast_forward(schedulers, runner.epoch, runner.iter, len(runner.train_dataloader))


def _load_optimizer(runner: Runner, checkpoint: Checkpoint) -> None:
    saved_types = (checkpoint.meta.get("schedule") or {}).get("optimizers")
    try:
        if saved_types and saved_types != runner.initial_schedule["optimizers"]:
            raise ValueError(f"it was saved by {', '.join(saved_types)}")
        runner.optim_wrapper.load_state_dict(checkpoint.contents["optimizer"])
    except (ValueError, KeyError) as error:
        raise CheckpointError(
            f"The optimiser state in {checkpoint.name} does not fit the config's ({error}). "
            "Restore the config's optim_wrapper and frozen_stages, or start a new run from these "
            "weights with --cfg-options load_from=FILE."
        ) from error


def _fast_forward(schedulers: list[Any], epochs: int, iters: int, iters_per_epoch: int) -> None:
    """Step the schedulers in the loop's order, as each scales the previous one's result."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `scheduler.step")
        for done in range(1, iters + 1):
            ends_epoch = done % iters_per_epoch == 0 and done // iters_per_epoch <= epochs
            for scheduler in schedulers:
                if not scheduler.by_epoch:
                    scheduler.step()
            for scheduler in schedulers:
                if scheduler.by_epoch and ends_epoch:
                    scheduler.step()
