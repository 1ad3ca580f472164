"""What a run was trained on and how, as plain data: in its checkpoints, and in run.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process

from ..backbones.contract import split_init_cfg
from ..paths import write_json
from ..weights.reading import meta_of, outline_checkpoint
from .checkpoint_format import arch_of, to_plain

RECORD_NAME = "run.json"
# Where the files are, and what changes speed or memory but not the result.
_NEUTRAL_KEYS = frozenset(
    "_scope_ ann_file backend_args data_prefix data_root init_cfg metainfo with_cp".split()  # noqa: SIM905
)


def is_ema_hook(hook_cfg: Mapping[str, Any]) -> bool:
    return "EMAHook" in str(hook_cfg.get("type"))


def recipe_of(cfg: Config) -> dict[str, Any]:
    """The parts of a config that decide a run's result, but for its batch and initial weights."""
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
    return json.loads(json.dumps(_without_neutral_keys(parts), default=str))


def _without_neutral_keys(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {str(k): _without_neutral_keys(v) for k, v in node.items() if k not in _NEUTRAL_KEYS}
    if isinstance(node, list | tuple):
        return [_without_neutral_keys(item) for item in node]
    return node


def run_of(meta: Mapping[str, Any]) -> dict[str, Any] | None:
    """The record in a checkpoint's ``meta``, with how far that checkpoint had got."""
    run = meta.get("run")
    if not isinstance(run, dict):
        return None
    return {**run, "finished": meta.get("iter") == run.get("iterations")}


def begin_record(runner: Any, resumed_meta: Mapping[str, Any] | None) -> dict[str, Any]:
    """Describe a run whose weights have just been loaded."""
    loaders = {"train": runner.train_loop, "val": runner.val_loop}
    record = {
        "arch": arch_of(runner.bare_model),
        "recipe": recipe_of(runner.cfg),
        "samples": {k: len(loop.dataloader.dataset) for k, loop in loaders.items() if loop},
        "total_batch": runner.total_batch,
        "accumulate": runner.accumulate,
        "iterations": runner.max_iters,
        "changed_on_resume": False,
    }
    if resumed_meta is None:
        return {**record, "initial_weights": _initial_weights(runner)}
    before = run_of(resumed_meta) or {"initial_weights": {"source": "not recorded", "run": None}}
    has_changed = any(before.get(key) != record[key] for key in ("recipe", "samples"))
    return {
        **record,
        "changed_on_resume": has_changed or before.get("changed_on_resume", False),
        "initial_weights": before.get("initial_weights"),
    }


def _initial_weights(runner: Any) -> dict[str, Any] | None:
    if runner._load_from:
        return {"source": f"load_from={runner._load_from}", "run": None}
    backbone = getattr(runner.bare_model, "backbone", None)
    if not getattr(backbone, "has_loaded_weights", False):
        return None
    pretrained, _ = split_init_cfg(getattr(backbone, "init_cfg", None))
    if pretrained is None:
        return {"source": "the whole model's init_cfg", "run": None}
    source = str(pretrained["checkpoint"])
    return {"source": source, "run": run_of(meta_of(outline_checkpoint(source)))}


def write_record(runner: Any, has_ended: bool) -> None:
    """Also called as a run starts, so that an earlier run's scores are not taken for its own."""
    if is_main_process():
        metrics = to_plain(getattr(runner.train_loop, "metrics", None) or {})
        metrics = {
            name: None if value != value else value for name, value in metrics.items()
        }  # NaN
        is_finished = has_ended and runner.iter >= runner.max_iters
        record = {**runner.run_record, "finished": is_finished, "metrics": metrics}
        write_json(Path(runner.work_dir, RECORD_NAME), record)
