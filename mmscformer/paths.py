"""Paths that users give, and the JSON files that commands write to them."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .atomic import atomic_write
from .errors import ConfigError

PathLike = str | os.PathLike[str]


def path_list(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """One path or several, as a list."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def output_file(path: PathLike, *suffixes: str) -> Path:
    """Check a file's name and make its folder, before the work that it is to hold."""
    path = Path(path).expanduser()
    if path.is_dir() or path.suffix.lower() not in suffixes:
        raise ConfigError(f"The output must be a {' or '.join(suffixes)} file, not {path}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_json(path: Path, contents: Any) -> None:
    with atomic_write(path) as file:
        file.write(f"{json.dumps(contents, indent=2, ensure_ascii=False)}\n".encode())
