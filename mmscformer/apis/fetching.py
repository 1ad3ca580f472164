"""Fetches a large archive over HTTP, with retries, and keeps every byte that has arrived."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry

from ..console import with_progress
from ..errors import DataError

RUN_AGAIN = "Run the command again to continue."
_BLOCK_BYTES = 2**16
_TIMEOUT_SECONDS = 60
_TRIES = 6
_BACKOFF_SECONDS = 1.0  # It doubles with each try.


class _WebPageError(requests.RequestException):
    pass


@contextmanager
def _get(url: str, start: int = 0) -> Iterator[requests.Response]:
    retry = Retry(
        _TRIES, backoff_factor=_BACKOFF_SECONDS, status_forcelist=(408, 429, 500, 502, 503, 504)
    )
    headers = {"Accept-Encoding": "identity"}  # The size and the range count the file's own bytes.
    if start:
        headers["Range"] = f"bytes={start}-"
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            response.raise_for_status()
            if "html" in response.headers.get("Content-Type", ""):
                raise _WebPageError(
                    "the server sent a web page in place of the archive, as a proxy's login does"
                )
            yield response


def remote_size(url: str, root: Path) -> int:
    """Return the file's size in bytes. The error says that the user can put it into ``root``."""
    try:
        with _get(url) as response:
            return int(response.headers["Content-Length"])
    except (requests.RequestException, KeyError) as error:
        raise DataError(
            f"Cannot download {url}: {error}. Check the connection, or get the file some other way "
            f"and put it into {root}."
        ) from error


def fetch_file(url: str, file: Path, size: int) -> None:
    """Append to ``file`` until it has ``size`` bytes. A broken connection is opened again."""
    file.touch()
    if file.stat().st_size > size:
        raise DataError(
            f"{url} now has {size:,} bytes, fewer than were fetched earlier. Check the connection, "
            f"or delete {file} to start again."
        )
    fruitless_tries = 0
    while (fetched := file.stat().st_size) < size:
        try:
            with _get(url, fetched) as response:
                reason = _append(response, file, size)
        except requests.RequestException as error:
            raise DataError(f"The download of {url} stopped: {error}\n{RUN_AGAIN}") from error
        if file.stat().st_size > fetched:
            fruitless_tries = 0
            continue
        fruitless_tries += 1
        if fruitless_tries == _TRIES:
            raise DataError(f"The download of {url} stopped: {reason}\n{RUN_AGAIN}")
        time.sleep(_BACKOFF_SECONDS * 2 ** (fruitless_tries - 1))


def _append(response: requests.Response, file: Path, size: int) -> str:
    """Write the bytes that the file lacks, and return the reason why there were no more."""
    fetched = file.stat().st_size
    # A server that ignores the range starts at the beginning.
    position = fetched if response.status_code == requests.codes.partial_content else 0
    blocks = response.iter_content(_BLOCK_BYTES)
    block_count = (size - position) // _BLOCK_BYTES + 1
    with file.open("ab") as stream:
        try:
            for block in with_progress(blocks, f"Downloading {file.name}", block_count):
                stream.write(block[max(0, fetched - position) :])
                position += len(block)
        except requests.RequestException as error:
            return str(error)
    return "the server sent too few bytes"


def check_md5(file: Path, expected: str, root: Path) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with file.open("rb") as stream:
        while block := stream.read(2**24):
            digest.update(block)
    if digest.hexdigest() != expected:
        raise DataError(
            f"{file} is not the published archive: its MD5 checksum is {digest.hexdigest()}, not "
            f"{expected}. Delete it, or move it into {root} if you trust it, and run this again."
        )
