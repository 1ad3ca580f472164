"""The config of a warm start."""

from typing import Any

from mmengine.config import Config

from ..compat.device import gets_gpu_plan

# Steps, crops in a batch, the largest crop, and data workers.
_CPU_PLAN, _GPU_PLAN = (1000, 16, 128, 0), (5000, 64, 224, 4)


def warm_start_config(
    model: dict[str, Any],
    dataset: dict[str, Any],
    steps: int | None,
    batch_size: int | None,
    seed: int,
) -> Config:
    default_steps, default_batch, max_crop_size, workers = (
        _GPU_PLAN if gets_gpu_plan() else _CPU_PLAN
    )
    steps = steps or default_steps
    warm_up = min(100, steps // 20) + 2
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
                dict(type="LinearLR", start_factor=0.04, by_epoch=False, end=warm_up),
                dict(type="HoldThenDecayLR", by_epoch=False),
            ],
            default_hooks=dict(
                # The first steps, on the smallest crops, say little about the later ones.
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


def follow_adamw_recipe(cfg: Config) -> None:
    """For resuming a run that was begun with it: crops of one size, unmixed, and cosine decay."""
    cfg.model.mixup = 0.0
    del cfg.train_dataloader["batch_sampler"]
    optimizer = dict(type="AdamW", lr=3e-3, weight_decay=0.01, foreach=True)
    cfg.optim_wrapper = dict(type="OptimWrapper", optimizer=optimizer)
    cfg.param_scheduler[0].end = cfg.train_cfg.max_iters // 10 + 2
    cfg.param_scheduler[1] = dict(type="CosineAnnealingLR", by_epoch=False)
