"""Settings for a process that is ours alone. The Python functions leave these to their caller."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..process.crowding import sharing_cores

# The stock stack's warnings about itself, on which a user cannot act.
_STACK_NOISE = (
    "pkg_resources is deprecated",
    "`reduce_zero_label` will be deprecated",
    "``build_loss`` would be deprecated",
    "Default ``avg_non_ignore`` is False",
    "The draw is False",
    "`torch.cuda.amp.",
    "`torch.jit.",
    "torch.meshgrid: in an upcoming release",
    "Failed to add <class 'mmengine.visualization",
    "Converting a tensor with requires_grad=True to a scalar",
    "DeprecationWarning: .* is deprecated",
    "In MMCV v1.4.4",
    "Setting (OMP|MKL)_NUM_THREADS",
)


@contextmanager
def command_process() -> Iterator[None]:
    # Huge pages for large CPU tensors: see docs/speed.md. PyTorch reads it at the first tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    for message in _STACK_NOISE:
        warnings.filterwarnings("ignore", message)
    # Not after an error: NCCL would wait for ranks that are waiting for this one.
    try:
        with sharing_cores():
            yield
    except SystemExit:
        _leave_process_group()
        raise
    _leave_process_group()


def _leave_process_group() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
