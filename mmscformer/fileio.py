"""Paths that users give, and writing to them safely."""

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


def with_home(value: Any) -> Any:
    """Expand the ``~/`` at the start of a path, or of each in a list. Other values stay."""
    if type(value) in (list, tuple):
        return type(value)(map(with_home, value))
    if isinstance(value, str | Path) and str(value).startswith(("~/", f"~{os.sep}")):
        return type(value)(Path(value).expanduser())
    return value


def expands_home(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Decorates a public function, so that the code behind it never meets a ``~``."""

    @functools.wraps(function)
    def expanding(*args: Any, **kwargs: Any) -> Result:
        return function(*with_home(args), **{k: with_home(v) for k, v in kwargs.items()})

    return expanding


def path_list(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """One path or several, as a list."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def output_file(
    path: PathLike,
    *suffixes: str,
    refused: Collection[str] = (),
    rule: str = "",
    force: bool = True,
) -> Path:
    """Check a file's name and make its folder, before the work that it is to hold.

    Args:
        path: The file.
        suffixes: Those that it may have; any, if none is given.
        refused: Those that it may not have.
        rule: How the refusal begins, if not with the list of ``suffixes``.
        force: Whether it may exist.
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
    """Before a command replaces ``path``. A file on which ``is_ours`` fails is not ours."""
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return
    with suppress(Exception):
        if path.is_file() and is_ours(path):
            return
    raise ConfigError(
        f"This could overwrite {path}, which the command does not know as its own output. Choose "
        "another name or folder, or delete the file or folder if you do not need it."
    )


def json_matching(holds: Callable[[Any], object]) -> Callable[[Path], object]:
    """An ``is_ours`` for ``check_overwrite``."""
    return lambda path: holds(json.loads(path.read_bytes()))


@contextmanager
def lock_folder(folder: Path, flag: str) -> Iterator[None]:
    """Keep other runs out of ``folder``. The system lifts the lock when its process dies."""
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
    """Yield a file that takes the place of ``path`` once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    # Makes the new name survive a power cut. Windows and some network disks cannot.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_json(path: Path, contents: object) -> None:
    """A file name that is not valid Unicode becomes JSON escapes, and so reads back the same."""
    with atomic_write(path) as file:
        file.write(
            f"{json.dumps(contents, indent=2, ensure_ascii=False)}\n".encode(
                errors="backslashreplace"
            )
        )
