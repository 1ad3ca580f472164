"""Finds a run's checkpoints by what is in the folder, never by a stored path."""

import logging
import re
from pathlib import Path
from typing import Any

from mmengine.logging import print_log

from ..errors import CheckpointError
from ..weights.reading import NewerFormatError, meta_of, outline_checkpoint, read_checkpoint
from ..weights.state import check_finite, model_state, some_of

POINTER = "last_checkpoint"  # Written for mmengine's tools; we do not read it.
_RUN_FILE_NAME = re.compile(r"(.*_)?(epoch|iter)_\d+")


def checkpoint_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.pth") if not path.name.startswith("."))


def is_resumable(checkpoint: dict[str, Any]) -> bool:
    meta = meta_of(checkpoint)
    has_position = all(isinstance(meta.get(key), int) for key in ("epoch", "iter"))
    return has_position and "optimizer" in checkpoint and "state_dict" in checkpoint


def outlines(folder: Path) -> dict[Path, dict[str, Any]]:
    """Each file's contents without its tensors; empty for a file that cannot be read."""
    found: dict[Path, dict[str, Any]] = {}
    for path in checkpoint_files(folder):
        try:
            found[path] = outline_checkpoint(path)
        except CheckpointError:
            found[path] = {}
    return found


def run_files(folder: Path) -> list[Path]:
    """The files that a run wrote or could overwrite, as opposed to weights someone put there."""
    return [
        path
        for path, outline in outlines(folder).items()
        if not outline or "iter" in meta_of(outline) or _RUN_FILE_NAME.fullmatch(path.stem)
    ]


def newest_whole(folder: Path) -> Path | None:
    """The resumable checkpoint with the most iterations that reads back whole.

    Returns None if no run has saved here, and raises if one has but nothing of it is usable.
    """
    found = outlines(folder)

    def progress(path: Path) -> tuple[int, bool, int]:
        meta = meta_of(found[path])
        return meta["iter"], bool(meta.get("validation_pending")), meta["epoch"]

    unreadable = [path for path, outline in found.items() if not outline]
    resumable = [path for path, outline in found.items() if is_resumable(outline)]
    for path in unreadable + sorted(resumable, key=progress, reverse=True):
        try:
            checkpoint = read_checkpoint(path)
            check_finite(model_state(checkpoint, str(path)), str(path))
        except NewerFormatError:
            raise
        except CheckpointError as error:
            print_log(f"Passing over a checkpoint: {error}", "current", logging.WARNING)
        else:
            if path in resumable:
                return path
    if files := run_files(folder):
        raise CheckpointError(
            f"Nothing in {folder} can be resumed: {some_of(path.name for path in files)} are "
            "damaged or hold weights only. To start from such weights, use --cfg-options "
            "load_from=FILE with --restart or another --work-dir."
        )
    return None


def files_outside_history(folder: Path, resumed: dict[str, Any]) -> list[Path]:
    """The checkpoints that are later than the one with meta ``resumed``, or of another run."""
    return [
        path
        for path, outline in outlines(folder).items()
        if isinstance(meta_of(outline).get("iter"), int)
        and (
            outline["meta"]["iter"] > resumed["iter"]
            or outline["meta"].get("seed") != resumed.get("seed")
        )
    ]


def set_aside(files: list[Path], subfolder: str) -> None:
    destination = files[0].parent / subfolder
    destination.mkdir(exist_ok=True)
    for path in files:
        path.rename(destination / path.name)
    (destination.parent / POINTER).unlink(missing_ok=True)
    print_log(f"Moved the earlier checkpoints to {destination}.", "current")
