"""The ``warm-start`` command: builds the distillation config, trains it and saves the backbone."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, MODELS
from mmengine.runner import Runner

from ..apis.train import train
from ..backbones import backbone_config
from ..checkpoint.reading import Checkpoint, meta_of
from ..checkpoint.writing import WEIGHT_SUFFIXES, save_backbone
from ..device import trains_on_gpu, use_device
from ..engine.distributed import on_main_rank
from ..engine.work_dir import read_folder_metadata
from ..errors import CheckpointError, ConfigError
from ..fileio import PathLike, expands_home, output_file, path_list
from .growing import GrowHook, check_can_grow, load_source

DEFAULT_TEACHER = "resnet18.a1_in1k"
# Steps, batch size, maximum crop size and data loader workers.
_CPU_DEFAULTS = (1000, 16, 128, 0)
_GPU_DEFAULTS = (5000, 64, 224, 4)


@HOOKS.register_module()
class SameWarmStartHook(Hook):
    """Refuses to resume with another teacher, other images or another ``--from``."""

    @staticmethod
    def describe(runner: Runner) -> dict[str, object]:
        dataset = runner.train_dataloader.dataset
        teacher = runner.bare_model.teacher.source
        record = {"teacher": teacher, "pictures": len(dataset), "crop_size": dataset.crop_size}
        for hook in runner.hooks:
            if isinstance(hook, GrowHook):
                record["grown_from"] = Path(hook.source).name
        return record

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"]["warm_start"] = self.describe(runner)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        before, now = meta_of(checkpoint).get("warm_start"), self.describe(runner)
        if before != now:
            raise CheckpointError(
                f"The run being resumed had {before}, and this one has {now}. Give the same "
                "arguments, or start afresh with --restart."
            )


@expands_home
def warm_start(
    arch: str | Mapping[str, Any],
    images: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    grow_from: PathLike | None = None,
    shares: Sequence[float] | None = None,
    teacher: PathLike = DEFAULT_TEACHER,
    steps: int | None = None,
    batch_size: int | None = None,
    crop_size: int | None = None,
    seed: int = 0,
    force: bool = False,
    float16: bool = False,
    int8: bool = False,
    work_dir: PathLike | None = None,
    **job: Any,
) -> Path:
    """Distil a public model's features into a backbone on unlabelled images, and save it.

    Args:
        arch: A variant's name, or a dict.
        images: Folders, files and globs. A config (.py) stands for its training images.
        output: The .pth or .safetensors file to write, for ``pretrained``.
        grow_from: A smaller SCFormer to start from: a variant's name, for its starter weights,
            or a checkpoint.
        shares: The relative number of crops from each entry of ``images``. By default every
            image is equally likely.
        teacher: A timm name, a folder downloaded from the hub, or ``NAME=FILE``.
        steps: By default 1,000 on a CPU and 5,000 on a GPU.
        batch_size: The batch size per process. By default 16 on a CPU and 64 on a GPU.
        crop_size: The side that the crops grow to. By default 128 on a CPU and 224 on a GPU, or
            less for tiny images.
        seed: The random seed for the initial weights and the crops.
        force: Replace ``output`` if it exists.
        float16: Save the weights as float16, which halves the file.
        int8: Save them as int8 with a scale per output channel, in about a quarter of the space.
        work_dir: The folder for the log and checkpoints. By default
            work_dirs/warm_start_<output's name>.
        job: ``resume``, ``restart``, ``amp``, ``compile``, ``launcher``, ``device`` and
            ``cfg_options``, as for ``train``.
    """
    path = output_file(output, *WEIGHT_SUFFIXES, force=force)
    for name, value, minimum in (("steps", steps, 1), ("batch_size", batch_size, 2)):
        if value is not None and value < minimum:
            raise ConfigError(f"{name} must be {minimum} or more, not {value}.")
    if crop_size is not None and (crop_size < 32 or crop_size % 32):
        raise ConfigError(f"The crop size must be a multiple of 32, not {crop_size}.")
    if float16 and int8:
        raise ConfigError("--float16 and --int8 are two ways to store the weights. Choose one.")
    if grow_from is not None and not job.get("resume"):
        with torch.device("meta"):
            student = MODELS.build(backbone_config(arch))
        check_can_grow(load_source(str(grow_from)).arch, student.arch)
    sources = path_list(images)
    dataset: dict[str, object] = dict(
        type="UnlabelledCrops", images=list(map(str, sources)), crop_size=crop_size
    )
    dataset["shares"] = None if shares is None else list(shares)
    model = dict(type="FeatureDistiller", backbone=backbone_config(arch), teacher=str(teacher))
    with use_device(job.get("device")):
        cfg = warm_start_config(model, dataset, steps, batch_size, seed)
    if grow_from is not None:
        cfg.custom_hooks.append(dict(type=GrowHook.__name__, source=str(grow_from)))
        cfg.optim_wrapper.optimizer.lr = 0.004  # A higher one would undo the source's training.
    folder = Path(work_dir or Path("work_dirs", f"warm_start_{path.stem}"))
    if _resumes_adamw_recipe(job.get("resume"), folder):
        _use_adamw_recipe(cfg)
    runner = train(cfg, work_dir=folder, **job)
    record = {**SameWarmStartHook.describe(runner), "steps": runner.iter}
    backbone = runner.bare_model.backbone
    on_main_rank(
        lambda: save_backbone(backbone, path, float16=float16, int8=int8, warm_start=record)
    )
    return path


def _resumes_adamw_recipe(resume: bool | PathLike | None, work_dir: Path) -> bool:
    """Return whether the resumed run began with the AdamW recipe, which has no batch sampler."""
    if not resume:
        return False
    if resume in (True, "auto"):
        checkpoints = list(read_folder_metadata(work_dir).values())
    else:
        checkpoints = [Checkpoint.read_metadata(str(resume))]
    runs = [checkpoint.run for checkpoint in checkpoints]
    return any(not run["recipe"]["data"]["batch_sampler"] for run in runs if run)


def warm_start_config(
    model: dict[str, Any],
    dataset: dict[str, Any],
    steps: int | None,
    batch_size: int | None,
    seed: int,
) -> Config:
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
                # The first steps, on the smallest crops, would give a misleading ETA.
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


def _use_adamw_recipe(cfg: Config) -> None:
    """Switch to AdamW, a fixed crop size, no mixup and cosine decay, to resume a run with those."""
    cfg.model.mixup = 0.0
    del cfg.train_dataloader["batch_sampler"]
    optimizer = dict(type="AdamW", lr=3e-3, weight_decay=0.01, foreach=True)
    cfg.optim_wrapper = dict(type="OptimWrapper", optimizer=optimizer)
    cfg.param_scheduler[0].end = cfg.train_cfg.max_iters // 10 + 2
    cfg.param_scheduler[1] = dict(type="CosineAnnealingLR", by_epoch=False)
