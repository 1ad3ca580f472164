"""Hooks that set a student's first weights: from another SCFormer, or from its teacher."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch import Tensor

from ..backbones.registered import SCFormer
from ..backbones.scformer import SCFormerArch
from ..checkpoint.initial_weights import InitialWeights
from ..checkpoint.loading import load_backbone
from ..checkpoint.reading import Checkpoint
from ..engine.config_keys import ConfigKey
from ..engine.distributed import on_main_rank
from ..errors import CheckpointError, ConfigError
from .classifier_distiller import ClassifierDistiller
from .growing import grow
from .inheriting import inherit
from .rescaling import FOR_DISTILLING, enlarge_streams, rescale
from .shrinking import shrink

_GROWING_CROPS = 32
_SHRINKING_CROPS = 256
_IMPORTANCE_CROPS = 256
# Inheriting holds several feature maps of all its crops, in about 200 bytes for each image pixel.
_CPU_PIXELS = 30_000_000
_GPU_BYTES_PER_PIXEL = 500
_CROPS_PER_IMAGE = 4  # More crops of the same images would add little.


def load_source(source: str | Checkpoint) -> SCFormer:
    """Load the network that ``--from`` names, or that of a checkpoint."""
    checkpoint = InitialWeights.parse(source).read() if isinstance(source, str) else source
    arch = dict(checkpoint.meta.get("arch") or {})
    if arch.pop("type", None) != SCFormer.family:
        raise CheckpointError(
            f"{checkpoint.name} does not record an SCFormer. --from takes a variant's name, or a "
            "file that mmscformer wrote for one."
        )
    arch.pop("name", None)
    backbone = SCFormer(arch)
    load_backbone(backbone, checkpoint)
    return backbone


def fits_into(small: SCFormerArch, large: SCFormerArch) -> bool:
    """Return whether no stage of ``small`` is wider or deeper than that of ``large``."""
    pairs = zip(small.channels + small.depths, large.channels + large.depths, strict=True)
    return all(low <= high for low, high in pairs)


def check_can_start_from(source: SCFormerArch, student: object) -> None:
    """Raise a ConfigError unless the source can be grown or shrunk into the student."""
    if not isinstance(student, SCFormerArch):
        raise ConfigError("Only an SCFormer can start from another. Leave --from out.")
    small, large = (source, student) if fits_into(source, student) else (student, source)
    if not fits_into(small, large):
        raise ConfigError(
            f"--from has channels {source.channels} and depths {source.depths}, and the network to "
            f"train has {student.channels} and {student.depths}. Start from one that is nowhere "
            "larger, or nowhere smaller."
        )
    same_mixers = all(
        large.mixers_of(stage)[:depth] == small.mixers_of(stage)
        for stage, depth in enumerate(small.depths)
    )
    same_attention = small.num_heads == large.num_heads and small.pool_sizes == large.pool_sizes
    if not (same_mixers and same_attention):
        raise ConfigError(
            "--from has other mixers, num_heads or pool_sizes than the network to train. "
            "Start from one that has the same, or leave --from out."
        )


class _InitialisingHook(Hook):
    """Runs ``initialise`` on the main rank of a new run, and gives the result to all ranks."""

    def initialise(self, runner: Runner, model: Any, device: torch.device) -> None:
        raise NotImplementedError

    def before_train(self, runner: Runner) -> None:
        if runner.iter:
            return
        model = runner.bare_model
        training_device = next(model.parameters()).device
        # The fits need double precision, which MPS lacks.
        device = torch.device("cpu") if training_device.type == "mps" else training_device
        with _eagerly(runner):
            on_main_rank(lambda: self.initialise(runner, model.to(device), device))
        for tensor in model.to(training_device).state_dict().values():
            broadcast(tensor)


@HOOKS.register_module()
class GrowHook(_InitialisingHook):
    """Grows or shrinks ``source`` into a distiller's backbone."""

    def __init__(self, source: str) -> None:
        self.source = source

    def initialise(self, runner: Runner, model: Any, device: torch.device) -> None:
        checkpoint = InitialWeights.parse(self.source).read(model.backbone.arch_record)
        source = load_source(checkpoint).to(device)
        is_growing = fits_into(source.arch, model.backbone.arch)
        count = _GROWING_CROPS if is_growing else _SHRINKING_CROPS
        images = model.normalise(random_crops(runner, count, device))
        (grow if is_growing else shrink)(source, model.backbone, images)
        if isinstance(model, ClassifierDistiller) and is_growing:
            model.keep_classifier(checkpoint.state)


@HOOKS.register_module()
class CalibrationHook(_InitialisingHook):
    """Calibrates a ``ClassifierDistiller``.

    Args:
        inherit: First build the backbone from the teacher's weights.
        crops: The number of crops to fit on. By default, as many as fit into 6 GB on a CPU, or
            into 40% of a GPU's memory.
    """

    priority = "BELOW_NORMAL"  # After GrowHook.

    def __init__(self, inherit: bool, crops: int | None = None) -> None:
        self.inherit = inherit
        self.crops = crops

    def initialise(self, runner: Runner, model: Any, device: torch.device) -> None:
        crop_size = runner.train_dataloader.dataset.crop_size
        count = self.crops or max(2, _pixel_budget(device) // crop_size**2)
        pixels = random_crops(runner, count, device)
        runner.logger.info(f"Fitting the student to the teacher on {len(pixels)} crops.")
        importance = model.teacher.importance(pixels[:_IMPORTANCE_CROPS])
        if self.inherit:
            inherit(model.backbone, model.teacher, importance, pixels, model.normalise)
        enlarge_streams(model.backbone, FOR_DISTILLING.stream)
        rescale(model.backbone, FOR_DISTILLING)
        model.calibrate(pixels, importance)


def _eagerly(runner: Runner) -> AbstractContextManager[object]:
    """Bypass compiled blocks, which may ignore the forward hooks that the fits add."""
    if ConfigKey.COMPILE_BACKBONE.get(runner.cfg) and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def _pixel_budget(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_PIXEL
    return _CPU_PIXELS


def random_crops(runner: Runner, count: int, device: torch.device) -> Tensor:
    """Return up to ``count`` training crops, of different images if possible, from 0 to 1."""
    dataset = runner.train_dataloader.dataset
    indices = torch.randperm(len(dataset)).repeat(_CROPS_PER_IMAGE)[:count]
    crops = [dataset[index]["inputs"] for index in indices.tolist()]
    return torch.stack(crops).to(device) / 255
