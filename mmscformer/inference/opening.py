"""Decides what a command's model arguments name, and opens it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..checkpoint.load_timm import is_timm_name
from ..checkpoint.reading import Checkpoint
from ..engine.config import ConfigSource, bundled_configs, load_config
from ..errors import ConfigError
from ..fileio import PathLike
from .backend import is_model, is_onnx
from .load_model import TrainedModel, load_trained, read_whole_model
from .stored_config import stored_config


@dataclass(frozen=True)
class OpenedModel:
    """A toolbox's model before it is built: its config, and its weights unless they are random."""

    cfg: Config
    weights: Checkpoint | None

    @property
    def name(self) -> str:
        """A short name, for titles and tables."""
        file = self.cfg.filename or (self.weights.name if self.weights else "model")
        return Path(file).stem

    def load(self) -> TrainedModel:
        return load_trained(self.cfg, self.weights)


def is_config(model: object) -> bool:
    """Return whether ``model`` is a Config, a config's path or a bundled config's name."""
    return isinstance(model, Config) or str(model).endswith(".py") or model in bundled_configs()


def is_timm_model(model: object) -> bool:
    """Return whether a lone argument is in a form that ``load_timm_model`` takes.

    That is anything but a config or a model file, and also NAME=FILE, or a file that lies beside
    a config.json of timm's.
    """
    if is_config(model):
        return False
    if not is_model(model):
        return True
    file = Path(str(model))
    name, has_file, _ = str(model).partition("=")
    if has_file and not file.exists():
        return is_timm_name(name)
    with suppress(OSError, ValueError, TypeError):
        if "architecture" in json.loads(file.with_name("config.json").read_bytes()):
            return "cfg" not in Checkpoint.read_metadata(file).meta
    return False


def open_model(
    model: ConfigSource,
    checkpoint: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> OpenedModel:
    """Read a config and its checkpoint, a checkpoint alone, or a config alone.

    Args:
        model: A config in any form, or a checkpoint that holds its config.
        checkpoint: After a config: a path, a URL, hf://owner/repo/file or 'starter'.
        cfg_options: Config overrides, by dotted key.
    """
    for source in (model, checkpoint):
        if is_onnx(source):
            raise ConfigError(
                f"{source} is exported already. Give the checkpoint that it came from."
            )
    if checkpoint is None and not is_config(model):
        weights = Checkpoint.read(str(model))
        return OpenedModel(load_config(stored_config(weights), cfg_options), weights)
    cfg = load_config(model, cfg_options)
    return OpenedModel(cfg, None if checkpoint is None else read_whole_model(cfg, checkpoint))
