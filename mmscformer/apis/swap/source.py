"""Reads the source config as plain nested dicts, and searches and compares such dicts."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ...engine.config import load_config
from ...errors import ConfigError
from ...extras import require
from ...fileio import PathLike

Settings = dict[str, Any]
_ABSENT = object()
TOOLBOXES = ("mmdet", "mmseg")


def type_of(node: Mapping[str, Any] | None) -> str:
    """Return the class name in ``type``, without a scope or module."""
    return str((node or {}).get("type", "")).rpartition(".")[2]


def as_list(parts: Any) -> list[Any]:
    """Return a list, given one neck, head or scheduler, several of them, or None."""
    if isinstance(parts, list | tuple):
        return list(parts)
    return [parts] if parts else []


def dicts_in(node: object, path: str) -> Iterator[tuple[str, Settings]]:
    """Yield every dict at or below ``node``, with its dotted path. Parents come first."""
    if isinstance(node, dict):
        yield path, node
    if isinstance(node, dict | list | tuple):
        for key, child in list(node.items() if isinstance(node, dict) else enumerate(node)):
            yield from dicts_in(child, f"{path}.{key}")


def plain_copy(node: Any) -> Any:
    """Return a deep copy in plain dicts. A dict that the config uses twice is copied twice."""
    if isinstance(node, Mapping):
        return {key: plain_copy(value) for key, value in node.items() if key != "_scope_" or value}
    return type(node)(map(plain_copy, node)) if isinstance(node, list | tuple) else node


def overrides(old: Settings, new: Settings) -> Settings:
    """Return the minimal settings that turn a config inheriting from ``old`` into ``new``."""
    changed: Settings = {}
    for key, value in new.items():
        before = old.get(key, _ABSENT)
        if value == before:
            continue
        if isinstance(value, dict) and isinstance(before, dict):
            keeps_keys = before.keys() - {"_scope_"} <= value.keys()
            value = overrides(before, value) if keeps_keys else {"_delete_": True, **value}
        elif isinstance(value, dict) and before not in (_ABSENT, None):
            value = {"_delete_": True, **value}
        changed[key] = value
    return changed


@dataclass(frozen=True)
class SourceConfig:
    """A config's file and settings. One in mmengine's pure-Python style cannot be inherited."""

    path: Path
    settings: Settings
    files: list[Path]  # The config and all of its bases, the nearest first.
    is_inheritable: bool


def stock_folder(toolbox: str) -> Path | None:
    spec = find_spec(toolbox)
    return Path(spec.origin).resolve().parent / ".mim/configs" if spec and spec.origin else None


def read_source(config: PathLike) -> SourceConfig:
    toolbox, is_stock, name = os.fspath(config).partition("::")
    if is_stock and toolbox in TOOLBOXES:
        require(toolbox)
        config = Path(stock_folder(toolbox) or "", name)
        if not config.is_file():
            raise ConfigError(f"{toolbox} has no config {name}: there is no {config}.")
    cfg = load_config(config)
    path, settings = Path(cfg.filename).resolve(), plain_copy(cfg.to_dict())
    if not isinstance(settings.get("model"), dict):
        raise ConfigError(f"{config} has no model.")
    is_inheritable = isinstance(cfg.model.get("type", ""), str)
    if not is_inheritable:  # to_dict() has turned its classes into dotted names.
        settings["default_scope"] = settings["model"]["type"].partition(".")[0]
    if settings.get("default_scope") not in TOOLBOXES:
        raise ConfigError(
            f"{config} has default_scope={settings.get('default_scope')!r}, and swap takes "
            "mmdet's and mmseg's configs. For a classifier, see docs/backbone.md."
        )
    # In cfg.text, mmengine puts each file's path on a line before its contents.
    bases = [Path(line) for line in cfg.text.splitlines() if os.path.isabs(line)]  # noqa: PTH117
    files = [path, *(base.resolve() for base in reversed(bases))]
    return SourceConfig(path, settings, files, is_inheritable)


def base_references(source: SourceConfig, folder: Path) -> list[str]:
    """Return the ways to name ``source`` in a ``_base_`` in ``folder``, most portable first."""
    for toolbox in TOOLBOXES:
        stock = stock_folder(toolbox)
        if stock and source.path.is_relative_to(stock):
            return [f"{toolbox}::{source.path.relative_to(stock).as_posix()}", str(source.path)]
    if source.path.drive != folder.resolve().drive:
        return [str(source.path)]
    # mmengine resolves ".." textually, which is wrong behind a symlink. The full path then works.
    relative = Path(os.path.relpath(source.path, folder.resolve())).as_posix()
    return [relative, str(source.path)]


def has_settings(cfg: Config, expected: Settings) -> bool:
    """Return whether ``cfg`` equals ``expected``, ignoring ``_scope_`` keys."""
    both = [plain_copy(cfg.to_dict()), plain_copy(expected)]
    for _, part in dicts_in(both, ""):
        part.pop("_scope_", None)
    return both[0] == both[1]


def resolve_teacher_config(settings: Settings) -> bool:
    """Point ``teacher_config`` into the installed toolbox, and return whether it changed.

    Stock configs give that path relative to the root of the toolbox's repository.
    """
    name = settings["model"].get("teacher_config")
    stock = stock_folder(settings["default_scope"])
    if not (stock and isinstance(name, str)) or Path(name).is_file():
        return False
    installed = stock.parent / name
    if not installed.is_file():
        return False
    settings["model"]["teacher_config"] = str(installed)
    return True
