"""Config preparation, checks and Runner construction that ``train`` and ``test`` share."""

import os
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
from ..text import shell_command

_MMCV_1_KEY_HINTS = {
    "fp16": "For mixed precision, pass --amp",
    "optimizer_config": "Use optim_wrapper",
    "lr_config": "Use param_scheduler",
    "runner": "Use train_cfg",
    "total_epochs": "Use train_cfg.max_epochs",
    "evaluation": "Use train_cfg.val_interval and val_evaluator",
    "checkpoint_config": "Use default_hooks.checkpoint",
    "log_config": "Use default_hooks.logger",
    "resume_from": "Pass --resume FILE",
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
    # Without a launcher, torchrun's processes would each train alone and write to the same files.
    cfg.launcher = launcher or ("pytorch" if "TORCHELASTIC_RUN_ID" in os.environ else "none")
    if device is not None:
        if ":" in device and cfg.launcher != "none":
            raise ConfigError(
                f"Each process uses its own GPU, so --device cannot be {device}. Choose the "
                "GPUs with CUDA_VISIBLE_DEVICES."
            )
        cfg.run_device = device
    return cfg


def build_runner(cfg: Config) -> MMSCFormerRunner:
    runner = RUNNERS.build(cfg)
    for hook in task_of(cfg).hooks():
        runner.register_hook(hook)
    for key, hint in _MMCV_1_KEY_HINTS.items():
        if cfg.get(key) is not None:
            runner.logger.warning(f"The config's `{key}` is mmcv 1's, and does nothing. {hint}.")
    return runner


def require_parts(cfg: Config, job: str, *parts: str) -> None:
    missing = [part for part in ("model", *parts) if cfg.get(part) is None]
    if missing:
        raise ConfigError(f"To {job}, {cfg.filename or 'the config'} needs {', '.join(missing)}.")


def check_data_exists(cfg: Config, splits: Sequence[str]) -> None:
    """Raise DataError with the missing paths and, for a public dataset, its expected layout."""
    missing: list[Path] = []
    layouts: list[str] = []
    published = task_of(cfg).published_layouts
    for split in splits:
        for dataset in leaf_datasets(cfg.get(f"{split}_dataloader")):
            absent = [path for path in data_paths(dataset) if not path.exists()]
            missing += absent
            _refuse_parent_of_data(dataset.get("data_root"), absent)
            for name in (dataset.get("type"), Path(dataset.get("ann_file") or "").name):
                if absent and name in published:
                    root = shell_command([dataset.get("data_root", ".").rstrip("/")])
                    layouts.append(published[name].format(root=root))
        for metric in metric_configs(cfg.get(f"{split}_evaluator")):
            missing += [path for path in data_paths(metric) if not path.exists()]
    if missing:
        lines = [
            "The data is missing:",
            *(f"  {path.absolute()}" for path in missing),
            *layouts,
            "If the data is elsewhere, give its folder with --data-root.",
        ]
        raise DataError("\n".join(dict.fromkeys(lines)))  # Splits often repeat a path or layout.


def _refuse_parent_of_data(data_root: str | None, absent: list[Path]) -> None:
    """Raise DataError if all that is absent from ``data_root`` is in one of its folders."""
    root = Path(data_root or "")
    if not (data_root and absent and all(path.is_relative_to(root) for path in absent)):
        return
    for folder in sorted(root.glob("*/")):
        if all(os.access(folder / path.relative_to(root), os.F_OK) for path in absent):
            flag = shell_command(["--data-root", str(folder)])
            raise DataError(f"The data is not in {root}, but one folder down. Give {flag}")
