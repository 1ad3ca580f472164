"""Finds, reads and writes configs."""

import copy
import difflib
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from keyword import iskeyword
from pathlib import Path
from typing import Any, TypeAlias

from mmengine.config import Config
from torch import nn

from ..backbones.registered import StagedBackbone
from ..bundled import BUNDLED_DIR, PREFIX, bundled_base
from ..errors import ConfigError, UserError
from ..extras import gc_disabled, require
from ..fileio import atomic_write, expands_home
from .datasets import set_data_root
from .options import apply_options

ConfigSource: TypeAlias = str | os.PathLike[str] | Config
_TOOLBOXES = ("mmdet", "mmseg", "mmpretrain")
_LINE_LENGTH = 100


def bundled_configs() -> list[str]:
    """Return the names of the configs that come with the package."""
    return sorted(path.stem for path in BUNDLED_DIR.glob("*.py"))


def find_config(name: str | os.PathLike[str]) -> Path:
    if str(name).startswith(PREFIX):
        return bundled_base(str(name))
    path = Path(name)
    if path.is_file():
        return path
    stem = path.name.removesuffix(".py")
    if str(path.parent) in (".", "configs") and stem in bundled_configs():
        return BUNDLED_DIR / f"{stem}.py"
    nearest = difflib.get_close_matches(stem, bundled_configs(), n=1)
    if nearest:
        hint = f"The nearest bundled one is {nearest[0]}."
    else:
        hint = f"The bundled ones are {', '.join(bundled_configs())}."
    raise ConfigError(f"{name} is neither a file nor a bundled config. {hint}")


@expands_home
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
    data_root = data_root or root_option
    if data_root is not None:
        set_data_root(cfg, str(data_root))
    apply_options(cfg, options)
    return cfg


def default_work_dir(cfg: Config) -> Path:
    return Path(cfg.get("work_dir") or Path("work_dirs", Path(cfg.filename or "run").stem))


def escape_templates(source: str) -> str:
    """Escape ``{{`` in Python source's string literals, where mmengine would see a template."""
    return source.replace("{{", r"\x7b\x7b")


def _read(path: Path) -> Config:
    if path.suffix not in (".py", ".json", ".yaml", ".yml"):
        raise ConfigError(f"{path} is not a config: expected a .py file. CONFIG comes first.")
    try:
        with gc_disabled():  # Its custom_imports import a toolbox.
            return Config.fromfile(path)
    except UserError:
        raise
    except Exception as error:  # A config is a program, and can raise anything.
        _raise_if_from_import(error)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.absolute())]
        line = error.lineno if isinstance(error, SyntaxError) else next(reversed(lines), None)
        cause = error.__cause__ or error
        raise ConfigError(
            f"Cannot read the config {path}{f', line {line}' if line else ''}: "
            f"{type(cause).__name__}: {getattr(cause, 'msg', cause)}"
        ) from error


def _raise_if_from_import(error: BaseException) -> None:
    """If a module raised ``error`` while it was being imported, raise an error that names it."""
    places = [
        f"{frame.f_globals['__name__']} ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        # A config also runs as "<module>", but it has no spec.
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__")
    ]
    if places:
        raise UserError(
            f"Cannot import {places[-1]}: {type(error).__name__}: {error}\n"
            "Check that the packages it uses are installed, in versions that it supports. "
            "MMSCFORMER_DEBUG=1 shows the traceback."
        ) from error
    if isinstance(error, ImportError) and error.__context__:  # mmengine wraps these twice.
        _raise_if_from_import(error.__context__)


class Variable(str):
    """The name of a variable defined earlier in the config. It is written without quotes."""


def literal(value: object, indent: int = 0, lead: int = 0) -> str:
    """Return a value as Python source, on one line if it fits after ``indent + lead`` columns."""
    if isinstance(value, Variable):
        return str(value)
    if isinstance(value, Mapping):
        is_named = all(isinstance(k, str) and k.isidentifier() and not iskeyword(k) for k in value)
        opening, closing = ("dict(", ")") if is_named else ("{", "}")
        keys = {f"{k}=" if is_named else f"{literal(k)}: ": v for k, v in value.items()}
        items = [key + literal(item, indent + 4, len(key)) for key, item in keys.items()]
    elif isinstance(value, list | tuple):
        opening, closing = "[]" if isinstance(value, list) else "()"
        items = [literal(item, indent + 4) for item in value]
    else:
        return escape_templates(repr(value)) if isinstance(value, str) else str(value)
    comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
    line = f"{opening}{', '.join(items)}{comma}{closing}"
    if "\n" not in line and indent + lead + len(line) < _LINE_LENGTH:
        return line
    body = "".join(f"{' ' * (indent + 4)}{item},\n" for item in items)
    return f"{opening}\n{body}{' ' * indent}{closing}"


class QuickConfig(Config):
    """A Config that formats itself without yapf, which takes minutes for long lists of classes."""

    @classmethod
    def of(cls, cfg: Config) -> "QuickConfig":
        quick = cls()
        quick.__setstate__(cfg.__getstate__())
        return quick

    @property
    def pretty_text(self) -> str:
        settings = sorted(self.to_dict().items())
        return "".join(f"{k} = {literal(value, lead=len(k) + 3)}\n" for k, value in settings)


def write_config(path: Path, sections: Mapping[str, Mapping[str, object]]) -> None:
    """Write each section under its key as a comment. Keys are not escaped: pass no user input."""
    blocks = []
    for comment, settings in sections.items():
        lines = [f"# {line}" for line in comment.splitlines()]
        lines += [
            f"{name} = {literal(value, lead=len(name) + 3)}" for name, value in settings.items()
        ]
        blocks.append("\n".join(lines) + "\n")
    with atomic_write(path) as file:
        file.write("\n".join(blocks).encode())


@contextmanager
def explain_build_errors() -> Iterator[None]:
    """Turn the KeyError of an unknown type or the TypeError of a bad argument into ConfigError."""
    try:
        yield
    except (KeyError, TypeError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise ConfigError(
            f"The config's model cannot be built: {' '.join(map(str, error.args))} "
            f"({type(error).__name__} at {Path(frame.filename).name}:{frame.lineno})\nCheck the "
            "spelling. When you replace a part with one of another type, give it _delete_=True."
        ) from error


def check_neck_fits(model: nn.Module) -> None:
    """Raise ConfigError if an FPN's ``in_channels`` do not fit, as after a change of ``arch``.

    Other necks are not checked, because ``in_channels`` has other meanings there.
    """
    backbone: Any = getattr(model, "backbone", None)
    neck: Any = getattr(model, "neck", None)
    if isinstance(backbone, StagedBackbone) and type(neck).__name__ == "FPN":
        used = slice(neck.start_level, neck.backbone_end_level)
        widths = list(backbone.out_channels)
        if len(widths) != len(neck.in_channels) or widths[used] != list(neck.in_channels[used]):
            raise ConfigError(
                f"The neck expects feature maps with {neck.in_channels} channels, but the backbone "
                f"outputs {widths}. Set model.neck.in_channels={','.join(map(str, widths))}."
            )
