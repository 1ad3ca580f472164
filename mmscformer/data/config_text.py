"""Writes settings as a config that a person can read, and in which text stays text."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..atomic import atomic_write
from ..engine.config import escape_templates
from ..errors import ConfigError

_WIDTH = 100


class Variable(str):
    """The name of something set earlier in the config."""


def literal(value: Any, indent: int = 0, lead: int = 0) -> str:
    """Python for a value: on one line if that fits after ``indent`` + ``lead`` columns."""
    if isinstance(value, Variable):
        return str(value)
    if isinstance(value, Mapping):
        opening, closing = "dict(", ")"
        items = [f"{k}={literal(v, indent + 4, len(k) + 1)}" for k, v in value.items()]
    elif isinstance(value, list | tuple):
        opening, closing = "[]" if isinstance(value, list) else "()"
        items = [literal(item, indent + 4) for item in value]
    else:
        return escape_templates(repr(value))
    comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
    line = f"{opening}{', '.join(items)}{comma}{closing}"
    if "\n" not in line and indent + lead + len(line) < _WIDTH:
        return line
    body = "".join(f"{' ' * (indent + 4)}{item},\n" for item in items)
    return f"{opening}\n{body}{' ' * indent}{closing}"


def check_target(path: str | os.PathLike[str], force: bool) -> Path:
    """Fail before the data is read, and never replace a file unasked."""
    path = Path(path).expanduser()
    if path.suffix != ".py":
        raise ConfigError(f"A config's name must end in .py, not {path}.")
    if path.exists() and not force:
        raise ConfigError(f"{path} exists. Choose another name, or replace it with --force.")
    return path


def write_config(path: Path, sections: Mapping[str, Mapping[str, Any]]) -> None:
    """Write each section's settings under its comment, which must be our words, not the user's."""
    blocks = []
    for comment, settings in sections.items():
        lines = [f"# {line}" for line in comment.splitlines()]
        lines += [
            f"{name} = {literal(value, lead=len(name) + 3)}" for name, value in settings.items()
        ]
        blocks.append("\n".join(lines) + "\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write("\n".join(blocks).encode())
