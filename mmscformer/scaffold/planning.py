"""What ``init`` decides the same way for every task: budget, scale, schedule, paths."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..compat.device import gets_gpu_plan
from ..data.holdout import Holdout
from ..errors import ConfigError, some_of
from ..files import PathLike

DEVICE_NAMES = {"cpu": "CPU", "cuda": "GPU"}
OPENING_COMMENT = "Written by `mmscformer init`. Edit it freely."
SCHEDULE_COMMENT = "The learning rate is for training from scratch; lower it with --pretrained."
FINE_TUNING_COMMENT = "The backbone has learnt already, so it changes more slowly than the rest."

_FINE_TUNING_PASSES = 12  # At least.
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 1000


@dataclass(frozen=True)
class Budget:
    """What one device can afford."""

    device: str
    long_side: int  # Of a picture given to the model, at most.
    passes: int  # Over the training set,
    min_steps: int  # within these bounds.
    max_steps: int
    workers: int


_BUDGETS = {
    "cpu": Budget("cpu", long_side=640, passes=4, min_steps=500, max_steps=6000, workers=0),
    "cuda": Budget("cuda", long_side=1333, passes=50, min_steps=2000, max_steps=90_000, workers=4),
}


@dataclass(frozen=True)
class Tuning:
    """How a model is trained whose backbone starts from weights."""

    backbone_rate: float = 0.1  # Of the heads' learning rate.
    muon_period: int = 1


USUAL_TUNING = Tuning()


@dataclass(frozen=True)
class NewConfig:
    """The file that ``init`` wrote, what it chose, and what it noticed in the data."""

    path: Path
    choices: list[str]
    notes: list[str]
    starts_at_random: bool = True
    minutes: float | None = None  # That training should take on this machine, if it was timed.


def budget_for(device: str | None) -> Budget:
    device = device or ("cuda" if gets_gpu_plan() else "cpu")
    if device not in _BUDGETS:
        raise ConfigError(f"The device must be cpu or cuda, not {device!r}.")
    return _BUDGETS[device]


def for_fine_tuning(budget: Budget) -> Budget:
    return replace(budget, passes=max(budget.passes, _FINE_TUNING_PASSES))


def held_still(budget: Budget) -> dict[str, object]:
    """Backbone settings that keep what it has learnt.

    A few crops give poor BatchNorm statistics. The first stage has the largest maps and the least
    to learn, so a CPU spends its time on more steps instead.
    """
    return dict(norm_eval=True, **(dict(frozen_stages=1) if budget.device == "cpu" else {}))


def absolute(path: PathLike) -> str:
    return str(Path(path).expanduser().resolve())


def holdouts(pictures: int, seed: int) -> list[Holdout]:
    """The ``holdout`` of the training and of the validation set."""
    if pictures < 2:
        raise ConfigError("One labelled picture cannot be split for validation. Label more.")
    share = float(f"{min(_HELD_OUT_SHARE, _MOST_HELD_OUT / pictures):.2g}")
    return [Holdout(part=part, share=share, seed=seed) for part in ("train", "val")]


def typical_size(sizes: Sequence[tuple[int, int]]) -> tuple[float, float]:
    """The median long side and the median short side."""
    short, long = np.median(np.sort(sizes, axis=1), axis=0).tolist()
    return long, short


def training_length(pictures: int, batch: int, budget: Budget) -> int:
    steps = np.clip(pictures * budget.passes / batch, budget.min_steps, budget.max_steps)
    return int(round(steps, -2))


def opening_settings(toolbox: str, model: str, package: str, seed: int) -> dict[str, Any]:
    """Inherits from the toolbox alone, so that the config outlives this installation."""
    return dict(
        _base_=[f"{toolbox}::_base_/models/{model}.py", f"{toolbox}::_base_/default_runtime.py"],
        custom_imports=dict(imports=["mmscformer", f"mmscformer.{package}"]),
        runner_type="MMSCFormerRunner",
        randomness=dict(seed=seed),
    )


def validations(budget: Budget) -> int:
    return 2 if budget.device == "cpu" else 10


def schedule_settings(
    steps: int,
    lr: float,
    metric: str,
    budget: Budget,
    fine_tuning: bool = False,
    tuning: Tuning = USUAL_TUNING,
) -> dict[str, Any]:
    interval = math.ceil(steps / validations(budget))
    wrapper, optimizer, decay = "OptimWrapper", "AdamW", "CosineAnnealingLR"
    by_parameter: dict[str, object] = dict(norm_decay_mult=0.0, bias_decay_mult=0.0)
    turns: dict[str, int] = {}
    if fine_tuning:
        optimizer, decay = "MuonWithAdamW", "HoldThenDecayLR"
        wrapper = "BFloat16OptimWrapper" if budget.device == "cpu" else wrapper
        of_backbone = dict(lr_mult=tuning.backbone_rate, decay_mult=0.0)
        by_parameter["custom_keys"] = dict(backbone=of_backbone)
        turns = dict(period=tuning.muon_period) if tuning.muon_period > 1 else {}
    warm_up = int(np.clip(steps // 20, 2, 500))
    return dict(
        optim_wrapper=dict(
            type=wrapper,
            optimizer=dict(type=optimizer, lr=lr, weight_decay=0.05, **turns),
            paramwise_cfg=by_parameter,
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
                save_best=metric,
            ),
        ),
        log_processor=dict(by_epoch=False),
        report=True,
    )


def describe_data(classes: Sequence[str], train: int, val: int, is_held_out: bool) -> list[str]:
    return [
        f"classes ({len(classes)}): {some_of(map(repr, classes), 10)}",
        f"{train:,} training and {val:,} validation pictures{' (held out)' if is_held_out else ''}",
    ]


def under_one_root(*paths: str) -> tuple[str, list[str]]:
    """The folder that holds all the paths, and each one from there."""
    root = os.path.commonpath([Path(path).parent for path in paths])
    return root, [Path(path).relative_to(root).as_posix() for path in paths]


def loaders(
    train: dict[str, Any], val: dict[str, Any], batch: int, budget: Budget
) -> dict[str, Any]:
    return dict(
        train_dataloader=dict(
            batch_size=batch,
            num_workers=budget.workers,
            sampler=dict(type="InfiniteSampler"),
            dataset=train,
        ),
        val_dataloader=dict(
            batch_size=1,
            num_workers=budget.workers // 2,
            sampler=dict(type="DefaultSampler", shuffle=False),
            dataset={**val, "test_mode": True},
        ),
    )
