"""A config as plain nested dicts: looking through it, and comparing two."""

from collections.abc import Iterator, Mapping
from typing import Any

Settings = dict[str, Any]
_ABSENT = object()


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
