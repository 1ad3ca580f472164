"""Finds and reads a config: a path, or the name of a bundled one."""

import copy
import difflib
import os
import re
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from mmengine.config import Config

from ..compat.config_bases import BUNDLED_DIR, PREFIX, bundled_base
from ..errors import ConfigError, UserError
from ..extras import require
from .datasets import set_data_root
from .options import apply_options

ConfigSource: TypeAlias = str | os.PathLike[str] | Config

_TOOLBOXES = ("mmdet", "mmseg", "mmpretrain")


def bundled_configs() -> list[str]:
    """The names of the configs that come with the package."""
    return sorted(path.stem for path in BUNDLED_DIR.glob("*.py"))


def find_config(name: str | os.PathLike[str]) -> Path:
    if str(name).startswith(PREFIX):
        return bundled_base(str(name))
    path = Path(name).expanduser()
    if path.is_file():
        return path
    stem = path.name.removesuffix(".py")
    if str(path.parent) in (".", "configs") and stem in bundled_configs():
        return BUNDLED_DIR / f"{stem}.py"
    nearest = difflib.get_close_matches(stem, bundled_configs(), n=1)
    hint = f"The nearest bundled one is {nearest[0]}." if nearest else ""
    raise ConfigError(
        f"{name} is neither a file nor a bundled config. "
        + (hint or f"The bundled ones are {', '.join(bundled_configs())}.")
    )


def load_config(
    config: ConfigSource,
    cfg_options: Mapping[str, Any] | None = None,
    data_root: str | os.PathLike[str] | None = None,
) -> Config:
    """Return a config with the options checked and applied. A Config passed in is not changed."""
    cfg = copy.deepcopy(config) if isinstance(config, Config) else _read(find_config(config))
    if cfg.get("default_scope") in _TOOLBOXES:
        require(f"{cfg.default_scope}.models")
    options = dict(cfg_options or {})
    root_option = options.pop("data_root", None)
    if data_root is not None and root_option is not None:
        raise ConfigError("Give either --data-root or --cfg-options data_root=..., not both.")
    if (data_root := data_root or root_option) is not None:
        set_data_root(cfg, str(data_root))
    apply_options(cfg, options)
    return cfg


def default_work_dir(cfg: Config) -> Path:
    return Path(cfg.get("work_dir") or Path("work_dirs", Path(cfg.filename or "run").stem))


def escape_templates(source: str) -> str:
    """Respell ``{{`` in the strings of Python source, or mmengine would expand it."""
    return source.replace("{{", r"\x7b\x7b")


def _read(path: Path) -> Config:
    if path.suffix not in (".py", ".json", ".yaml", ".yml"):
        raise ConfigError(f"{path} is not a config: expected a .py file. CONFIG comes first.")
    try:
        return Config.fromfile(path)
    except UserError:
        raise
    except Exception as error:  # A config is a program, and can raise anything.
        if isinstance(error, ImportError):
            _require_toolboxes(path, set())
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.absolute())]
        line = error.lineno if isinstance(error, SyntaxError) else next(reversed(lines), None)
        cause = error.__cause__ or error
        raise ConfigError(
            f"Cannot read the config {path}{f', line {line}' if line else ''}: "
            f"{type(cause).__name__}: {getattr(cause, 'msg', cause)}"
        ) from error


def _require_toolboxes(path: Path, seen: set[Path]) -> None:
    """Raise with the install command, if it or a base of it inherits from an absent toolbox."""
    seen.add(path.resolve())
    for scope, name in re.findall(rb"""["'](?:(\w+)::)?([^"'\n]+\.py)["']""", path.read_bytes()):
        base = (BUNDLED_DIR if scope == b"mmscformer" else path.parent) / os.fsdecode(name)
        if scope.decode() in _TOOLBOXES:
            require("pkg_resources")  # Through which mmengine finds it.
            require(scope.decode())
        elif base.is_file() and base.resolve() not in seen:
            _require_toolboxes(base, seen)
