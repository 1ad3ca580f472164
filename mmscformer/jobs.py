"""Training and testing: what the ``train`` and ``test`` commands call."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import RUNNERS

from .data.classes import check_head_sizes
from .deploy.fusing_hook import FuseHook
from .drawing_hook import DrawPredictionsHook
from .engine import MMSCFormerRunner
from .engine.config import ConfigSource, default_work_dir, load_config
from .engine.datasets import (
    configured_classes,
    data_paths,
    dataset_class,
    leaf_datasets,
    metric_configs,
)
from .engine.run_record import is_ema_hook
from .engine.runner import check_amp_device
from .errors import ConfigError, DataError
from .paths import PathLike, write_json
from .tasks import task_of
from .weights.sources import fetch
from .weights.state import some_of


def train(
    config: ConfigSource,
    *,
    work_dir: PathLike | None = None,
    data_root: PathLike | None = None,
    pretrained: PathLike | None = None,
    resume: bool | PathLike = False,
    restart: bool = False,
    accumulate: int | str | None = None,
    amp: bool = False,
    compile: bool = False,
    auto_scale_lr: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str | None = None,
) -> MMSCFormerRunner:
    """Train a config, and return its Runner.

    The last validation's metrics are in ``runner.train_loop.metrics``, and the last checkpoint's
    path in ``runner.checkpoint_hook.last_ckpt``.

    Args:
        config: A path, a bundled config's name, or a Config.
        work_dir: For logs and checkpoints. By default the config's, or work_dirs/<its name>.
        data_root: Replaces the config's data folder in every loader and evaluator.
        pretrained: Weights for the backbone: a path, a URL or hf://owner/repo/file.
        resume: True continues from the work directory's newest checkpoint; a path, from that one.
        restart: Start afresh, moving the work directory's checkpoints into a subfolder.
        accumulate: Batches in each update, or 'auto' for the recipe's total batch.
        amp: Mixed precision. Needs a GPU.
        compile: Pass the backbone's blocks through ``torch.compile``.
        auto_scale_lr: Scale the learning rate by the total batch over the recipe's.
        cfg_options: Values by dotted key. A new key needs a leading ``+``.
        launcher: none, pytorch, slurm or mpi. By default pytorch under torchrun, else none.

    Raises:
        UserError: The config, data or weights are wrong, or the run diverged.
        TrainingStopped: SIGTERM or Ctrl-C ended the run, after saving it.
    """
    if amp:
        check_amp_device()
        config = load_config(config)
        _enable_amp(config)  # First, so that the options may set the wrapper's arguments.
    cfg = _prepare(config, cfg_options, data_root, work_dir, launcher)
    _require_parts(cfg, "train", "train_dataloader", "train_cfg", "optim_wrapper")
    if resume:
        cfg.resume = "auto" if resume is True else os.fspath(resume)
    if restart:
        cfg.restart = True
    if compile:
        cfg.compile_backbone = cfg.get("compile_backbone") or True
    if accumulate is not None:
        cfg.accumulate = accumulate
    if pretrained is not None:
        _set_pretrained(cfg, os.fspath(pretrained))
    if auto_scale_lr:
        if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
            raise ConfigError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config.")
        cfg.auto_scale_lr.enable = True
    _check_data_exists(cfg, ("train", "val"))
    task_of(cfg).settle_classes(cfg, None)
    _check_classes(cfg)
    runner = RUNNERS.build(cfg)
    runner.train()
    return runner


def test(
    config: ConfigSource,
    checkpoint: PathLike,
    *,
    work_dir: PathLike | None = None,
    data_root: PathLike | None = None,
    out: PathLike | None = None,
    show_dir: PathLike | None = None,
    tta: bool = False,
    fuse: bool = True,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str | None = None,
) -> dict[str, float | None]:
    """Score a checkpoint on the config's test data, and return the metrics (None if undefined).

    Args:
        config: A path, a bundled config's name, or a Config.
        checkpoint: A path, a URL or hf://owner/repo/file.
        work_dir: For the log. By default the config's, or work_dirs/<its name>.
        data_root: Replaces the config's data folder in every loader and evaluator.
        out: A file for the metrics, as flat JSON.
        show_dir: A folder for a picture of each prediction.
        tta: Use test-time augmentation.
        fuse: Run the backbone in its faster form for inference.
        cfg_options: Values by dotted key. A new key needs a leading ``+``.
        launcher: none, pytorch, slurm or mpi. By default pytorch under torchrun, else none.

    Raises:
        UserError: The config or data are wrong, or the checkpoint does not fit them.
    """
    cfg = _prepare(config, cfg_options, data_root, work_dir, launcher)
    _require_parts(cfg, "test", "test_dataloader", "test_cfg", "test_evaluator")
    _check_data_exists(cfg, ("test",))
    fetch(checkpoint)
    task_of(cfg).settle_classes(cfg, checkpoint)
    if out is not None:
        _prepare_json_output(Path(out))
    cfg.load_from, cfg.resume = os.fspath(checkpoint), False
    if tta:
        task_of(cfg).enable_tta(cfg)
    # The averaged weights load directly. The hook would swap parameters that fusion replaces.
    cfg.custom_hooks = [hook for hook in cfg.get("custom_hooks") or [] if not is_ema_hook(hook)]
    hooks = [*([FuseHook()] if fuse else []), *_drawing_hooks(cfg, show_dir)]
    runner = RUNNERS.build(cfg)
    for hook in hooks:
        runner.register_hook(hook)
    metrics = {
        # Through text, or a float32 93.47 would become 93.47000122070312.
        name: float(str(value)) if math.isfinite(value) else None
        for name, value in runner.test().items()
        if isinstance(value, Real)
    }
    if out is not None and is_main_process():
        write_json(Path(out), metrics)
    return metrics


test.__test__ = False  # type: ignore[attr-defined]  # For pytest, where a user imports it.


def _drawing_hooks(cfg: Config, show_dir: PathLike | None) -> list[Hook]:
    if show_dir is None:
        return []
    task = task_of(cfg)
    if task.draw_sample:
        return [DrawPredictionsHook(Path(show_dir), task.draw_sample)]
    if task.draw_from_metric is None:
        raise ConfigError("--show-dir draws for mmdet, mmseg and mmpretrain configs only.")
    task.draw_from_metric(cfg, Path(show_dir))
    return []


def _prepare(
    config: ConfigSource,
    cfg_options: Mapping[str, Any] | None,
    data_root: PathLike | None,
    work_dir: PathLike | None,
    launcher: str | None,
) -> Config:
    cfg = load_config(config, cfg_options, data_root)
    cfg.setdefault("runner_type", MMSCFormerRunner.__name__)
    cfg.work_dir = str(Path(work_dir or default_work_dir(cfg)).expanduser())
    # Left to itself under torchrun, each process would train alone, into the same files.
    cfg.launcher = launcher or ("pytorch" if "TORCHELASTIC_RUN_ID" in os.environ else "none")
    return cfg


def _require_parts(cfg: Config, job: str, *parts: str) -> None:
    if missing := [part for part in ("model", *parts) if cfg.get(part) is None]:
        raise ConfigError(f"To {job}, {cfg.filename or 'the config'} needs {', '.join(missing)}.")


def _set_pretrained(cfg: Config, source: str) -> None:
    if cfg.get("load_from"):
        raise ConfigError(
            f"load_from={cfg.load_from} would replace the weights from --pretrained. "
            "Leave one out; --cfg-options load_from=None removes the config's."
        )
    if "backbone" not in cfg.model:
        raise ConfigError("--pretrained sets model.backbone.init_cfg, which this model lacks.")
    cfg.model.backbone.init_cfg = dict(type="Pretrained", checkpoint=source)


def _enable_amp(cfg: Config) -> None:
    _require_parts(cfg, "train", "optim_wrapper")
    kind = cfg.optim_wrapper.get("type", "OptimWrapper")
    if kind not in ("OptimWrapper", "AmpOptimWrapper"):
        raise ConfigError(f"--amp would replace the config's {kind}. Set up its precision there.")
    cfg.optim_wrapper.type = "AmpOptimWrapper"


def _prepare_json_output(out: Path) -> None:
    """Fail now, not after the evaluation, and never write over a checkpoint or a config."""
    if out.is_dir() or out.suffix in (".pth", ".safetensors", ".pkl", ".pickle", ".py"):
        raise ConfigError(f"--out takes a file for the metrics as JSON, not {out}.")
    out.parent.mkdir(parents=True, exist_ok=True)


def _check_data_exists(cfg: Config, splits: Sequence[str]) -> None:
    missing: dict[Path, None] = {}
    layouts: dict[str, None] = {}
    published = task_of(cfg).published_layouts
    for split in splits:
        for dataset in leaf_datasets(cfg.get(f"{split}_dataloader")):
            absent = [path for path in data_paths(dataset) if not path.exists()]
            missing.update(dict.fromkeys(path.absolute() for path in absent))
            for name in (dataset.get("type"), Path(dataset.get("ann_file") or "").name):
                if absent and name in published:
                    layouts[
                        published[name].format(root=dataset.get("data_root", ".").rstrip("/"))
                    ] = None
        for metric in metric_configs(cfg.get(f"{split}_evaluator")):
            missing.update({p.absolute(): None for p in data_paths(metric) if not p.exists()})
    if missing:
        remedy = "If the data is elsewhere, give its folder with --data-root."
        raise DataError(
            "\n".join(
                ["The data is missing:", *(f"  {path}" for path in missing), *layouts, remedy]
            )
        )


def _check_classes(cfg: Config) -> None:
    """Both splits must have the same classes, and the heads one output for each."""
    named = [
        classes
        for split in ("train", "val")
        for dataset in leaf_datasets(cfg.get(f"{split}_dataloader"))
        if hasattr(dataset_class(dataset, cfg.get("default_scope")), "survey")
        and (classes := configured_classes(dataset, cfg.get("default_scope")))
    ]
    for classes in named:
        if classes != named[0]:
            raise ConfigError(
                f"The data sets have different classes: {some_of(named[0], 5)} against "
                f"{some_of(classes, 5)}. Give them all the same metainfo."
            )
        check_head_sizes(cfg.model, classes)
