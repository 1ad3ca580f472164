"""Saves checkpoints atomically, and removes an old one only after the new one is on disk."""

import logging
import math
import os
import re
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import is_main_process
from mmengine.fileio import join_path
from mmengine.hooks import CheckpointHook
from mmengine.logging import print_log
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from mmengine.runner import save_checkpoint as save_through_backend
from mmengine.runner.checkpoint import weights_to_cpu

from ..checkpoint.loading import arch_of
from ..checkpoint.reading import FORMAT_VERSION
from ..checkpoint.records import Meta
from ..checkpoint.trained_on import TrainedOn
from ..checkpoint.writing import write_checkpoint
from ..errors import ConfigError
from ..fileio import PARTIAL_SUFFIX, atomic_write
from ..version import __version__
from .batches import Batch, is_between_updates
from .distributed import on_main_rank
from .divergence import check_weights
from .runner_utils import bare_model, total_batch
from .work_dir import LAST_CHECKPOINT_NAME, read_folder_metadata

# Message hub entries that describe the current process, and so are neither saved nor restored.
TRANSIENT_INFO = (
    "cfg",
    "config",
    "dataset_meta",
    "experiment_name",
    "last_ckpt",
    "loop_stage",
    "eta",
)
_WRITE_ERROR_HINT = (
    "Earlier checkpoints are untouched. Free some disk space, then continue with --resume."
)
STOPPED_NAME = "stopped_iter_{}.pth"


def scheduler_states(schedulers: Any) -> Any:
    """Return the states of a list of schedulers, or of a dict of lists, in the same structure."""
    if isinstance(schedulers, dict):
        return {name: scheduler_states(group) for name, group in schedulers.items()}
    return [scheduler.state_dict() for scheduler in schedulers or []]


class _NotPlain(Exception):
    pass


def to_plain(value: object, where: str = "checkpoint") -> Any:
    """Copy ``value`` into CPU tensors and built-in types, and drop entries that do not convert."""
    if isinstance(value, np.ndarray | np.generic):
        return to_plain(value.tolist(), where)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | set | deque | range):
        items = [to_plain(item, where) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if not isinstance(value, Mapping):
        raise _NotPlain
    plain = {}
    for key, item in value.items():
        try:
            plain[to_plain(key, where)] = to_plain(item, f"{where}.{key}")
        except _NotPlain:
            if not callable(item):  # Building the config recreates the functions.
                message = f"Not saving {where}.{key}: a {type(item).__name__} is not plain data."
                print_log(message, "current", logging.WARNING)
    return plain


def class_names(dataset: object) -> list[str] | None:
    meta: Any = getattr(dataset, "metainfo", {})  # mmdet's ConcatDataset may have a list.
    classes = (meta[0] if isinstance(meta, list) else meta).get("classes")
    if isinstance(classes, str):  # The user wrote ('cat') and meant ('cat',).
        return [classes]
    return None if classes is None else [str(name) for name in classes]


def build_checkpoint(
    runner: Runner, meta: Meta, with_optimizer: bool, with_schedulers: bool
) -> dict[str, Any]:
    """Return a run's checkpoint. ``meta`` must hold the completed ``epoch`` and ``iter`` counts."""
    dataset = runner.train_dataloader.dataset
    hub = runner.message_hub
    runtime_info = hub.state_dict()["runtime_info"]
    info = {key: value for key, value in runtime_info.items() if key not in TRANSIENT_INFO}
    checkpoint = {
        "meta": {
            "format_version": FORMAT_VERSION,
            "mmscformer_version": __version__,
            "arch": arch_of(bare_model(runner)),
            "classes": class_names(dataset),
            "dataset_meta": getattr(dataset, "metainfo", {}),
            "seed": runner.seed,
            "total_batch": total_batch(runner),
            "iters_per_epoch": len(runner.train_dataloader),
            "epoch_start_iter": getattr(runner.train_loop, "epoch_start_iter", None),
            "schedule": getattr(runner, "initial_schedule", None),
            "run": getattr(runner, "run_record", None),
            **getattr(runner, "trained_on", TrainedOn()).to_meta(),
            "experiment_name": runner.experiment_name,
            "time": time.strftime("%Y%m%d_%H%M%S"),
            "cfg": hub.get_info("cfg"),
            **meta,
        },
        "state_dict": weights_to_cpu(bare_model(runner).state_dict()),
        "message_hub": {
            "log_scalars": {},
            "runtime_info": info,
            "resumed_keys": dict.fromkeys(info, True),
        },
    }
    if with_optimizer:
        checkpoint["optimizer"] = runner.optim_wrapper.state_dict()
    if with_schedulers and runner.param_schedulers is not None:
        checkpoint["param_schedulers"] = scheduler_states(runner.param_schedulers)
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
    state = weights_to_cpu(checkpoint.pop("state_dict"))  # Keeps PyTorch's module versions.
    return {**to_plain(checkpoint), "state_dict": state}


def save_checkpoint(
    runner: Runner,
    out_dir: str | Path,
    filename: str,
    file_client_args: dict[str, Any] | None = None,
    save_optimizer: bool = True,
    save_param_scheduler: bool = True,
    meta: Meta | None = None,
    by_epoch: bool = True,
    backend_args: dict[str, Any] | None = None,
) -> None:
    """Replace ``Runner.save_checkpoint`` with an atomic save. Every rank must call it.

    mmengine does the writing to remote storage, which is therefore not atomic.
    """
    position: Meta = {"epoch": runner.epoch, "iter": runner.iter}
    if by_epoch:
        position["epoch"] += 1
    else:
        position["iter"] += 1
    position.update(meta or {})
    check_weights(bare_model(runner), position["iter"])

    def write() -> None:
        checkpoint = build_checkpoint(runner, position, save_optimizer, save_param_scheduler)
        if file_client_args or backend_args or "://" in str(out_dir):
            target = join_path(str(out_dir), filename, backend_args=backend_args)
            save_through_backend(checkpoint, target, file_client_args, backend_args)
        else:
            write_checkpoint(checkpoint, Path(out_dir, filename), _WRITE_ERROR_HINT)

    on_main_rank(write)


def _numbered_files(folder: Path, template: str) -> dict[int, Path]:
    """Return the files that match ``template``, keyed by their number in ascending order."""
    before, after = re.split(r"\{[^}]*\}", template)
    pattern = re.compile(rf"{re.escape(before)}(\d+){re.escape(after)}")
    matches = ((pattern.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """A drop-in CheckpointHook that saves atomically. It supports local folders only."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.args:
            raise ConfigError(f"The checkpoint hook has no option {', '.join(self.args)}.")
        if self.backend_args or self.file_client_args or "://" in str(self.out_dir):
            raise ConfigError(
                "Checkpoints can be replaced safely only in a local or mounted folder. Remove the "
                "checkpoint hook's backend_args, and copy the files to remote storage afterwards."
            )
        if not re.fullmatch(r"[^{}/]*\{[^}]*\}[^{}/]*\.pth", self.filename_tmpl):
            raise ConfigError(
                f"filename_tmpl must be like 'epoch_{{}}.pth', not {self.filename_tmpl!r}."
            )
        self._best: dict[str, tuple[float, list[Path]]] = {}
        self._is_due = False

    @property
    def best(self) -> dict[str, tuple[float, Path]]:
        """For each metric of ``save_best``, the best score so far and its checkpoint."""
        return {metric: (score, paths[-1]) for metric, (score, paths) in self._best.items()}

    def folder(self, runner: Runner) -> Path:
        work_dir = Path(runner.work_dir)
        if self.out_dir is None or Path(self.out_dir).absolute() == work_dir:
            return work_dir
        return Path(self.out_dir, work_dir.name).absolute()

    def before_train(self, runner: Runner) -> None:
        folder = self.folder(runner)
        runner.logger.info(f"Checkpoints will be saved to {folder}.")
        if is_main_process():
            folder.mkdir(parents=True, exist_ok=True)
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink(missing_ok=True)
        if self.save_best and runner.iter:  # A new run must not take over another's files.
            self._best = on_main_rank(lambda: _best_on_disk(folder))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Batch = None, outputs: object = None
    ) -> None:
        if self.by_epoch:
            return
        self._is_due |= self.every_n_train_iters(runner, self.interval, self.save_begin)
        self._is_due |= self.save_last and self.is_last_train_iter(runner)
        if self._is_due and not is_between_updates(runner.optim_wrapper):
            self._is_due = False
            self._save_numbered(runner, runner.epoch, runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        is_last = self.save_last and self.is_last_train_epoch(runner)
        if self.by_epoch and (
            is_last or self.every_n_epochs(runner, self.interval, self.save_begin)
        ):
            runner.logger.info(f"Saving checkpoint at {runner.epoch + 1} epochs")
            self._save_numbered(runner, runner.epoch + 1, runner.iter)

    def _save_numbered(self, runner: Runner, epoch: int, iteration: int) -> None:
        folder = self.folder(runner)
        step = epoch if self.by_epoch else iteration
        name = self.filename_tmpl.format(step)
        meta: Meta = {"epoch": epoch, "iter": iteration}
        _save(runner, folder / name, meta, self.save_optimizer, self.save_param_scheduler)
        self.last_ckpt = str(folder / name)
        runner.message_hub.update_info("last_ckpt", self.last_ckpt)
        if not is_main_process():
            return
        _write_last_checkpoint(runner, folder / name)
        if self.save_optimizer:
            _remove_stopped(folder, up_to=iteration)
        if self.max_keep_ckpts > 0:
            numbered = _numbered_files(folder, self.filename_tmpl)
            saved = [path for number, path in numbered.items() if number <= step]
            for path in saved[: -self.max_keep_ckpts]:
                path.unlink(missing_ok=True)

    def save_for_stop(self, runner: Runner) -> Path:
        """Save all that a resume needs, whatever the hook's settings. Call it between steps."""
        path = self.folder(runner) / STOPPED_NAME.format(runner.iter)
        pending = runner.train_loop.validation_pending
        _save(
            runner,
            path,
            {"epoch": runner.epoch, "iter": runner.iter, "validation_pending": pending},
        )
        if is_main_process():
            _write_last_checkpoint(runner, path)
            _remove_stopped(path.parent, up_to=runner.iter - 1)
        return path

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float | None]) -> None:
        if not (self.save_best and metrics) or runner.message_hub.get_info("max_iters") is None:
            return
        if "auto" in self.key_indicators:  # type: ignore[has-type]
            hints = dict(greater_keys=self.greater_keys, less_keys=self.less_keys)
            resolved = CheckpointHook(save_best=next(iter(metrics)), rule=self.rules[0], **hints)
            self.key_indicators = resolved.key_indicators
            self.is_better_than = resolved.is_better_than
        for key in self.key_indicators:
            if key not in metrics:
                raise ConfigError(
                    f"save_best is {key!r}, but the validation metrics are {', '.join(metrics)}. "
                    "Use one of those, and continue with --resume."
                )
            value = metrics[key]
            score = math.nan if value is None else float(value)
            if math.isnan(score):
                continue
            if key not in self._best or self.is_better_than[key](score, self._best[key][0]):
                self._replace_best(runner, key, score)

    def _replace_best(self, runner: Runner, key: str, score: float) -> None:
        step = runner.epoch if self.by_epoch else runner.iter
        name = f"best_{key}_{self.filename_tmpl.format(step)}".replace("/", "_")
        path = self.folder(runner) / name
        meta: Meta = {"epoch": runner.epoch, "iter": runner.iter}
        _save(runner, path, {**meta, "best": {"metric": key, "score": score}}, False, False)
        _, old_paths = self._best.get(key, (score, []))
        self._best[key] = score, [path]
        if len(self.key_indicators) == 1:  # The parent reads these paths for published_keys.
            self.best_ckpt_path = str(path)
        else:
            self.best_ckpt_path_dict[key] = str(path)
        if is_main_process():
            for old_path in set(old_paths) - {path}:
                old_path.unlink(missing_ok=True)
        runner.logger.info(f"{key} of {score:.4f} is the best so far: saved {name}.")


def checkpoint_hook_of(runner: Runner) -> SafeCheckpointHook:
    hooks = (hook for hook in runner.hooks if isinstance(hook, SafeCheckpointHook))
    return next(hooks, None) or SafeCheckpointHook()


def _save(
    runner: Runner, path: Path, meta: Meta, optimizer: bool = True, schedulers: bool = True
) -> None:
    save = type(runner).save_checkpoint
    if save is Runner.save_checkpoint:  # mmengine's is not atomic.
        save = save_checkpoint
    save(
        runner,
        path.parent,
        path.name,
        save_optimizer=optimizer,
        save_param_scheduler=schedulers,
        meta=meta,
    )


def _best_on_disk(folder: Path) -> dict[str, tuple[float, list[Path]]]:
    """Return each metric's latest best score and its files. A killed run can leave two files."""
    outlines = read_folder_metadata(folder, "best_*.pth")
    metas = {path: outline.meta for path, outline in outlines.items() if "best" in outline.meta}
    best: dict[str, tuple[float, list[Path]]] = {}
    for path in sorted(metas, key=lambda path: metas[path]["iter"]):
        metric, score = metas[path]["best"]["metric"], metas[path]["best"]["score"]
        _, older_paths = best.get(metric, (score, []))
        best[metric] = score, [*older_paths, path]
    return best


def _write_last_checkpoint(runner: Runner, path: Path) -> None:
    with suppress(OSError), atomic_write(Path(runner.work_dir, LAST_CHECKPOINT_NAME)) as file:
        file.write(bytes(path))


def _remove_stopped(folder: Path, up_to: int) -> None:
    for number, path in _numbered_files(folder, STOPPED_NAME).items():
        if number <= up_to:
            path.unlink(missing_ok=True)
