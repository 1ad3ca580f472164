"""A model to examine, ours or timm's, behind one interface."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config
from torch import nn

from .engine.config import ConfigSource, bundled_configs
from .engine.run_record import run_of
from .errors import ConfigError
from .extras import require
from .paths import PathLike
from .timm_loading import Normalised, load_timm_model
from .trained import load_trained, normalisation_of


@dataclass(frozen=True)
class Subject:
    """A frozen model in eval mode.

    Attributes:
        name: For titles and reports.
        trunk: From RGB values between 0 and 1, through the backbone, or the whole timm model.
        classifier: From the same values to logits; None for other kinds of model.
        outputs: The number of logits.
        classes: Their names, where they are known.
        run: The record of the training run, where there is one.
    """

    name: str
    trunk: Normalised
    classifier: Normalised | None
    outputs: int = 0
    classes: list[str] | None = None
    run: dict[str, Any] | None = None

    def caption(self, label: int) -> str:
        """A class's name, in words for ImageNet's. -1 stands for no class."""
        if label < 0:
            return "feature length"
        if self.outputs == 1000 and (not self.classes or self.classes[0] == "n01440764"):
            return require("timm.data").ImageNetInfo().index_to_description(label).split(",")[0]
        return self.classes[label] if self.classes else f"class {label}"


def names_config(model: ConfigSource) -> bool:
    return isinstance(model, Config) or str(model).endswith(".py") or model in bundled_configs()


def load_subject(
    model: ConfigSource, checkpoint: PathLike | None, cfg_options: Mapping[str, Any] | None = None
) -> Subject:
    """``model`` is a config, or without a checkpoint what ``load_timm_model`` takes."""
    if checkpoint is None:
        if names_config(model):
            raise ConfigError("A config needs its CHECKPOINT after it. Only timm models go alone.")
        if cfg_options:
            raise ConfigError(f"--cfg-options changes a config, and {model} is a timm model.")
        whole = Normalised.from_timm(loaded := load_timm_model(str(model)))
        return Subject(str(model), whole, whole if loaded.num_classes else None, loaded.num_classes)
    trained = load_trained(model, checkpoint, cfg_options)
    network: Any = trained.model.requires_grad_(False)

    def normalised(module: nn.Module) -> Normalised:
        return Normalised(module, *normalisation_of(network))

    remark = " (visible stem)" if hasattr(network, "infrared_stem") else ""
    return Subject(
        Path(trained.cfg.filename or checkpoint).stem + remark,
        normalised(network.backbone),
        normalised(network) if trained.outputs else None,
        trained.outputs,
        trained.classes,
        run_of(trained.meta),
    )
