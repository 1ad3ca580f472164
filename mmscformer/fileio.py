"""Checks the paths that users give, and writes files safely."""

import functools
import json
import os
import uuid
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, ParamSpec, TypeVar

import filelock

from .errors import ConfigError

Params = ParamSpec("Params")
Result = TypeVar("Result")
PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
LOCK_NAME = ".mmscformer.lock"


def expand_home(value: Any) -> Any:
    """Expand a leading ``~/`` in a path or a list of paths. Return other values unchanged."""
    if type(value) in (list, tuple):
        return type(value)(map(expand_home, value))
    if isinstance(value, str | Path) and str(value).startswith(("~/", f"~{os.sep}")):
        return type(value)(Path(value).expanduser())
    return value


def expands_home(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Decorate a public function so that a leading ``~/`` in its arguments is expanded."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Result:
        return function(*expand_home(args), **{k: expand_home(v) for k, v in kwargs.items()})

    return wrapper


def path_list(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """Return one path or several as a list."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def output_file(
    path: PathLike,
    *suffixes: str,
    refused: Collection[str] = (),
    rule: str = "",
    force: bool = True,
) -> Path:
    """Check an output file's name and create its folder, so that a bad path fails early.

    Args:
        path: The output file.
        suffixes: The allowed suffixes. If none are given, any is allowed.
        refused: The forbidden suffixes.
        rule: The start of the error message. By default it lists ``suffixes``.
        force: Whether the file may already exist.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in refused or (suffixes and suffix not in suffixes):
        rule = rule or f"The output must be a {' or '.join(suffixes)} file"
        raise ConfigError(f"{rule}, not {path}.")
    if path.exists() and not force:
        raise ConfigError(f"{path} exists. Choose another name, or add --force to replace it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def check_overwrite(path: Path, is_ours: Callable[[Path], object]) -> None:
    """Refuse to overwrite a non-empty file unless ``is_ours`` recognises it without raising."""
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return
    with suppress(Exception):
        if path.is_file() and is_ours(path):
            return
    raise ConfigError(
        f"This could overwrite {path}, which the command does not know as its own output. Choose "
        "another name or folder, or delete the file or folder if you do not need it."
    )


def json_matching(predicate: Callable[[Any], object]) -> Callable[[Path], object]:
    """Return an ``is_ours`` for ``check_overwrite`` that tests the file's parsed JSON."""
    return lambda path: predicate(json.loads(path.read_bytes()))


@contextmanager
def lock_folder(folder: Path, flag: str) -> Iterator[None]:
    """Keep other runs out of ``folder``. The OS releases the lock if the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK_NAME)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise ConfigError(
            f"Another run is using {folder}. Wait for it or stop it, or choose another {flag}."
        ) from None
    except NotImplementedError:  # Some cluster file systems have no locks.
        warnings.warn(f"{folder} cannot be locked. Start only one run there.", stacklevel=1)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces ``path`` once it has been completely written to disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    # Sync the folder so that the rename survives a power cut. Windows and some network disks can't.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_json(path: Path, contents: object) -> None:
    """Write JSON atomically. File names that are not valid Unicode are escaped losslessly."""
    text = json.dumps(contents, indent=2, ensure_ascii=False) + "\n"
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))
