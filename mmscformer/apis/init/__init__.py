"""``init``: reads a user's labelled data, plans a training run for it, and writes the config.

Each kind of data makes a ``Plan``. This file adds the schedule, which is the same for all.
"""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from ...checkpoint.reading import Checkpoint
from ...checkpoint.starter import STARTER
from ...data.tree import listing_once
from ...device import trains_on_gpu
from ...engine.config import Variable, load_config, write_config
from ...errors import ConfigError
from ...fileio import PathLike, atomic_write, expands_home, output_file
from ...inference.backend import file_sha256
from ...text import format_list
from . import dry_run
from .plan import LabelledData, Plan, Setup, with_initial_weights

_DEVICE_NAMES = {"cpu": "CPU", "cuda": "GPU"}
_SMALLEST_SIZE, _LARGEST_SIZE = 64, 8192
_FEWEST_TIMED_STEPS = 20
Sections = dict[str, Mapping[str, object]]  # A config's settings, under their comments.


@dataclass(frozen=True)
class NewConfig:
    """The file that ``init`` wrote, what it chose, and what it noticed in the data."""

    path: Path
    choices: list[str]
    notes: list[str]
    starts_at_random: bool = True
    minutes: float | None = None  # How long training should take on this machine, if it was timed.


@expands_home
@listing_once()
def init_config(
    output: PathLike,
    data: LabelledData,
    *,
    arch: str | None = None,
    size: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    flip: bool | None = None,
    pretrained: bool = True,
    from_checkpoint: PathLike | None = None,
    heads_from: PathLike | None = None,
    device: str | None = None,
    timing: bool = True,
    seed: int = 0,
    force: bool = False,
) -> NewConfig:
    """Read labelled data, and write a config that suits it and one device.

    Args:
        output: The config to write.
        data: A ``DetectionData``, ``SegmentationData`` or ``ClassificationData``.
        arch: The SCFormer variant. By default that of ``from_checkpoint``, or else S.
        size: The long side of the images that the model sees. By default it follows the data.
        epochs: Passes over the training images. By default the length follows their number.
        minutes: In its place, how long training may take on this machine.
        flip: Mirror images in training. By default yes, unless the class names suggest sides.
        pretrained: Start from the starter weights.
        from_checkpoint: An earlier model to continue from, a backbone's weights, or 'starter'.
        heads_from: A model with any backbone, to take the neck and heads from, or 'starter'.
        device: Plan for 'cpu' or 'cuda', by default whichever this machine has.
        timing: Run a few steps, to fit the batch to a GPU and say how long training will take.
        seed: For the held-out share and for training.
        force: Replace ``output`` if it exists.

    Raises:
        DataError: With every problem in the files.
    """
    path = output_file(output, ".py", rule="A config's name must end in .py", force=force)
    this_device = "cuda" if trains_on_gpu() else "cpu"
    device = device or this_device
    if device not in _DEVICE_NAMES:
        raise ConfigError(f"The device must be cpu or cuda, not {device!r}.")
    is_timed = timing and device == this_device
    _check_numbers(size, epochs, minutes, is_timed)
    if not 0 <= seed < 2**31:
        raise ConfigError(f"The seed must be from 0 to 2**31 - 1, not {seed}.")
    setup = Setup(device, seed, size, flip)
    setup = with_initial_weights(setup, arch, pretrained, from_checkpoint, heads_from)

    plan = data.plan(setup)
    if is_timed and not setup.on_cpu:
        plan = _with_batch_that_fits(plan, setup)
    if epochs is None:
        steps = _default_steps(plan, setup)
    else:
        steps = math.ceil(epochs * plan.num_images[0] / plan.batch_size)
    loaded, timings = _try_out(_sections(plan, setup, steps), setup, is_timed)
    expected_minutes = None
    if timings:
        step_seconds, validation_seconds = timings
        validation_seconds *= _num_validations(setup) + 1  # The report validates once more.
        if minutes is not None:
            steps = _steps_within(minutes, step_seconds, validation_seconds)
        expected_minutes = (steps * step_seconds + validation_seconds) / 60
    setup = _with_source_kept(setup, Path("work_dirs", path.stem))
    write_config(path, _sections(plan, setup, steps))

    choices = _describe(plan, setup, steps, loaded)
    if expected_minutes is not None:
        rounded = f"{max(1, expected_minutes):,.0f}"
        choices.append(f"training should take about {rounded} min on this machine")
    return NewConfig(path, choices, plan.notes, not setup.is_fine_tuning, expected_minutes)


def _with_source_kept(setup: Setup, work_dir: Path) -> Setup:
    """Copy a source checkpoint that lies where the new run will save, and so could be replaced."""
    if setup.source is None or Path(setup.source.name).parent != work_dir.resolve():
        return setup
    file = Path(setup.source.name)
    kept = file.parent / "sources" / f"{file.stem}_{file_sha256(file)[:8]}{file.suffix}"
    kept.parent.mkdir(exist_ok=True)
    with atomic_write(kept) as copy:
        copy.write(file.read_bytes())
    return replace(setup, source=Checkpoint(str(kept), setup.source.contents))


def _check_numbers(
    size: int | None, epochs: float | None, minutes: float | None, is_timed: bool
) -> None:
    if size is not None and not _SMALLEST_SIZE <= size <= _LARGEST_SIZE:
        raise ConfigError(f"--size must be from {_SMALLEST_SIZE} to {_LARGEST_SIZE}, not {size}.")
    for flag, value in (("--epochs", epochs), ("--minutes", minutes)):
        if value is not None and not 0 < value < math.inf:
            raise ConfigError(f"{flag} must be a positive number, not {value}.")
    if epochs is not None and minutes is not None:
        raise ConfigError("--epochs and --minutes both set the length. Choose one.")
    if minutes is not None and not is_timed:
        raise ConfigError(
            "--minutes has to time a few steps on the device that will train. Run init there, "
            "without --no-timing, or give --epochs."
        )


def _default_steps(plan: Plan, setup: Setup) -> int:
    if setup.on_cpu:
        epochs = plan.cpu_epochs if setup.is_fine_tuning else 4
        fewest, most = 500, 6000
    else:
        epochs = 50
        fewest, most = 2000, 90_000
    steps = plan.num_images[0] * epochs / plan.batch_size
    return int(round(np.clip(steps, fewest, most), -2))


def _num_validations(setup: Setup) -> int:
    return 2 if setup.on_cpu else 10


def _steps_within(minutes: float, step_seconds: float, scoring_seconds: float) -> int:
    steps = int((60 * minutes - scoring_seconds) / step_seconds) // 10 * 10
    if steps < _FEWEST_TIMED_STEPS:
        least = math.ceil((_FEWEST_TIMED_STEPS * step_seconds + scoring_seconds) / 60)
        raise ConfigError(
            f"A step takes {step_seconds:.1f} s here and validating {scoring_seconds:.0f} s, so "
            f"--minutes must be {least} or more. A smaller --size or --arch is quicker."
        )
    return steps


def _draft(sections: Sections) -> Config:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "draft.py")
        write_config(path, sections)
        return load_config(path)


def _with_batch_that_fits(plan: Plan, setup: Setup) -> Plan:
    cfg = _draft(_sections(plan, setup, _FEWEST_TIMED_STEPS))
    with dry_run.dry_run_model(cfg) as model:
        size = dry_run.largest_batch(model, cfg, max(plan.batch_size, plan.max_batch_size))
    return replace(plan, batch_size=size)


def _try_out(
    sections: Sections, setup: Setup, is_timed: bool
) -> tuple[list[str], tuple[float, float] | None]:
    """Build the model before the config is written, so that no config is left that cannot train.

    Returns:
        What was loaded from the source model, and the seconds of a step and of a validation.
    """
    weights = setup.backbone_weights
    loads_a_file = setup.source or not (weights.is_random or weights.is_starter)
    if not (is_timed or loads_a_file):
        return [], None
    cfg = _draft(sections)
    with dry_run.dry_run_model(cfg) as model:
        loaded = dry_run.load_source(setup.source, model, cfg) if setup.source else []
        return loaded, dry_run.time_training(model, cfg) if is_timed else None


def _describe(plan: Plan, setup: Setup, steps: int, loaded: list[str]) -> list[str]:
    variant = setup.arch.upper() if isinstance(setup.arch, str) else "custom"
    if setup.source and setup.loads_whole_model:
        weights = f"continues from {setup.source.name}"
    elif plan.has_starter_heads:
        weights = "the backbone, neck and heads start from the starter weights"
    elif not setup.backbone_weights.is_random:
        weights = f"the backbone starts from {setup.backbone_weights}"
    else:
        weights = "starts from random weights"
    train, val = plan.num_images
    held_out = " (held out)" if plan.datasets[0].get("holdout") else ""
    epochs = steps * plan.batch_size / train
    return [
        f"{plan.title} on SCFormer-{variant}, for one {_DEVICE_NAMES[setup.device]}",
        weights,
        *loaded,
        f"classes ({len(plan.classes)}): {format_list(map(repr, plan.classes), 10)}",
        f"{train:,} training and {val:,} validation images{held_out}",
        *plan.choices,
        f"{steps:,} steps of {plan.batch_size} images ({epochs:,.1f} epochs)",
    ]


def _sections(plan: Plan, setup: Setup, steps: int) -> Sections:
    toolbox, base_model, package = plan.base
    cropped = " Training takes a `crop` of each." if "crop" in plan.sizes else ""
    sections: Sections = {
        # It inherits from the toolbox alone, so that the config outlives this installation.
        "Written by `mmscformer init`. Edit it freely.": dict(
            _base_=[
                f"{toolbox}::_base_/models/{base_model}.py",
                f"{toolbox}::_base_/default_runtime.py",
            ],
            custom_imports=dict(imports=["mmscformer", f"mmscformer.{package}"]),
            runner_type="MMSCFormerRunner",
            randomness=dict(seed=setup.seed),
        ),
        plan.size_comment + cropped: dict(
            data_root=plan.data_root, classes=plan.classes, **plan.sizes
        ),
        f"The model is sized for one {_DEVICE_NAMES[setup.device]}.": dict(
            model={**plan.model, "backbone": _backbone(plan, setup)}
        ),
    }
    if setup.source:
        comment = (
            "class_layers lists the layers with per-class outputs, and their rows per class.\n"
            "A class that the checkpoint has under the same name keeps its weights."
        )
        key = "heads_from" if setup.heads_only else "load_from"
        sections[comment] = {key: setup.source.name, "class_layers": plan.class_layers}
    if plan.has_starter_heads:
        comment = (
            "The neck and heads are pre-trained too, if the backbone keeps its arch and weights."
        )
        sections[comment] = dict(heads_from=STARTER)
    holdout = plan.datasets[0].get("holdout")
    if holdout:
        comment = "Each image's name decides if it is held out, so new images change no others."
        sections[comment] = dict(holdout={k: v for k, v in holdout.items() if k != "part"})
    sections[plan.data_comment] = _dataloaders(plan, setup)
    if setup.is_fine_tuning:
        comment = "The backbone is pre-trained, so it has a lower learning rate than the rest."
    else:
        comment = "The learning rate is for training from scratch; lower it with --pretrained."
    sections[comment] = _schedule(plan, setup, steps)
    return sections


def _backbone(plan: Plan, setup: Setup) -> dict[str, Any]:
    backbone = dict(plan.model["backbone"])
    if not setup.backbone_weights.is_random:
        backbone["init_cfg"] = setup.backbone_weights.init_cfg
    # Small batches give poor BatchNorm statistics, so the starter weights keep theirs. Other
    # weights may have been trained too briefly to have good ones.
    kept_statistics = setup.loads_whole_model and setup.source_setting("backbone.norm_eval")
    if setup.backbone_weights.is_starter or kept_statistics:
        backbone["norm_eval"] = True
        if setup.on_cpu:  # The first stage costs the most time, and has the least to learn.
            backbone["frozen_stages"] = 1
    return backbone


def _dataloaders(plan: Plan, setup: Setup) -> dict[str, Any]:
    train, val = (
        {**dataset, "holdout": Variable(f"dict(holdout, part={part!r})")}
        if dataset.get("holdout")
        else dataset
        for dataset, part in zip(plan.datasets, ("train", "val"), strict=True)
    )
    workers = 0 if setup.on_cpu else 4
    return dict(
        train_dataloader=dict(
            batch_size=plan.batch_size,
            num_workers=workers,
            sampler=dict(type="InfiniteSampler"),
            dataset=train,
        ),
        val_dataloader=dict(
            batch_size=1,
            num_workers=workers // 2,
            sampler=dict(type="DefaultSampler", shuffle=False),
            dataset={**val, "test_mode": True},
        ),
        test_dataloader=Variable("val_dataloader"),
        val_evaluator=plan.evaluator,
        test_evaluator=Variable("val_evaluator"),
    )


def _schedule(plan: Plan, setup: Setup, steps: int) -> dict[str, Any]:
    wrapper = "OptimWrapper" if setup.on_cpu else "SafeAmpOptimWrapper"
    decay = "CosineAnnealingLR"
    optimizer: dict[str, object] = dict(type="AdamW", lr=plan.lr, weight_decay=0.05)
    paramwise: dict[str, object] = dict(norm_decay_mult=0.0, bias_decay_mult=0.0)
    if setup.is_fine_tuning:
        optimizer["type"], decay = "MuonWithAdamW", "HoldThenDecayLR"
        if plan.muon_period > 1:
            optimizer["period"] = plan.muon_period
        if setup.on_cpu:
            wrapper = "BFloat16OptimWrapper"
        backbone = dict(lr_mult=plan.backbone_lr_mult, decay_mult=0.0)
        if plan.backbone_period > plan.muon_period:
            backbone["period"] = plan.backbone_period
        paramwise["custom_keys"] = dict(backbone=backbone)
    interval = math.ceil(steps / _num_validations(setup))
    warm_up = int(np.clip(steps // 20, 2, 500))
    return dict(
        optim_wrapper=dict(
            type=wrapper,
            optimizer=optimizer,
            paramwise_cfg=paramwise,
            clip_grad=dict(max_norm=5.0),
        ),
        param_scheduler=[
            dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=warm_up),
            dict(type=decay, by_epoch=False),
        ],
        train_cfg=dict(type="IterBasedTrainLoop", max_iters=steps, val_interval=interval),
        val_cfg=dict(type="ValLoop"),
        test_cfg=dict(type="TestLoop"),
        default_hooks=dict(
            logger=dict(
                type="LoggerHook",
                interval=int(np.clip(steps // 20, 1, 50)),
                log_metric_by_epoch=False,
            ),
            checkpoint=dict(
                type="CheckpointHook",
                by_epoch=False,
                interval=interval,
                max_keep_ckpts=2,
                save_best=plan.metric,
            ),
        ),
        log_processor=dict(by_epoch=False),
        report=True,
    )
