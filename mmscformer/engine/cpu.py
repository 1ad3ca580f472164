"""Makes training on a CPU take less memory, with the same results. See docs/speed.md."""

from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..backbones.registered import backbones_in
from ..backbones.scformer import SwitchableFeedForward

# In the early stages the SFFN's hidden activations are large, and cheap to compute again.
_MAX_RECOMPUTED_WIDTH = 160
_MIN_RECOMPUTED_VALUES = 2**21


def optimize_for_cpu_training(model: nn.Module) -> None:
    """Change ``model`` in place, unless it is on another device."""
    if not all(param.is_cpu for param in model.parameters()):
        return
    for backbone in backbones_in(model):
        for module in backbone.modules():
            if not isinstance(module, SwitchableFeedForward):
                continue
            if module.expand.in_channels <= _MAX_RECOMPUTED_WIDTH:
                module.forward = partial(_recompute_if_large, module)  # type: ignore[method-assign]


def _recompute_if_large(ffn: SwitchableFeedForward, x: Tensor) -> Tensor:
    forward = partial(SwitchableFeedForward.forward, ffn)
    if not x.requires_grad or x.numel() < _MIN_RECOMPUTED_VALUES:
        return forward(x)
    return checkpoint(forward, x, use_reentrant=False, preserve_rng_state=False)
