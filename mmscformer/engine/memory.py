"""Explains running out of device memory, or of the shared memory that data workers use."""

import io
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmengine.runner import Runner
from torch.utils.data import get_worker_info

from ..errors import ResourceError
from .runner_utils import bare_model, batch_size_of

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory")
_NO_SHARED_MEMORY = (
    "The data workers ran out of shared memory (/dev/shm), of which Docker gives only 64 MB. Start "
    "the container with --shm-size=8g, or load without workers: --cfg-options "
    "train_dataloader.num_workers=0 val_dataloader.num_workers=0. Neither changes the result."
)


@contextmanager
def explain_memory_errors(runner: Runner) -> Iterator[None]:
    """Turn an out-of-memory error in training into a ResourceError that names remedies."""
    try:
        yield
    except RuntimeError as error:
        if "out of shared memory" in str(error):  # A worker was killed by a bus error.
            raise ResourceError(_NO_SHARED_MEMORY) from error
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        details = ". ".join(str(error).split(". ")[:2])
        raise ResourceError(
            f"The device ran out of memory: {details}\n{_remedy(runner)}"
        ) from error


def _remedy(runner: Runner) -> str:
    model = bare_model(runner)
    options = []
    if getattr(getattr(model, "backbone", None), "with_cp", None) is False:
        options.append("--cfg-options model.backbone.with_cp=True")
    loader = runner.cfg.get("train_dataloader") or {}
    size = loader.get("batch_size", 1)
    if size > 1 and not getattr(model, "needs_whole_batch", False):
        per_process = batch_size_of(runner.train_dataloader)
        smaller = max(n for n in range(1, size // 2 + 1) if per_process % n == 0)
        options.append(
            f"--accumulate {per_process // smaller} --cfg-options "
            f"train_dataloader.batch_size={smaller}"
        )
    if not options:
        return "Free the device, choose a smaller variant, or try --amp."
    return f"To keep the recipe in less memory, add --resume and {', or '.join(options)}."


class SharingCollate:
    """A ``collate_fn`` that also moves a data worker's tensors into shared memory.

    PyTorch would do that in a background thread, whose failure leaves training waiting forever.
    """

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate

    def __call__(self, samples: Any) -> Any:
        if get_worker_info() is None:
            return self.collate(samples)
        try:
            batch = self.collate(samples)
            _TensorSharer(io.BytesIO()).dump(batch)
        except RuntimeError as error:
            if re.search("shared memory|</torch_", str(error)):
                raise ResourceError(_NO_SHARED_MEMORY) from error
            raise
        return batch


class _TensorSharer(pickle.Pickler):
    """Pickling is what finds the tensors inside any kind of sample. Its output is not used."""

    def persistent_id(self, item: object) -> str | None:
        if isinstance(item, torch.Tensor):
            item.share_memory_()
        return "skipped" if isinstance(item, torch.Tensor | np.ndarray) else None
