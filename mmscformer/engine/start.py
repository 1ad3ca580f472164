"""Decides where a training run starts, without harming what the work directory holds."""

from dataclasses import dataclass, field
from pathlib import Path

from mmengine.config import Config
from mmengine.logging import MMLogger
from torch import nn

from ..backbones import backbones_in
from ..backbones.contract import split_init_cfg
from ..errors import CheckpointError, ConfigError, some_of
from ..weights import Checkpoint
from ..weights.records import value_at
from ..weights.starter import STARTER, asks_for_starter, starter_file
from .checkpoint_folder import files_outside_history, newest_checkpoint, run_files


@dataclass(frozen=True)
class Start:
    resume_from: str | None = None
    seed: int | None = None  # The resumed run's.
    to_set_aside: list[Path] = field(default_factory=list)
    checkpoint: Checkpoint | None = None  # That of ``resume_from``.
    total_batch: int | None = None  # The resumed run's.


def _resuming(checkpoint: Checkpoint, to_set_aside: list[Path]) -> Start:
    meta = checkpoint.meta
    return Start(
        checkpoint.name, meta.get("seed"), to_set_aside, checkpoint, meta.get("total_batch")
    )


def loads_whole_model(model: nn.Module, load_from: str | None) -> bool:
    """Whether a file will replace all the weights, so that the backbone's own are not needed."""
    init_cfg = getattr(model, "init_cfg", None) or []
    entries = init_cfg if isinstance(init_cfg, list | tuple) else [init_cfg]
    return bool(load_from) or any("Pretrained" in str(entry.get("type")) for entry in entries)


def check_initial_weights(model: nn.Module, start: Start, load_from: str | None) -> None:
    """Refuse weights that do not exist or would be ignored, before the data takes its minutes."""
    is_replaced = loads_whole_model(model, load_from)
    for backbone in backbones_in(model):
        source = (split_init_cfg(backbone.init_cfg)[0] or {}).get("checkpoint")
        if start.checkpoint is not None:
            began_with = value_at(start.checkpoint.run, "initial_weights.source")
            if began_with == STARTER and source not in (None, STARTER):
                raise CheckpointError(
                    f"{start.resume_from} is of a run that began from the starter weights, so "
                    f"resuming it would ignore {source}. Choose another --work-dir for a new run."
                )
        elif asks_for_starter(source) and not (is_replaced or backbone.has_loaded_weights):
            starter_file(backbone.arch_record)


def check_can_resume(checkpoint: Checkpoint, with_optimizer: bool = True) -> None:
    if not (checkpoint.is_resumable if with_optimizer else checkpoint.has_position):
        raise CheckpointError(
            f"{checkpoint.name} holds weights only, without the optimiser and position that "
            "--resume needs. "
            "To start a new run from it, use --cfg-options load_from=FILE for the whole model, "
            "or --pretrained FILE for the backbone."
        )


def fine_tunes(cfg: Config) -> bool:
    """Whether ``load_from`` is the config file's own, and not a file that a tool is resuming."""
    if not (cfg.get("load_from") and cfg.filename and Path(cfg.filename).is_file()):
        return False
    written = Config.fromfile(cfg.filename)
    return written.get("load_from") == cfg.load_from and not written.get("resume")


def plan_start(
    folder: Path,
    resume: bool | str,
    load_from: str | None,
    restart: bool,
    logger: MMLogger,
    with_optimizer: bool = True,
) -> Start:
    """Choose the checkpoint to resume, if any, and the files that stand in the run's way.

    Args:
        folder: Where the run saves.
        resume: False; 'auto' for the folder's newest checkpoint; a file; or True, which is 'auto'
            unless ``load_from`` is in the folder or the folder holds no run.
        load_from: The config's ``load_from``.
        restart: Whether files in the way may be moved.
        logger: Told what was chosen.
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
        if newest := newest_checkpoint(folder):
            return _resuming(newest, [])
        logger.warning(f"There is no checkpoint to resume in {folder}. Starting from iteration 0.")
        return Start()

    if resume:
        named = Checkpoint.read(str(resume))
        check_can_resume(named, with_optimizer)
        in_the_way = files_outside_history(folder, named.meta)
        start = _resuming(named, in_the_way)
        problem = f"checkpoints that are later than {resume} or of another run"
    else:
        start = Start(to_set_aside=run_files(folder))
        problem = "checkpoints"
    if start.to_set_aside and not restart:
        raise CheckpointError(
            f"{folder} already holds {problem}: {some_of(path.name for path in start.to_set_aside)}"
            ". Continue from the newest with a plain --resume, choose another --work-dir, or add "
            "--restart to move them into a subfolder."
        )
    return start
