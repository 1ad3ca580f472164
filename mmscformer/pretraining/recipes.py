"""The loss, optimiser and schedule with which ``warm-start`` trains a student."""

import os
from typing import Any

from mmengine.config import Config

from ..device import trains_on_gpu

# Steps, batch size, maximum crop size and data loader workers.
_CPU_DEFAULTS = (1000, 16, 128, 0)
_GPU_DEFAULTS = (5000, 64, 224, 4)
# The classifier recipe's learning rate grows with the total batch, as its gradients get less noisy.
_LR_PER_CROP = 6e-6
_MAX_LR = 1e-3
# The learning rate suits inherited weights of about 0.06. These parameters are far larger, or start
# at zero and must grow as large as the residual stream.
_LR_MULTIPLIERS = {
    "norm": 8.0,
    "bias": 8.0,
    "ffn.depthwise": 8.0,
    "gate.conv": 8.0,
    "temperature": 24.0,
    "ffn.reduce.weight": 24.0,
    "mixer.conv_": 48.0,
}
_WORLD_SIZE_VARIABLES = {"slurm": "SLURM_NTASKS", "mpi": "OMPI_COMM_WORLD_SIZE"}


def warm_start_config(
    model: dict[str, Any],
    dataset: dict[str, Any],
    steps: int | None,
    batch_size: int | None,
    seed: int,
) -> Config:
    """Return the recipe for a student with random weights. The functions below change it."""
    default_steps, default_batch, max_crop_size, workers = (
        _GPU_DEFAULTS if trains_on_gpu() else _CPU_DEFAULTS
    )
    steps = steps or default_steps
    warmup_steps = min(100, steps // 20) + 2
    return Config(
        dict(
            custom_imports=dict(imports=["mmscformer", "mmscformer.pretraining"]),
            default_scope="mmengine",
            pretraining=True,
            model={**model, "zero_branches": True, "mixup": 0.5},
            train_dataloader=dict(
                batch_size=batch_size or default_batch,
                num_workers=workers,
                sampler=dict(type="InfiniteSampler"),
                batch_sampler=dict(type="GrowingCrops"),
                collate_fn=dict(type="default_collate"),
                dataset={**dataset, "max_crop_size": max_crop_size},
            ),
            train_cfg=dict(by_epoch=False, max_iters=steps),
            optim_wrapper=dict(
                type="OptimWrapper",
                optimizer=dict(type="MuonWithAdamW", lr=0.012, weight_decay=0.05),
                paramwise_cfg=dict(
                    flat_decay_mult=0.0, custom_keys={"temperature": dict(decay_mult=0.0)}
                ),
            ),
            param_scheduler=[
                dict(type="LinearLR", start_factor=0.04, by_epoch=False, end=warmup_steps),
                dict(type="HoldThenDecayLR", by_epoch=False),
            ],
            default_hooks=dict(
                # The first steps, on the smallest crops, are too poor a guide to be announced.
                logger=dict(type="PacedLoggerHook", interval=50, estimate_time=False),
                checkpoint=dict(
                    type="CheckpointHook", by_epoch=False, interval=250, max_keep_ckpts=1
                ),
            ),
            custom_hooks=[dict(type="SameWarmStartHook")],
            log_processor=dict(by_epoch=False, window_size=50),
            randomness=dict(seed=seed),
        )
    )


def use_classifier_recipe(cfg: Config, inherit: bool, launcher: str | None) -> None:
    """Switch to ``ClassifierDistiller``, a fixed crop size and a far lower learning rate."""
    cfg.model = dict(
        type="ClassifierDistiller",
        backbone=cfg.model.backbone,
        teacher=cfg.model.teacher,
        mosaic=0.25,
        mixup=0.3,
    )
    cfg.custom_hooks.append(dict(type="CalibrationHook", inherit=inherit))
    del cfg.train_dataloader["batch_sampler"]
    cfg.default_hooks.logger.estimate_time = True
    # The processes have not met yet, so only their launcher knows their number.
    variable = _WORLD_SIZE_VARIABLES.get(str(launcher), "WORLD_SIZE")
    total_batch = cfg.train_dataloader.batch_size * int(os.environ.get(variable, 1))
    lr = min(_LR_PER_CROP * total_batch, _MAX_LR)
    cfg.optim_wrapper.optimizer.update(lr=lr, betas=(0.9, 0.99))
    for key, lr_mult in _LR_MULTIPLIERS.items():
        cfg.optim_wrapper.paramwise_cfg.custom_keys[key] = dict(lr_mult=lr_mult, decay_mult=0.0)
    cfg.optim_wrapper.clip_grad = dict(max_norm=1.0)
    cfg.param_scheduler[1].decay_share = 0.8


def use_adamw_recipe(cfg: Config) -> None:
    """Switch to AdamW, a fixed crop size, no mixup and cosine decay, to resume a run with those."""
    cfg.model.mixup = 0.0
    del cfg.train_dataloader["batch_sampler"]
    optimizer = dict(type="AdamW", lr=3e-3, weight_decay=0.01, foreach=True)
    cfg.optim_wrapper = dict(type="OptimWrapper", optimizer=optimizer)
    cfg.param_scheduler[0].end = cfg.train_cfg.max_iters // 10 + 2
    cfg.param_scheduler[1] = dict(type="CosineAnnealingLR", by_epoch=False)
