"""Reads the ``KEY=VALUE`` words of ``--cfg-options``. Nothing in them is evaluated."""

import ast
import os
import re
from collections.abc import Iterable
from typing import Any

from ..errors import ConfigError

_WORDS = {"true": True, "false": False, "none": None}
_BRACKETS = {"[": "]", "(": ")"}


def parse_options(words: Iterable[str]) -> dict[str, Any]:
    options = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise ConfigError(
                f"--cfg-options takes KEY=VALUE, not {word!r}. Put CONFIG and CHECKPOINT before "
                "it, and quote a value that has spaces."
            )
        is_names = key.rpartition(".")[2].lstrip("+") == "classes"
        if not is_names and re.fullmatch(r"-?\d+(,\d+)*,0\d+(,\d+)*", text.strip()):
            raise ConfigError(
                f"--cfg-options {word}: a comma makes a list. Write a number without commas and "
                "with a decimal point, such as 3000 or 0.001."
            )
        options[key] = parse_value(text)
        if isinstance(options[key], str) and not is_names:
            options[key] = with_home(options[key])
    return options


def with_home(text: str) -> str:
    return os.path.expanduser(text) if text.startswith("~/") else text  # noqa: PTH111


def parse_value(text: str) -> Any:
    """A Python literal, or mmengine's shorthand (``true``, ``a,b``, ``[a,b]``), or else the text.

    Unlike mmengine, this keeps the spaces in a text.
    """
    text = text.strip()
    if text.lower() in ("true", "false") or text == "None":
        return _WORDS[text.lower()]
    items = _split_outside_brackets(text)
    if len(items) > 1:
        return [parse_value(item) for item in items if item.strip()]
    if not text[:1].isdigit() or "_" not in text:  # Python would read 2024_01 as a number.
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError):
            pass
    if text[:1] in _BRACKETS and text[-1] == _BRACKETS[text[0]]:
        values = [parse_value(item) for item in _split_outside_brackets(text[1:-1]) if item.strip()]
        return values if text[0] == "[" else tuple(values)
    return text


def _split_outside_brackets(text: str) -> list[str]:
    items, depth, quote = [""], 0, ""
    for position, letter in enumerate(text):
        if quote:
            quote = "" if letter == quote else quote
        elif letter in "'\"" and text[:position].rstrip()[-1:] in ("", *",[({:"):
            quote = letter
        elif letter == "," and depth == 0:
            items.append("")
            continue
        else:
            depth += (letter in "[({") - (letter in "])}")
        items[-1] += letter
    return items
