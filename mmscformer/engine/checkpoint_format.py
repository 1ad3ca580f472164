"""Gathers a run's state as plain data. docs/internals.md defines the format."""

import logging
import os
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mmengine.logging import print_log
from mmengine.runner import Runner
from mmengine.runner.checkpoint import weights_to_cpu

from ..version import __version__
from ..weights.reading import FORMAT_VERSION
from ..weights.records import Meta
from ..weights.whole_model import arch_of
from .parts import bare_model, total_batch
from .schedule import scheduler_states

# What the message hub says of the current process, and must not inherit from an earlier one.
TRANSIENT_INFO = (
    "cfg",
    "config",
    "dataset_meta",
    "experiment_name",
    "last_ckpt",
    "loop_stage",
    "eta",
)


class _NotPlain(Exception):
    pass


def to_plain(value: object, where: str = "checkpoint") -> Any:
    """Copy ``value`` into CPU tensors and built-in types, leaving out entries with no such form."""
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
            if not callable(item):  # Functions come back when the config is built.
                message = f"{where}.{key}, a {type(item).__name__}, is not plain data: not saved."
                print_log(message, "current", logging.WARNING)
    return plain


def class_names(dataset: object) -> list[str] | None:
    meta: Any = getattr(dataset, "metainfo", {})  # mmdet's ConcatDataset may have a list.
    classes = (meta[0] if isinstance(meta, list) else meta).get("classes")
    if isinstance(classes, str):  # ('cat') without its comma
        return [classes]
    return None if classes is None else [str(name) for name in classes]


def pack(runner: Runner, meta: Meta, with_optimizer: bool, with_schedulers: bool) -> dict[str, Any]:
    """Gather a run's state. ``meta`` must hold the finished ``epoch`` and ``iter``."""
    dataset = runner.train_dataloader.dataset
    hub = runner.message_hub
    kept = hub.state_dict()["runtime_info"]
    info = {key: value for key, value in kept.items() if key not in TRANSIENT_INFO}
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
