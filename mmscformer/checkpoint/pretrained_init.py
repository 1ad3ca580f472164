"""Makes ``init_cfg=dict(type='Pretrained')`` safe for modules that are not ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.logging import print_log
from mmengine.model import PretrainedInit
from mmengine.registry import WEIGHT_INITIALIZERS
from mmengine.runner.checkpoint import CheckpointLoader
from torch import nn

from ..errors import CheckpointError
from ..text import format_list
from .loading import arch_of, state_for_model
from .reading import Checkpoint
from .state import describe_mismatches, matching_tensors, strip_prefix


class _CheckedPretrainedInit(PretrainedInit):
    """Reads the file without running its code, and fails if none of its tensors fit."""

    def __call__(self, module: nn.Module) -> None:
        name = str(self.checkpoint)
        if "://" in name and not name.startswith(("http://", "https://", "hf://")):
            # A model zoo's scheme, such as torchvision://, which only mmengine can resolve.
            checkpoint = Checkpoint(name, CheckpointLoader.load_checkpoint(name, "cpu"))
        else:
            checkpoint = Checkpoint.read(name)
        state = strip_prefix(checkpoint.state, f"{self.prefix.rstrip('.')}." if self.prefix else "")
        if state and arch_of(module) is not None:
            state = state_for_model(module, checkpoint.with_state(state), allow_new_heads=True)
        wanted = module.state_dict()
        loaded = matching_tensors(state, module, name)
        owner = type(module).__name__
        if not loaded:
            raise CheckpointError(
                f"Nothing in {name} fits {owner}, whose keys are {format_list(wanted)}. If the "
                "file holds a whole model, give init_cfg a prefix such as 'backbone.'."
            )
        module.load_state_dict(loaded, strict=False)
        summary = f"Loaded {len(loaded)} of {owner}'s {len(wanted)} tensors from {name}."
        print_log("\n  ".join([summary, *describe_mismatches(state, wanted)]), "current")


@contextmanager
def checked_pretrained_init() -> Iterator[None]:
    """Make ``init_cfg`` use our checkpoint reader inside the block."""
    stock = WEIGHT_INITIALIZERS.get("Pretrained")
    WEIGHT_INITIALIZERS.register_module("Pretrained", force=True, module=_CheckedPretrainedInit)
    try:
        yield
    finally:
        WEIGHT_INITIALIZERS.register_module("Pretrained", force=True, module=stock)
