"""Reads the config to be swapped, and says how another one inherits from it."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mmengine.config import Config

from ..config.reading import load_config
from ..errors import ConfigError
from ..extras import require
from ..files import PathLike
from .settings import Settings, dicts_in, plain

TOOLBOXES = ("mmdet", "mmseg")


@dataclass(frozen=True)
class Source:
    """A config's file and settings. One in mmengine's pure-Python style cannot be inherited."""

    path: Path
    settings: Settings
    files: list[Path]  # Itself and all its bases.
    is_inheritable: bool


def stock_folder(toolbox: str) -> Path | None:
    spec = find_spec(toolbox)
    return Path(spec.origin).resolve().parent / ".mim/configs" if spec and spec.origin else None


def read_source(config: PathLike) -> Source:
    toolbox, is_stock, name = os.fspath(config).partition("::")
    if is_stock and toolbox in TOOLBOXES:
        require(toolbox)
        config = Path(stock_folder(toolbox) or "", name)
        if not config.is_file():
            raise ConfigError(f"{toolbox} has no config {name}: there is no {config}.")
    cfg = load_config(config)
    path, settings = Path(cfg.filename).resolve(), plain(cfg.to_dict())
    if not isinstance(settings.get("model"), dict):
        raise ConfigError(f"{config} has no model.")
    is_inheritable = isinstance(cfg.model.get("type", ""), str)
    if not is_inheritable:  # Its types are now dotted names.
        settings["default_scope"] = settings["model"]["type"].partition(".")[0]
    if settings.get("default_scope") not in TOOLBOXES:
        raise ConfigError(
            f"{config} has default_scope={settings.get('default_scope')!r}, and swap takes "
            "mmdet's and mmseg's configs. For a classifier, see docs/backbone.md."
        )
    # mmengine heads each file's text with its path.
    named = [Path(line) for line in cfg.text.splitlines() if os.path.isabs(line)]  # noqa: PTH117
    return Source(path, settings, [path, *(each.resolve() for each in named)], is_inheritable)


def names_as_base(source: Source, folder: Path) -> list[str]:
    """What ``_base_`` may call it from ``folder``, the most portable first."""
    for toolbox in TOOLBOXES:
        if (stock := stock_folder(toolbox)) and source.path.is_relative_to(stock):
            return [f"{toolbox}::{source.path.relative_to(stock).as_posix()}", str(source.path)]
    if source.path.drive != folder.resolve().drive:
        return [str(source.path)]
    # mmengine takes ".." off the path as it was typed, which is wrong past a link.
    relative = Path(os.path.relpath(source.path, folder.resolve())).as_posix()
    return [relative, str(source.path)]


def holds(cfg: Config, expected: Settings) -> bool:
    """Whether a config that was read back has these settings, in whichever scope."""
    both = [plain(cfg.to_dict()), plain(expected)]
    for _, part in dicts_in(both, ""):
        part.pop("_scope_", None)
    return both[0] == both[1]


def find_teacher(settings: Settings) -> bool:
    """Stock configs name a teacher's config from the root of the toolbox's repository."""
    name = settings["model"].get("teacher_config")
    stock = stock_folder(settings["default_scope"])
    if not (stock and isinstance(name, str)) or Path(name).is_file():
        return False
    if is_found := (stock.parent / name).is_file():
        settings["model"]["teacher_config"] = str(stock.parent / name)
    return is_found
