"""Records a run's data and settings, as plain data for its checkpoints and run.json."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.runner import Runner

from ..checkpoint.initial_weights import InitialWeights
from ..checkpoint.loading import arch_of
from ..checkpoint.reading import run_of
from ..checkpoint.records import InitialWeightsRecord, Meta, RunRecord
from ..checkpoint.trained_on import TrainedOn
from ..data.fingerprints import identify_set, record_images
from ..data.source import PATH_KEYS
from ..data.validation import CheckedDataset
from ..fileio import write_json
from .checkpointing import to_plain
from .config_keys import ConfigKey
from .datasets import image_paths, is_dataset_of, leaf_datasets
from .distributed import on_main_rank

RECORD_NAME = "run.json"
START_NAME = "start.json"  # In each log folder. It holds the iteration at which that log begins.
# Keys left out of the recipe: file locations, and settings that affect only speed or memory.
_IGNORED_KEYS = (
    *PATH_KEYS,
    "data_root",
    "backend_args",
    "_scope_",
    "init_cfg",
    "metainfo",
    "with_cp",
)


def is_ema_hook(hook_cfg: Mapping[str, Any]) -> bool:
    return "EMAHook" in str(hook_cfg.get("type"))


def recipe_of(cfg: Config) -> dict[str, Any]:
    """Return the parts of a config that affect the result, except the batch and initial weights."""
    training, validation = (cfg.get(f"{split}_dataloader") or {} for split in ("train", "val"))
    lengths = {key: (cfg.get("train_cfg") or {}).get(key) for key in ("max_epochs", "max_iters")}
    parts = {
        "model": cfg.get("model"),
        "data": {
            "train": training.get("dataset"),
            "sampler": training.get("sampler"),
            "batch_sampler": training.get("batch_sampler"),
            "val": validation.get("dataset"),
        },
        "schedule": {
            **lengths,
            **{key: cfg.get(key) for key in ("optim_wrapper", "param_scheduler")},
            "ema": [hook for hook in cfg.get("custom_hooks") or [] if is_ema_hook(hook)],
        },
    }
    return json.loads(json.dumps(_without_ignored_keys(parts), default=str))


def _without_ignored_keys(node: object) -> object:
    if isinstance(node, Mapping):
        return {str(k): _without_ignored_keys(v) for k, v in node.items() if k not in _IGNORED_KEYS}
    if isinstance(node, list | tuple):
        return [_without_ignored_keys(item) for item in node]
    return node


def begin_record(runner: Runner, resumed_meta: Meta | None) -> RunRecord:
    """Describe a run whose weights have just been loaded."""
    loaders = {"train": runner.train_loop, "val": runner.val_loop}
    record: RunRecord = {
        "arch": arch_of(runner.bare_model),
        "recipe": recipe_of(runner.cfg),
        "samples": {k: len(loop.dataloader.dataset) for k, loop in loaders.items() if loop},
        "data_digest": on_main_rank(lambda: _digest(runner.train_dataloader.dataset)),
        "total_batch": runner.total_batch,
        "accumulate": runner.accumulate,
        "frozen_statistics": bool(runner.frozen_statistics.names),
        "is_unfrozen": runner.is_unfrozen,
        "iterations": runner.max_iters,
        "changed_on_resume": False,
    }
    if resumed_meta is None:
        return {**record, "initial_weights": _initial_weights(runner)}
    before = run_of(resumed_meta) or RunRecord(
        initial_weights={"source": "not recorded", "run": None}
    )
    has_changed = any(before.get(key) != record.get(key) for key in ("recipe", "samples"))
    now = record["samples"]["train"]
    then = before.get("samples", {}).get("train", now)
    if then != now or before.get("data_digest") not in (None, record["data_digest"]):
        has_changed = True
        runner.logger.warning(
            f"The training data has changed since the checkpoint ({then:,} samples then, {now:,} "
            "now), so this is no longer the same run. If that is a mistake, stop and restore it."
        )
    return {
        **record,
        "changed_on_resume": has_changed or before.get("changed_on_resume", False),
        "initial_weights": before.get("initial_weights"),
    }


def _digest(dataset: object) -> str:
    """Hash a dataset's annotation files and its ``files_digest``, regardless of their location."""
    children = getattr(dataset, "datasets", None) or [getattr(dataset, "dataset", None)]
    parts = [_digest(child) for child in children if child is not None]
    digest = hashlib.sha256(repr([*parts, getattr(dataset, "files_digest", "")]).encode())
    with suppress(OSError, TypeError), Path(getattr(dataset, "ann_file", "")).open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:16]


def record_training_images(runner: Runner) -> TrainedOn:
    """Identify the run's training images, so that no later score counts them.

    Pre-training is not recorded: its million images would outweigh every model made from it.
    """
    if ConfigKey.PRETRAINING.get(runner.cfg) or not _reads_our_datasets(runner.cfg, "train"):
        return TrainedOn()
    record = record_images(image_paths(runner.train_dataloader.dataset))
    if runner.val_loop is None or not _reads_our_datasets(runner.cfg, "val"):
        return record
    return replace(record, validation=identify_set(image_paths(runner.val_dataloader.dataset)))


def _reads_our_datasets(cfg: Config, split: str) -> bool:
    configs = list(leaf_datasets(cfg.get(f"{split}_dataloader")))
    scope = cfg.get("default_scope")
    return bool(configs) and all(is_dataset_of(CheckedDataset, c, scope) for c in configs)


def _initial_weights(runner: Runner) -> InitialWeightsRecord | None:
    for key, source in (
        ("load_from", runner.load_from),
        ("heads_from", ConfigKey.HEADS_FROM.get(runner.cfg)),
    ):
        if source and not InitialWeights.parse(source).is_starter:
            return {"source": f"{key}={source}", "run": None}
    backbone = getattr(runner.bare_model, "backbone", None)
    if not getattr(backbone, "has_loaded_weights", False):
        return None
    whole: InitialWeightsRecord = {"source": "the whole model's init_cfg", "run": None}
    return getattr(backbone, "initial_weights", None) or whole


def write_record(runner: Runner, has_ended: bool) -> None:
    """Write run.json. This also happens at the start, to clear a previous run's scores."""
    if is_main_process():
        metrics = to_plain(getattr(runner.train_loop, "metrics", None) or {})
        metrics = {k: None if v != v else v for k, v in metrics.items()}  # JSON has no NaN.
        is_finished = has_ended and runner.iter >= runner.max_iters
        record = {**runner.run_record, "finished": is_finished, "metrics": metrics}
        write_json(Path(runner.work_dir, RECORD_NAME), record)
        if not has_ended:
            write_json(Path(runner.log_dir, START_NAME), {"iter": runner.iter})
