"""The two records of ``init``: the setup that the user chose, and the plan made for their data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from ...backbones.arguments import resolve_arch
from ...backbones.registered import SCFormer
from ...backbones.scformer import SCFORMER_VARIANTS
from ...checkpoint.initial_weights import RANDOM_WEIGHTS, InitialWeights
from ...checkpoint.loading import BACKBONE
from ...checkpoint.reading import Checkpoint
from ...checkpoint.records import RunRecord, value_at
from ...checkpoint.state import strip_prefix
from ...checkpoint.trained_on import TrainedOn
from ...errors import CheckpointError, ConfigError
from ...fileio import PathLike
from ...inference.load_model import limited_to
from ...inference.stored_config import stored_model
from ...text import normalize_name

_DEFAULT_ARCH = "s"


@dataclass(frozen=True)
class Setup:
    """All that is settled before the data is read.

    Attributes:
        device: What to plan for: 'cpu' or 'cuda'.
        seed: For the held-out split and for training.
        size: The long side of the images that the model sees, if the user chose it.
        flip: Whether to flip images in training, if the user chose.
        arch: A variant's name, or a custom shape.
        backbone_weights: What the backbone's ``init_cfg`` loads.
        source: A trained model whose neck and heads will be loaded, and so decide their widths.
        heads_only: Whether the backbone of ``source`` is left out.
        trained_on: The images that any of the initial weights have seen.
        earlier_run: The record of the run that made those weights.
    """

    device: str
    seed: int = 0
    size: int | None = None
    flip: bool | None = None
    arch: str | Mapping[str, object] = _DEFAULT_ARCH
    backbone_weights: InitialWeights = RANDOM_WEIGHTS
    source: Checkpoint | None = None
    heads_only: bool = False
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    earlier_run: RunRecord | None = None

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def max_side(self) -> int:
        """The longest side of an image that the device can afford."""
        return 640 if self.on_cpu else 1333

    @property
    def widths(self) -> list[int]:
        return list(resolve_arch(self.arch, SCFORMER_VARIANTS, "SCFormer").channels)

    @property
    def loads_whole_model(self) -> bool:
        return self.source is not None and not self.heads_only

    @property
    def is_fine_tuning(self) -> bool:
        """Whether the backbone starts from weights."""
        return not self.backbone_weights.is_random or self.loads_whole_model

    @property
    def can_use_starter_heads(self) -> bool:
        return self.backbone_weights.is_starter and not self.source

    def source_width(self, layer: str) -> int | None:
        """Return the number of outputs of a layer of ``source``, or None if it has none such."""
        weight = self.source.state.get(f"{layer}.weight") if self.source else None
        return None if weight is None else len(weight)

    def source_setting(self, dotted_key: str) -> Any:
        """Return a setting of the source's model config, or None if it does not record one."""
        return value_at(self._source_model, dotted_key)

    @cached_property
    def _source_model(self) -> object:
        if self.source is None:
            return None
        return value_at(self.source.run, "recipe.model") or stored_model(self.source)

    def class_order(self, names: Sequence[str]) -> list[str]:
        """Return the names with the source's classes first, in its order, and new ones last."""
        known = self.source.classes if self.source else None
        position = {normalize_name(name): label for label, name in enumerate(known or ())}
        return sorted(names, key=lambda name: position.get(normalize_name(name), len(position)))


@dataclass(frozen=True)
class Plan:
    """The parts of a config that depend on the task and the data.

    Attributes:
        title: The model's name.
        base: The toolbox, its model config, and our package for it.
        data_root: The folder that the datasets' paths start from.
        classes: In label order.
        sizes: ``scale`` and ``crop``, the variables that the pipelines refer to.
        model: The changes to the toolbox's model.
        class_layers: The layers with per-class outputs, and their rows per class.
        datasets: The training and validation datasets' configs.
        num_images: In each of those.
        data_comment: The config's comment above the dataloaders.
        evaluator: The metric's config.
        metric: The score that picks the best checkpoint.
        batch_size: Images in a step.
        max_batch_size: The number to take instead, if it is larger and the GPU has the memory.
        lr: The learning rate.
        choices: What was chosen, in words.
        notes: What was noticed in the data.
        size_comment: The config's comment above ``sizes``.
        backbone_lr_mult: In fine-tuning, the backbone's learning rate over the heads'.
        muon_period: In fine-tuning, Muon's ``period``.
        backbone_period: The backbone's, if it is longer.
        cpu_epochs: The default length of fine-tuning on a CPU.
        has_starter_heads: Whether the neck and heads start from the starter heads.
    """

    title: str
    base: tuple[str, str, str]
    data_root: str
    classes: list[str]
    sizes: dict[str, tuple[int, int]]
    model: dict[str, Any]
    class_layers: dict[str, int]
    datasets: tuple[dict[str, Any], dict[str, Any]]
    num_images: tuple[int, int]
    data_comment: str
    evaluator: dict[str, object]
    metric: str
    batch_size: int
    lr: float
    choices: list[str]
    notes: list[str]
    size_comment: str = "Images are resized to fit into `scale`: (long side, short side)."
    backbone_lr_mult: float = 0.1
    muon_period: int = 1
    backbone_period: int = 1
    cpu_epochs: int = 12
    has_starter_heads: bool = False
    max_batch_size: int = 0


class LabelledData(Protocol):
    def plan(self, setup: Setup) -> Plan:
        """Read the files and plan a run, or raise a DataError that lists all their problems."""


def absolute(path: PathLike) -> str:
    return str(Path(path).expanduser().resolve())


def with_initial_weights(
    setup: Setup,
    arch: str | None,
    pretrained: bool,
    from_checkpoint: PathLike | None,
    heads_from: PathLike | None,
) -> Setup:
    """Return ``setup`` with the variant and the weights that these arguments of ``init`` choose."""
    if arch is not None:
        resolve_arch(arch, SCFORMER_VARIANTS, "SCFormer")
        arch = arch.lower()
    weights = InitialWeights.parse(pretrained)
    if from_checkpoint is not None:
        if not pretrained:
            raise ConfigError("--no-pretrained starts at random, and --from does not. Choose one.")
        weights = InitialWeights.parse(from_checkpoint).absolute()
    if weights.variant and arch not in (None, weights.variant):
        raise ConfigError(f"--from {weights.source} is not for --arch {arch}. Leave one out.")
    if weights.is_random or weights.is_starter:
        arch = arch or weights.variant or _DEFAULT_ARCH
        weights = InitialWeights.parse(weights.is_starter)
        setup = replace(setup, arch=arch, backbone_weights=weights)
    else:
        setup = _continuing(setup, weights.read(), arch)
    heads = InitialWeights.parse(heads_from).absolute()
    if heads.is_random:
        return setup
    if setup.source:
        raise ConfigError("--from and --heads-from would both fill the heads. Choose one.")
    if heads.is_starter:
        if not setup.can_use_starter_heads:
            raise ConfigError(
                "The starter heads belong to the backbone's starter weights. Start from those, "
                "or leave --heads-from out."
            )
        return setup
    source = heads.read()
    return replace(_knowing(setup, source), source=source, heads_only=True)


def _knowing(setup: Setup, checkpoint: Checkpoint) -> Setup:
    """Return ``setup`` with what a checkpoint records of its training."""
    trained_on = setup.trained_on | checkpoint.trained_on
    return replace(setup, trained_on=trained_on, earlier_run=setup.earlier_run or checkpoint.run)


def _continuing(setup: Setup, checkpoint: Checkpoint, wanted_arch: str | None) -> Setup:
    in_whole_model = strip_prefix(checkpoint.state, BACKBONE)
    state = in_whole_model or checkpoint.state
    shape = dict(checkpoint.meta.get("arch") or {})
    family = shape.pop("type", None)
    variant = shape.pop("name", None)
    arch: str | Mapping[str, object] | None
    if family == SCFormer.family:
        arch = variant or shape  # A custom arch has no name.
    else:
        arch = SCFormer.variant_in(state)
    if not arch:
        raise CheckpointError(
            f"{checkpoint.name} holds no SCFormer variant, so it cannot be continued. To take only "
            "what fits of its neck and heads, give it with --heads-from."
        )
    if wanted_arch not in (None, arch):
        raise ConfigError(
            f"{checkpoint.name} holds {SCFormer.describe_variant(state)}, not --arch "
            f"{wanted_arch}. Leave --arch out, or take only its neck and heads with --heads-from."
        )
    if not isinstance(arch, str):
        with limited_to(checkpoint):
            SCFormer(arch)
    setup = replace(_knowing(setup, checkpoint), arch=arch)
    if in_whole_model and not checkpoint.is_warm_start:
        return replace(setup, source=checkpoint)
    return replace(setup, backbone_weights=InitialWeights(checkpoint.name))
