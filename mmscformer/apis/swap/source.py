"""A config as plain nested dicts: looking through it, and comparing two."""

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
    """The class's own name, without a scope or module."""
    return str((node or {}).get("type", "")).rpartition(".")[2]


def as_list(parts: Any) -> list[Any]:
    """A neck, head or scheduler may be one, several or none."""
    return list(parts) if isinstance(parts, list | tuple) else [parts] if parts else []


def dicts_in(node: object, path: str) -> Iterator[tuple[str, Settings]]:
    """Every dict at or below ``node``, with its dotted path. Parents come first."""
    if isinstance(node, dict):
        yield path, node
    if isinstance(node, dict | list | tuple):
        for key, child in list(node.items() if isinstance(node, dict) else enumerate(node)):
            yield from dicts_in(child, f"{path}.{key}")


def plain(node: Any) -> Any:
    """A copy that shares nothing: a config often names one dict in two places."""
    if isinstance(node, Mapping):
        return {key: plain(value) for key, value in node.items() if key != "_scope_" or value}
    return type(node)(map(plain, node)) if isinstance(node, list | tuple) else node


def overrides(old: Settings, new: Settings) -> Settings:
    """The least that a config which inherits ``old`` has to say, to become ``new``."""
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
