"""Compiles a backbone block by block, in place."""

import logging
from typing import Any

import torch
from mmengine.dist import is_distributed
from mmengine.logging import print_log
from torch import nn

from ..backbones.registered import backbones_in
from ..errors import ConfigError

# Each kind and width of block needs a graph for training, for eval, and for a batch of 1.
_MAX_GRAPHS = 256
# Inductor options for dynamic image sizes. Without the first, the conv backward is specialised to
# one feature map size. With only the first, Inductor fails on a view saved for the backward pass.
_DYNAMIC_SHAPE_OPTIONS = ("force_layout_optimization", "strict_output_strides")


def allow_many_graphs() -> None:
    """Raise the limit on graphs per function, beyond which PyTorch falls back to eager mode."""
    from torch._dynamo import config as settings  # The import takes a second.

    settings.cache_size_limit = max(settings.cache_size_limit, _MAX_GRAPHS)


def check_compiler(device: torch.device, **options: Any) -> None:
    if torch.__version__ < "2.5":  # Older versions compile a separate graph for each block.
        raise ConfigError(f"Compiling needs PyTorch 2.5 or later, and this is {torch.__version__}.")
    try:
        torch.compile(lambda x: x + 1, **options)(torch.zeros(2, device=device))
    except (RuntimeError, TypeError) as error:
        raise ConfigError(
            f"torch.compile does not work here: {str(error).strip()[:300]}\nIt needs a C++ "
            "compiler, and also Triton on a GPU. Install them, or run without compiling."
        ) from error


def compile_backbones(model: nn.Module, **options: Any) -> None:
    """Pass each block through ``torch.compile``, for images of any size.

    Blocks of one kind and width share a graph, so L takes no longer to compile than XXS. The
    state-dict keys stay as they are.

    Args:
        model: One of our backbones, or a model that holds one.
        options: Keyword arguments for ``torch.compile``.
    """
    check_compiler(next(model.parameters()).device, **options)
    if not backbones_in(model):
        raise ConfigError("--compile is for SCFormer and IFormer. For others, set compile=True.")
    from torch.fx.experimental import _config as symbolic_shapes

    has_sync_bn = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    if is_distributed() and has_sync_bn:
        message = "SyncBN cannot be compiled, so the graphs break at each one in the backbone."
        print_log(f"{message} Set norm_cfg.type=BN to avoid that.", "current", logging.WARNING)
    allow_many_graphs()
    # Otherwise sizes that happen to be equal, as in a square image, are assumed to stay equal.
    symbolic_shapes.use_duck_shape = False
    if not options.keys() & {"backend", "mode", "options"}:
        known = torch._inductor.list_options()
        options["options"] = {name: True for name in _DYNAMIC_SHAPE_OPTIONS if name in known}
    for backbone in backbones_in(model):
        for stage in range(backbone.num_stages):
            for block in backbone.blocks_of(stage):
                block.compile(**{"dynamic": True, **options})
