"""The ``warm-start`` command: trains a distillation recipe, and saves the student."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, MODELS
from mmengine.runner import Runner

from ..apis.train import train
from ..backbones.registered import backbone_config
from ..checkpoint.initial_weights import InitialWeights
from ..checkpoint.reading import meta_of
from ..checkpoint.records import value_at
from ..checkpoint.state import non_finite_keys
from ..checkpoint.writing import WEIGHT_SUFFIXES, save_backbone
from ..device import use_device
from ..engine.distributed import on_main_rank
from ..engine.work_dir import resumed_checkpoint
from ..errors import CheckpointError, ConfigError
from ..fileio import PathLike, expands_home, output_file, path_list
from .classifier_distiller import ClassifierDistiller
from .initialising import GrowHook, check_can_start_from, load_source, random_crops
from .recipes import use_adamw_recipe, use_classifier_recipe, warm_start_config
from .rescaling import FOR_FINE_TUNING, enlarge_streams, rescale
from .rounding import round_to_int8
from .teachers import choose_teacher

_ROUNDING_CROPS = 64


@HOOKS.register_module()
class SameWarmStartHook(Hook):
    """Refuses to resume with another teacher, other images or another ``--from``."""

    @staticmethod
    def describe(runner: Runner) -> dict[str, object]:
        dataset = runner.train_dataloader.dataset
        teacher = runner.bare_model.teacher_name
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
    teacher: PathLike | None = None,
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
    """Distil a public model into a backbone on unlabelled images, and save it.

    An SCFormer that is wide enough first inherits a ConvNeXt teacher's weights, as every variant
    does by default. It also learns that teacher's classifier, as does a student whose
    ``grow_from`` has done so.

    Args:
        arch: A variant's name, or a dict.
        images: Folders, files and globs. A config (.py) stands for its training images.
        output: The .pth or .safetensors file to write, for ``pretrained``.
        grow_from: A smaller or larger SCFormer to start from: a variant's name, for its starter
            weights, or a checkpoint.
        shares: The relative number of crops from each entry of ``images``. By default every
            image is equally likely.
        teacher: A timm name, a folder downloaded from the hub, or ``NAME=FILE``. By default the
            ConvNeXt (T, Pico or Atto) that suits the student's width or that taught
            ``grow_from``, and otherwise ResNet-18.
        steps: By default 1,000 on a CPU and 5,000 on a GPU.
        batch_size: The batch size per process. By default 16 on a CPU and 64 on a GPU.
        crop_size: The final side of the crops. By default 128 on a CPU and 224 on a GPU, or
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
    folder = Path(work_dir or Path("work_dirs", f"warm_start_{path.stem}"))
    resumed = resumed_checkpoint(job.get("resume"), folder)
    with torch.device("meta"):
        student = MODELS.build(backbone_config(arch))
    source = None
    if grow_from is not None and resumed is None:
        source = InitialWeights.parse(grow_from).read(student.arch_record)
        check_can_start_from(load_source(source).arch, student.arch)
    teacher, learns_classes = choose_teacher(teacher, student.arch, source, resumed)

    sources = path_list(images)
    dataset: dict[str, object] = dict(
        type="UnlabelledCrops", images=list(map(str, sources)), crop_size=crop_size
    )
    dataset["shares"] = None if shares is None else list(shares)
    model = dict(type="FeatureDistiller", backbone=backbone_config(arch), teacher=teacher)
    with use_device(job.get("device")):
        cfg = warm_start_config(model, dataset, steps, batch_size, seed)
    if grow_from is not None:
        cfg.custom_hooks.append(dict(type=GrowHook.__name__, source=str(grow_from)))
        cfg.optim_wrapper.optimizer.lr = 0.004  # A higher one would undo the source's training.
    if learns_classes:
        use_classifier_recipe(cfg, inherit=grow_from is None, launcher=job.get("launcher"))
    elif resumed and not value_at(resumed.run, "recipe.data.batch_sampler"):
        use_adamw_recipe(cfg)

    runner = train(cfg, work_dir=folder, **job)
    record = {**SameWarmStartHook.describe(runner), "steps": runner.iter}
    on_main_rank(lambda: _save_student(runner, path, float16, int8, record))
    return path


def _save_student(
    runner: Runner, path: Path, float16: bool, int8: bool, record: dict[str, object]
) -> None:
    model, classifier = runner.bare_model, None
    if isinstance(model, ClassifierDistiller):
        classifier = model.classifier_state()
        enlarge_streams(model.backbone, FOR_FINE_TUNING.stream)
        rescale(model.backbone, FOR_FINE_TUNING)
        buffers = model.backbone.named_buffers()
        statistics = {key: buffer.half() for key, buffer in buffers if buffer.is_floating_point()}
        if non_finite_keys(statistics):
            runner.logger.warning(
                "Some BatchNorm variances have grown too large for float16. Run these weights in "
                "float32 or under autocast, and not after model.half()."
            )
        if int8:
            pixels = random_crops(runner, _ROUNDING_CROPS, next(model.parameters()).device)
            round_to_int8(model.backbone, model.normalise(pixels))
    save_backbone(
        model.backbone, path, classifier=classifier, float16=float16, int8=int8, warm_start=record
    )
