"""What the ``warm-start`` command calls."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from ..backbones import backbone_config
from ..engine.distributed import on_main_rank
from ..errors import CheckpointError, ConfigError
from ..jobs import train
from ..paths import PathLike, output_file, path_list
from ..weights.reading import meta_of
from ..weights.writing import WEIGHT_SUFFIXES, save_backbone

DEFAULT_TEACHER = "resnet18.a1_in1k"
# Steps, crops in a batch, the largest crop, and data workers.
_CPU_PLAN, _GPU_PLAN = (1000, 16, 128, 0), (5000, 64, 224, 4)


@HOOKS.register_module()
class SameWarmStartHook(Hook):
    """Refuses to resume with another teacher or other pictures."""

    @staticmethod
    def describe(runner: Any) -> dict[str, Any]:
        dataset = runner.train_dataloader.dataset
        teacher = runner.bare_model.teacher.source
        return {"teacher": teacher, "pictures": len(dataset), "crop_size": dataset.crop_size}

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"]["warm_start"] = self.describe(runner)

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        before, now = meta_of(checkpoint).get("warm_start"), self.describe(runner)
        if before != now:
            raise CheckpointError(
                f"The run being resumed had {before}, and this one has {now}. Give the same "
                "arguments, or start afresh with --restart."
            )


def warm_start(
    arch: str | Mapping[str, Any],
    images: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    shares: Sequence[float] | None = None,
    teacher: PathLike = DEFAULT_TEACHER,
    steps: int | None = None,
    batch_size: int | None = None,
    crop_size: int | None = None,
    seed: int = 0,
    force: bool = False,
    work_dir: PathLike | None = None,
    **job: Any,
) -> Path:
    """Teach a backbone a public model's features on unlabelled pictures, and save it.

    Args:
        arch: A variant's name, or a dict.
        images: Folders, files and globs. A config (.py) stands for its training pictures.
        output: The .pth or .safetensors file to write, for ``pretrained``.
        shares: For each of ``images``, its part of the crops. By default every picture is equal.
        teacher: A timm name, a folder downloaded from the hub, or ``NAME=FILE``.
        steps: By default 1,000 on a CPU and 5,000 on a GPU.
        batch_size: Crops a process and step. By default 16 on a CPU and 64 on a GPU.
        crop_size: The side that the crops grow to. By default 128 on a CPU and 224 on a GPU, or
            less for tiny pictures.
        seed: For the weights and the crops.
        force: Replace ``output`` if it exists.
        work_dir: For the log and checkpoints. By default work_dirs/warm_start_<output's name>.
        job: ``resume``, ``restart``, ``amp``, ``compile``, ``launcher`` and ``cfg_options``, as
            for ``train``.
    """
    path = output_file(output, *WEIGHT_SUFFIXES)
    if path.exists() and not force:
        raise ConfigError(f"{path} exists. Choose another name, or add --force to replace it.")
    for name, value, least in (("steps", steps, 1), ("batch_size", batch_size, 2)):
        if value is not None and value < least:
            raise ConfigError(f"{name} must be {least} or more, not {value}.")
    if crop_size is not None and (crop_size < 32 or crop_size % 32):
        raise ConfigError(f"The crop size must be a multiple of 32, not {crop_size}.")
    sources = path_list(images)
    dataset = dict(type="UnlabelledCrops", images=list(map(str, sources)), crop_size=crop_size)
    dataset["shares"] = None if shares is None else list(shares)
    model = dict(
        type="FeatureDistiller",
        backbone=backbone_config(arch),
        teacher=str(teacher),
        zero_branches=True,
        mixup=0.5,
    )
    runner = train(
        _config(model, dataset, steps, batch_size, seed),
        work_dir=work_dir or Path("work_dirs", f"warm_start_{path.stem}"),
        **job,
    )
    record = {**SameWarmStartHook.describe(runner), "steps": runner.iter}
    on_main_rank(lambda: save_backbone(runner.bare_model.backbone, path, warm_start=record))
    return path


def _config(
    model: dict[str, Any],
    dataset: dict[str, Any],
    steps: int | None,
    batch_size: int | None,
    seed: int,
) -> Config:
    default_steps, default_batch, max_crop_size, workers = (
        _CPU_PLAN if get_device() == "cpu" else _GPU_PLAN
    )
    steps = steps or default_steps
    warm_up = min(100, steps // 20) + 2
    return Config(
        dict(
            custom_imports=dict(imports=["mmscformer", "mmscformer.pretraining"]),
            default_scope="mmengine",
            pretraining=True,
            model=model,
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
                logger=dict(type="LoggerHook", interval=50),
                checkpoint=dict(
                    type="CheckpointHook", by_epoch=False, interval=250, max_keep_ckpts=1
                ),
            ),
            custom_hooks=[dict(type="SameWarmStartHook")],
            log_processor=dict(by_epoch=False, window_size=50),
            randomness=dict(seed=seed),
        )
    )
