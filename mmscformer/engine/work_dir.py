"""Finds a run's checkpoints by listing its folder, so that the folder can be moved."""

import logging
import re
from pathlib import Path

from mmengine.logging import print_log

from ..checkpoint.reading import Checkpoint, NewerFormatError
from ..checkpoint.records import Meta
from ..checkpoint.state import check_finite
from ..errors import CheckpointError
from ..fileio import PathLike
from ..text import format_list

LAST_CHECKPOINT_NAME = "last_checkpoint"  # Written for mmengine's tools; we do not read it.
_RUN_FILE_NAME = re.compile(r"(.*_)?(epoch|iter)_\d+")


def checkpoint_files(folder: Path, pattern: str = "*.pth") -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def read_folder_metadata(folder: Path, pattern: str = "*.pth") -> dict[Path, Checkpoint]:
    """Read each checkpoint without its tensors. An unreadable file gets empty contents."""
    found = {}
    for path in checkpoint_files(folder, pattern):
        try:
            found[path] = Checkpoint.read_metadata(path)
        except CheckpointError:
            found[path] = Checkpoint(str(path), {})
    return found


def run_files(folder: Path) -> list[Path]:
    """Return the files that a run wrote or could overwrite, but not weights a user put there."""
    return [
        path
        for path, outline in read_folder_metadata(folder).items()
        if not outline.contents or "iter" in outline.meta or _RUN_FILE_NAME.fullmatch(path.stem)
    ]


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """Return the intact, resumable checkpoint with the most iterations.

    Return None if no run has saved here. Raise CheckpointError if one has, but no file is usable.
    """

    def progress(outline: Checkpoint) -> tuple[int, bool, int]:
        meta = outline.meta
        return meta["iter"], bool(meta.get("validation_pending")), meta["epoch"]

    found = read_folder_metadata(folder).values()
    unreadable = [outline for outline in found if not outline.contents]
    resumable = [outline for outline in found if outline.is_resumable]
    for outline in unreadable + sorted(resumable, key=progress, reverse=True):
        try:
            checkpoint = Checkpoint.read(outline.name)
            check_finite(checkpoint.state, checkpoint.name)
        except NewerFormatError:
            raise
        except CheckpointError as error:
            print_log(f"Skipping a checkpoint: {error}", "current", logging.WARNING)
        else:
            if checkpoint.is_resumable:
                return checkpoint
    files = run_files(folder)
    if files:
        raise CheckpointError(
            f"Nothing in {folder} can be resumed: {format_list(path.name for path in files)} are "
            "damaged or hold weights only. To start from such weights, use --cfg-options "
            "load_from=FILE with --restart or another --work-dir."
        )
    return None


def conflicting_files(folder: Path, resumed: Meta) -> list[Path]:
    """Return the checkpoints that are later than the ``resumed`` one, or are from another run."""
    return [
        path
        for path, outline in read_folder_metadata(folder).items()
        if isinstance(outline.meta.get("iter"), int)
        and (
            outline.meta["iter"] > resumed["iter"]
            or outline.meta.get("seed") != resumed.get("seed")
        )
    ]


def set_aside(files: list[Path], subfolder: str) -> None:
    destination = files[0].parent / subfolder
    destination.mkdir(exist_ok=True)
    for path in files:
        path.rename(destination / path.name)
    (destination.parent / LAST_CHECKPOINT_NAME).unlink(missing_ok=True)
    print_log(f"Moved the existing checkpoints to {destination}.", "current")


def resumed_checkpoint(resume: bool | PathLike | None, work_dir: Path) -> Checkpoint | None:
    """Return the metadata of a checkpoint of the run that is to be resumed, if there is one."""
    if not resume:
        return None
    if resume in (True, "auto"):
        checkpoints = list(read_folder_metadata(work_dir).values())
    else:
        checkpoints = [Checkpoint.read_metadata(str(resume))]
    return next((checkpoint for checkpoint in checkpoints if checkpoint.run), None)
