"""Fetches a model file that a URL or a hub name stands for."""

import hashlib
import http.client
import os
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from .errors import CheckpointError
from .extras import require
from .fileio import PathLike

TIMM_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def timm_weights_in(path: Path) -> Path:
    """Return the weights in a folder of timm's format. Any other path is returned as it is."""
    for name in TIMM_WEIGHT_FILES:
        if (path / name).is_file():
            return path / name
    return path


def is_url(source: PathLike) -> bool:
    return os.fspath(source).startswith(("http://", "https://"))


def is_remote(source: PathLike) -> bool:
    return "://" in os.fspath(source)


def fetch(source: PathLike) -> Path:
    """Return the local file for a path, an http(s) URL or ``hf://owner/repo/file``."""
    name = os.fspath(source)
    if is_url(name):
        return _download(name)
    if name.startswith("hf://"):
        return _download_from_hub(name)
    if is_remote(name):
        raise CheckpointError(
            f"Cannot fetch {name}. Give a path, an http(s) URL or hf://owner/repo/file."
        )
    path = Path(name).expanduser()
    if path.is_dir():
        raise CheckpointError(f"{name!r} is a folder. Name a .pth or .safetensors file.")
    if not path.exists():
        raise CheckpointError(f"There is no checkpoint at {path.absolute()}. Check the path.")
    return path


def _download(url: str) -> Path:
    # The cache key is the whole URL, because many different files are called model.pth.
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    name = PurePosixPath(urlsplit(url).path).name[-100:]
    hub = require("torch.hub")
    path = Path(hub.get_dir(), "checkpoints", f"{digest}-{name}")
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        hub.download_url_to_file(url, str(path))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise CheckpointError(
            f"Could not download {url}: {error}. Check the address, or give a local copy's path."
        ) from error
    return path


def _download_from_hub(name: str) -> Path:
    parts = name.removeprefix("hf://").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise CheckpointError(f"{name} names no file. Write hf://owner/repo/file.")
    hub = require("huggingface_hub")
    try:
        return Path(hub.hf_hub_download("/".join(parts[:2]), parts[2]))
    except Exception as error:  # Its HTTP client, and so its errors' base class, varies by release.
        raise CheckpointError(
            f"Could not download {name}: {error}\n"
            "Check the name, and log in with `hf auth login` if the repository is private."
        ) from error
