"""Tells the user which option a failure deep in the stack probably comes from."""

import re
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path


def blame_options(error: Exception, options: Sequence[str]) -> str | None:
    """mmengine and the toolboxes check few values, and fail only where they use one.

    Gives None unless the error, or the lines that raised it, mention an option's key or value.
    """
    lines = traceback.format_exception(error)
    words = set(re.findall(r"\w+", "".join(lines[-3:])))

    def is_mentioned(option: str) -> bool:
        key, _, value = option.partition("=")
        name = key.rpartition(".")[2]
        return (name != "type" and name in words) or (value.isidentifier() and value in words)

    suspects = list(filter(is_mentioned, options))
    if not suspects:
        return None
    with tempfile.NamedTemporaryFile(prefix="mmscformer_", suffix=".txt", delete=False) as file:
        file.write("".join(lines).encode(errors="replace"))
    place = traceback.extract_tb(error.__traceback__)[-1]
    # A data worker's error has that one's traceback above its message.
    text = str(error).strip().split("\n")[-1 if "DataLoader worker" in str(error) else 0]
    named = " or ".join(suspects)
    return (
        f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: "
        f"{text or place.line}\nThe likely cause is --cfg-options {named}. "
        f"Check that value, and those that must fit it. The traceback is in {file.name}."
    )
