"""Applies ``--cfg-options``, refusing any key that would have no effect."""

import copy
import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.config import Config, ConfigDict

from ..errors import ConfigError
from .option_keys import TOP_LEVEL_KEYS, accepted_keys

_DELETE = "_delete_"


def apply_options(cfg: Config, options: Mapping[str, Any]) -> None:
    """Set dotted keys in ``cfg``. A key that starts with ``+`` is set unchecked."""
    if not (options := dict(_flatten(options))):
        return
    before = dict(copy.deepcopy(cfg).items())
    # Deletions go first, so that they do not take the new values with them.
    for key in sorted(options, key=lambda key: not key.endswith(_DELETE)):
        _assign(cfg, key.removeprefix("+").split("."), options[key], key)
    if {"train_dataloader.batch_size", "+train_dataloader.batch_size"} & options.keys():
        cfg.pop("default_batch_size", None)  # It is the user's choice now, even if it is the same.
    after = dict(cfg.items())
    for key in options:
        if not key.startswith("+"):
            _check(key, before, after, cfg.get("default_scope"))


def _flatten(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A dict value merges, as in mmengine, so each of its keys is an option of its own."""
    for key, value in options.items():
        is_mergeable = isinstance(value, Mapping) and all(
            isinstance(name, str) and name.isidentifier() for name in value
        )
        if is_mergeable and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _assign(node: Any, path: list[str], value: object, key: str) -> None:
    name, *rest = path
    if name == _DELETE and not rest:
        if value:
            node.clear()
        return
    index: Any = name
    if isinstance(node, list):
        if not name.removeprefix("-").isdigit() or not -len(node) <= int(name) < len(node):
            raise ConfigError(
                f"--cfg-options {key}: {name!r} indexes a list of {len(node)}. "
                f"Use a position from 0 to {len(node) - 1}."
            )
        index = int(name)
    if not rest:
        old = node[index] if isinstance(node, list) else node.get(index)
        node[index] = ConfigDict(value=_like(old, value))["value"]  # With its dicts converted.
        return
    child = node[index] if isinstance(node, list) else node.get(index)
    if not isinstance(child, dict | list | tuple | None) and rest != [_DELETE]:
        raise ConfigError(
            f"--cfg-options {key}: {name} is {child!r}, which has no keys. Set {name} itself."
        )
    # Copied, as a config can hold one object in two places.
    is_sequence = isinstance(child, list | tuple)
    changed = list(child) if is_sequence else ConfigDict(child if isinstance(child, dict) else {})
    _assign(changed, rest, value, key)
    node[index] = tuple(changed) if isinstance(child, tuple) else changed


def _like(old: object, value: object) -> object:
    """mmcv refuses a list for a scale, and a whole number for a probability."""
    if isinstance(old, tuple) and isinstance(value, list):
        return tuple(value)
    return float(value) if type(old) is float and type(value) is int else value


def _child(node: object, name: str) -> object:
    if isinstance(node, list | tuple):
        return node[int(name)] if -len(node) <= int(name) < len(node) else None
    return node.get(name) if isinstance(node, Mapping) else None


def _check(key: str, before: Any, after: Any, scope: str | None) -> None:
    path = key.split(".")
    root = before
    if path[0] in before and path[0] not in TOP_LEVEL_KEYS:
        raise ConfigError(_helper_variable_message(key, before))
    for depth, name in enumerate(path):
        if isinstance(after, Mapping) and name != _DELETE:
            is_same_kind = isinstance(before, Mapping) and before.get("type") == after.get("type")
            spelt = set(before) if is_same_kind else set()
            if name not in spelt:
                accepted = accepted_keys(path[:depth], after, scope)
                if accepted is not None and name not in accepted:
                    known = accepted | spelt if depth else accepted
                    raise ConfigError(_unknown_key_message(path, depth, known, root))
        before, after = _child(before, name), _child(after, name)


def _places(node: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Every dotted key that the Runner reads, with its value."""
    if isinstance(node, Mapping | list | tuple):
        for name, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            if prefix or name in TOP_LEVEL_KEYS:
                yield f"{prefix}{name}", value
                yield from _places(value, f"{prefix}{name}.")


def _helper_variable_message(key: str, cfg: Mapping[str, object]) -> str:
    name, dot, rest = key.partition(".")
    value = _without_scope(cfg[name])
    uses = [place for place, held in _places(cfg) if _without_scope(held) == value]
    uses = [place for place in uses if place.endswith(name)] or uses
    remedy = " and ".join(place + dot + rest for place in uses[:3]) or "the keys that use it"
    return (
        f"--cfg-options {key} would have no effect: {name} is a variable that the config file has "
        f"already used. Set {remedy} instead."
    )


def _without_scope(value: object) -> object:
    if isinstance(value, Mapping):
        return {k: _without_scope(v) for k, v in value.items() if k not in ("_scope_", _DELETE)}
    return [_without_scope(item) for item in value] if isinstance(value, list | tuple) else value


def _unknown_key_message(path: list[str], depth: int, known: set[str], cfg: object) -> str:
    key = ".".join(path)
    names = [name for name in known if isinstance(name, str)]
    nearest = [
        ".".join([*path[:depth], name, *path[depth + 1 :]])
        for name in difflib.get_close_matches(path[depth], names, n=1, cutoff=0.7)
    ]
    places = [place for place, _ in _places(cfg) if place != key]
    same_name = [place for place in places if place.endswith(f".{path[-1]}")]
    nearest = nearest or difflib.get_close_matches(key, same_name or places, n=1, cutoff=0)
    return (
        f"--cfg-options {key}: {'.'.join(path[:depth]) or 'the config'} has no key {path[depth]!r}."
        f" The nearest is {nearest[0]}. To add a new key on purpose, write +{key}=VALUE."
    )
