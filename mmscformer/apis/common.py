"""What ``train`` and ``test`` do before they build a Runner."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import RUNNERS

from ..engine.config import ConfigSource, default_work_dir, load_config
from ..engine.datasets import data_paths, leaf_datasets, metric_configs
from ..engine.runner import MMSCFormerRunner
from ..errors import ConfigError, DataError
from ..fileio import PathLike
from ..tasks import task_of

_FROM_MMCV_1 = {
    "fp16": "For mixed precision, give --amp",
    "optimizer_config": "Use optim_wrapper",
    "lr_config": "Use param_scheduler",
    "runner": "Use train_cfg",
    "total_epochs": "Use train_cfg.max_epochs",
    "evaluation": "Use train_cfg.val_interval and val_evaluator",
    "checkpoint_config": "Use default_hooks.checkpoint",
    "log_config": "Use default_hooks.logger",
    "resume_from": "Give --resume FILE",
    "data": "Use train_dataloader and val_dataloader",
}


def job_config(
    config: ConfigSource,
    cfg_options: Mapping[str, Any] | None,
    data_root: PathLike | None,
    work_dir: PathLike | None,
    launcher: str | None,
    device: str | None = None,
) -> Config:
    cfg = load_config(config, cfg_options, data_root)
    cfg.setdefault("runner_type", MMSCFormerRunner.__name__)
    cfg.work_dir = str(Path(work_dir or default_work_dir(cfg)).expanduser())
    # Left to itself under torchrun, each process would train alone, into the same files.
    cfg.launcher = launcher or ("pytorch" if "TORCHELASTIC_RUN_ID" in os.environ else "none")
    if device is not None:
        if ":" in device and cfg.launcher != "none":
            raise ConfigError(
                f"Each process takes a GPU of its own, so --device cannot be {device}. Choose "
                "them with CUDA_VISIBLE_DEVICES."
            )
        cfg.run_device = device
    return cfg


def build_runner(cfg: Config) -> MMSCFormerRunner:
    runner = RUNNERS.build(cfg)
    for hook in task_of(cfg).hooks():
        runner.register_hook(hook)
    for key, successor in _FROM_MMCV_1.items():
        if cfg.get(key) is not None:
            runner.logger.warning(
                f"The config's `{key}` is mmcv 1's, and does nothing. {successor}."
            )
    return runner


def require_parts(cfg: Config, job: str, *parts: str) -> None:
    if missing := [part for part in ("model", *parts) if cfg.get(part) is None]:
        raise ConfigError(f"To {job}, {cfg.filename or 'the config'} needs {', '.join(missing)}.")


def check_data_exists(cfg: Config, splits: Sequence[str]) -> None:
    missing: dict[Path, None] = {}
    layouts: dict[str, None] = {}
    published = task_of(cfg).published_layouts
    for split in splits:
        for dataset in leaf_datasets(cfg.get(f"{split}_dataloader")):
            absent = [path for path in data_paths(dataset) if not path.exists()]
            missing.update(dict.fromkeys(path.absolute() for path in absent))
            for name in (dataset.get("type"), Path(dataset.get("ann_file") or "").name):
                if absent and name in published:
                    root = shlex.quote(dataset.get("data_root", ".").rstrip("/"))
                    layouts[published[name].format(root=root)] = None
        for metric in metric_configs(cfg.get(f"{split}_evaluator")):
            missing.update({p.absolute(): None for p in data_paths(metric) if not p.exists()})
    if missing:
        remedy = "If the data is elsewhere, give its folder with --data-root."
        raise DataError(
            "\n".join(
                ["The data is missing:", *(f"  {path}" for path in missing), *layouts, remedy]
            )
        )
