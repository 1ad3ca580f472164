"""The ``train`` command: trains the model of a config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..checkpoint.initial_weights import InitialWeights
from ..checkpoint.records import value_at
from ..data.classes import check_head_sizes
from ..data.tree import listing_once
from ..data.validation import CheckedDataset
from ..device import device_type, use_device
from ..engine.config import ConfigSource, load_config
from ..engine.config_keys import ConfigKey
from ..engine.datasets import configured_classes, is_dataset_of, leaf_datasets
from ..engine.freezing import unfreeze_backbone
from ..engine.runner import MMSCFormerRunner, check_amp_device
from ..engine.work_dir import resumed_checkpoint
from ..errors import ConfigError, UserError
from ..extras import require
from ..fileio import PathLike, expands_home
from ..optim import cpu_has_bfloat16
from ..tasks import task_of
from ..text import format_list
from .common import build_runner, check_data_exists, job_config, require_parts
from .report import report
from .swap.baseline import baseline_work_dir, use_baseline


@expands_home
@listing_once()
def train(
    config: ConfigSource,
    *,
    work_dir: PathLike | None = None,
    data_root: PathLike | None = None,
    backbone: str | None = None,
    pretrained: PathLike | bool | None = None,
    resume: bool | PathLike = False,
    restart: bool = False,
    accumulate: int | str | None = None,
    amp: bool = False,
    compile: bool = False,
    auto_scale_lr: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str | None = None,
    device: str | None = None,
    tensorboard: bool = False,
) -> MMSCFormerRunner:
    """Train a config, and return its Runner.

    The last validation's metrics are in ``runner.train_loop.metrics``, and the checkpoints' paths
    in ``runner.checkpoint_hook.last_ckpt`` and ``.best``.

    Args:
        config: A path, a bundled config's name, or a Config.
        work_dir: For logs and checkpoints. By default the config's, or work_dirs/<its name>.
        data_root: Replaces the config's data folder in every loader and evaluator.
        backbone: A timm model to train in place of the config's backbone, as a baseline.
        pretrained: Weights for the backbone, in place of the config's: 'starter' or True, a path,
            a URL or hf://owner/repo/file. False means random initialisation, with nothing frozen.
        resume: True continues from the work directory's newest checkpoint; a path, from that one.
        restart: Start afresh, moving the work directory's checkpoints into a subfolder.
        accumulate: Micro-batches per update, or 'auto' to reach the recipe's total batch.
        amp: Mixed precision. Needs a GPU, or a CPU with bfloat16.
        compile: Pass the backbone's blocks through ``torch.compile``.
        auto_scale_lr: Scale the learning rate by the ratio of the total batch to the recipe's.
        cfg_options: Values by dotted key. A new key needs a leading ``+``.
        launcher: none, pytorch, slurm or mpi. By default pytorch under torchrun, else none.
        device: Such as cpu, cuda:1 or mps. By default a GPU if there is one, but never mps.
        tensorboard: Also log for TensorBoard.

    Raises:
        UserError: The config, data or weights are wrong, or the run diverged.
        TrainingStopped: SIGTERM or Ctrl-C ended the run, after saving it.
    """
    if amp:
        with use_device(device):
            wrapper = _mixed_precision_wrapper()
        config = load_config(config)
        _enable_amp(config, wrapper)  # First, so that the options may set the wrapper's arguments.
    cfg = job_config(config, cfg_options, data_root, work_dir, launcher, device)
    require_parts(cfg, "train", "train_dataloader", "train_cfg", "optim_wrapper")
    if resume:
        cfg.resume = "auto" if resume is True else os.fspath(resume)
    if restart:
        cfg.restart = True
    if compile:
        cfg.compile_backbone = ConfigKey.COMPILE_BACKBONE.get(cfg) or True
    if accumulate is not None:
        cfg.accumulate = accumulate
    if backbone is not None:
        use_baseline(cfg, backbone, pretrained)
        if work_dir is None:
            cfg.work_dir = str(baseline_work_dir(Path(cfg.work_dir), backbone))
    elif pretrained is not None:
        _set_pretrained(cfg, InitialWeights.parse(pretrained))
    unfrozen = unfreeze_backbone(cfg) if _starts_at_random(cfg, pretrained) else []
    if auto_scale_lr:
        if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
            raise ConfigError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config.")
        cfg.auto_scale_lr.enable = True
    if tensorboard:
        _add_tensorboard(cfg)
    task_of(cfg).check_training(cfg)
    check_data_exists(cfg, ("train", "val"))
    task_of(cfg).resolve_classes(cfg, None)
    _check_classes(cfg)
    runner = build_runner(cfg)
    runner.is_unfrozen = bool(unfrozen)
    if unfrozen:
        runner.logger.info(f"The backbone starts at random, so it gets {', '.join(unfrozen)}.")
    runner.train()
    if ConfigKey.REPORT.get(cfg) and cfg.get("val_dataloader") and runner.rank == 0:
        _write_report(runner, device)
    return runner


def _starts_at_random(cfg: Config, pretrained: PathLike | bool | None) -> bool:
    """Return whether ``--no-pretrained`` applies. A resumed run keeps what it began with."""
    resumed = resumed_checkpoint(cfg.get("resume"), Path(cfg.work_dir))
    if resumed is None:
        return pretrained is False
    return bool(value_at(resumed.run, "is_unfrozen"))


def _write_report(runner: MMSCFormerRunner, device: str | None) -> None:
    """Write the run's report. A failure is only a warning, as the model is already saved."""
    hook = runner.checkpoint_hook
    checkpoint = next((path for _, path in hook.best.values()), hook.last_ckpt)
    try:
        written = report(
            runner.work_dir, config=runner.config_copy, checkpoint=checkpoint, device=device
        )
    except (UserError, OSError) as error:
        runner.logger.warning(f"No report was written: {error}")
    else:
        runner.logger.info(f"Wrote the report to {written.path}")


def _add_tensorboard(cfg: Config) -> None:
    require("tensorboard")
    visualizer = cfg.get("visualizer") or dict(type="Visualizer")
    backends = list(visualizer.get("vis_backends") or [dict(type="LocalVisBackend")])
    if "Tensorboard" not in str(backends):
        backends.append(dict(type="TensorboardVisBackend"))
    cfg.visualizer = {**visualizer, "vis_backends": backends}


def _set_pretrained(cfg: Config, weights: InitialWeights) -> None:
    flag = "--no-pretrained" if weights.is_random else "--pretrained"
    if cfg.get("load_from"):
        raise ConfigError(
            f"load_from={cfg.load_from} would replace the backbone's weights, despite {flag}. "
            "Leave one out; --cfg-options load_from=None removes the config's."
        )
    if "backbone" not in cfg.model:
        raise ConfigError(f"{flag} sets model.backbone.init_cfg, but this model has no backbone.")
    if cfg.model.backbone.get("pretrained") is True:
        cfg.model.backbone.pretrained = None
    cfg.model.backbone.init_cfg = weights.init_cfg
    if weights.is_random and cfg.model.get("pretrained"):  # Where mmseg's configs name the weights.
        cfg.model.pretrained = None


def _mixed_precision_wrapper() -> str:
    if device_type() == "cpu" and cpu_has_bfloat16():
        return "BFloat16OptimWrapper"
    check_amp_device()
    return "AmpOptimWrapper"


def _enable_amp(cfg: Config, wrapper: str) -> None:
    require_parts(cfg, "train", "optim_wrapper")
    kind = cfg.optim_wrapper.get("type", "OptimWrapper")
    known = ("OptimWrapper", "AmpOptimWrapper", "SafeAmpOptimWrapper", "BFloat16OptimWrapper")
    if kind not in known:
        raise ConfigError(f"--amp would replace the config's {kind}. Set up its precision there.")
    cfg.optim_wrapper.type = wrapper
    if wrapper != "AmpOptimWrapper":
        for setting in ("loss_scale", "dtype", "use_fsdp"):
            cfg.optim_wrapper.pop(setting, None)


def _check_classes(cfg: Config) -> None:
    """Check that both splits have the same classes, and that the heads have an output per class."""
    class_lists = [
        classes
        for split in ("train", "val")
        for dataset in leaf_datasets(cfg.get(f"{split}_dataloader"))
        if is_dataset_of(CheckedDataset, dataset, cfg.get("default_scope"))
        and (classes := configured_classes(dataset, cfg.get("default_scope")))
    ]
    for classes in class_lists:
        if classes != class_lists[0]:
            raise ConfigError(
                f"The datasets have different classes: {format_list(class_lists[0], 5)} versus "
                f"{format_list(classes, 5)}. Give them all the same metainfo."
            )
        check_head_sizes(cfg.model, classes)
