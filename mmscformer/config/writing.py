"""Writes settings as a config that a person can read, and in which text stays text."""

from collections.abc import Mapping
from pathlib import Path

from ..files import atomic_write
from .reading import escape_templates

_WIDTH = 100


class Variable(str):
    """The name of something set earlier in the config."""


def literal(value: object, indent: int = 0, lead: int = 0) -> str:
    """Python for a value: on one line if that fits after ``indent`` + ``lead`` columns."""
    if isinstance(value, Variable):
        return str(value)
    if isinstance(value, Mapping):
        is_named = all(key.isidentifier() for key in value)
        opening, closing = ("dict(", ")") if is_named else ("{", "}")
        keys = {f"{k}=" if is_named else f"{literal(k)}: ": v for k, v in value.items()}
        items = [key + literal(item, indent + 4, len(key)) for key, item in keys.items()]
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


def write_config(path: Path, sections: Mapping[str, Mapping[str, object]]) -> None:
    """Write each section's settings under its comment, which must be our words, not the user's."""
    blocks = []
    for comment, settings in sections.items():
        lines = [f"# {line}" for line in comment.splitlines()]
        lines += [
            f"{name} = {literal(value, lead=len(name) + 3)}" for name, value in settings.items()
        ]
        blocks.append("\n".join(lines) + "\n")
    with atomic_write(path) as file:
        file.write("\n".join(blocks).encode())
