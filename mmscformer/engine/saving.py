"""Writes the checkpoint of any Runner, whole or not at all."""

from pathlib import Path
from typing import Any

from mmengine.fileio import join_path
from mmengine.runner import Runner
from mmengine.runner import save_checkpoint as save_through_backend

from ..weights.records import Meta
from ..weights.writing import write_checkpoint
from .checkpoint_format import pack
from .distributed import on_main_rank
from .divergence import check_weights
from .parts import bare_model

_REMEDY = "Earlier checkpoints are untouched. Make room, then continue with --resume."


def save_checkpoint(
    runner: Runner,
    out_dir: str | Path,
    filename: str,
    file_client_args: dict[str, Any] | None = None,
    save_optimizer: bool = True,
    save_param_scheduler: bool = True,
    meta: Meta | None = None,
    by_epoch: bool = True,
    backend_args: dict[str, Any] | None = None,
) -> None:
    """``Runner.save_checkpoint``, which every rank must call.

    Remote storage is written by mmengine, and so not atomically.
    """
    position: Meta = {"epoch": runner.epoch + by_epoch, "iter": runner.iter + (not by_epoch)}
    position.update(meta or {})
    check_weights(bare_model(runner), position["iter"])

    def write() -> None:
        checkpoint = pack(runner, position, save_optimizer, save_param_scheduler)
        if file_client_args or backend_args or "://" in str(out_dir):
            target = join_path(str(out_dir), filename, backend_args=backend_args)
            save_through_backend(checkpoint, target, file_client_args, backend_args)
        else:
            write_checkpoint(checkpoint, Path(out_dir, filename), _REMEDY)

    on_main_rank(write)
