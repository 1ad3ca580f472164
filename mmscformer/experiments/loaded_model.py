"""Loads a trained config or a timm model behind one interface, for the experiments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..checkpoint.load_timm import Normalised, load_timm_model
from ..checkpoint.reading import run_of
from ..checkpoint.records import RunRecord
from ..data.classes import is_imagenet
from ..engine.config import ConfigSource
from ..errors import ConfigError
from ..extras import require
from ..fileio import PathLike
from ..inference.load_model import input_normalisation
from ..inference.opening import is_config, is_timm_model, open_model
from ..tasks import task_of


@dataclass(frozen=True)
class LoadedModel:
    """A frozen model in eval mode.

    Attributes:
        name: The name shown in titles and reports.
        backbone: The backbone, or the whole timm model. It takes RGB values in [0, 1].
        classifier: Maps the same inputs to logits. It is None unless the model is a classifier.
        outputs: The number of logits.
        classes: The class names, where they are known.
        run: The record of the training run, where there is one.
    """

    name: str
    backbone: Normalised
    classifier: Normalised | None
    outputs: int = 0
    classes: list[str] | None = None
    run: RunRecord | None = None

    def caption(self, label: int) -> str:
        """Return a class's name, in English for ImageNet's classes. -1 stands for no class."""
        if label < 0:
            return "feature length"
        if is_imagenet(self.classes, self.outputs):
            return require("timm.data").ImageNetInfo().index_to_description(label).split(",")[0]
        return self.classes[label] if self.classes else f"class {label}"


def load_model_or_timm(
    model: ConfigSource, checkpoint: PathLike | None, cfg_options: Mapping[str, Any] | None = None
) -> LoadedModel:
    """Load a checkpoint alone, a config with its checkpoint, or a timm model."""
    if checkpoint is None and is_config(model):
        raise ConfigError("A config needs its CHECKPOINT after it. Or give the checkpoint alone.")
    if checkpoint is None and is_timm_model(model):
        if cfg_options:
            raise ConfigError(f"--cfg-options changes a config, and {model} is a timm model.")
        timm_model = load_timm_model(str(model))
        whole = Normalised.from_timm(timm_model)
        classifier = whole if timm_model.num_classes else None
        return LoadedModel(str(model), whole, classifier, timm_model.num_classes)
    opened = open_model(model, checkpoint, cfg_options)
    trained = opened.load()
    network = trained.model.requires_grad_(False)

    def normalised(module: nn.Module) -> Normalised:
        return Normalised(module, *input_normalisation(network))

    return LoadedModel(
        opened.name + task_of(trained.cfg).backbone_suffix,
        normalised(network.backbone),
        normalised(network) if trained.outputs else None,
        trained.outputs,
        trained.classes,
        run_of(trained.meta),
    )
