"""The models that the paper compares with, from timm, made as fast as they go."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..deploy.folding import Kernel, affine_of, is_foldable
from ..errors import ConfigError
from ..extras import require

# For each variant, the side at which the paper compares it, and with whom.
GROUPS = {
    "scformer_xxs": (224, ("mobileone_s0",)),
    "scformer_xs": (224, ("swiftformer_xs", "fastvit_t8")),
    "scformer_s": (224, ("swiftformer_s", "fastvit_t12")),
    "scformer_m": (512, ("resnet50", "poolformer_s12", "fastvit_sa12", "swiftformer_l1")),
    "scformer_ml": (512, ("resnet101", "poolformer_s24", "fastvit_sa24", "swiftformer_l3")),
    "scformer_l": (512, ("poolformer_s36", "fastvit_sa36")),
}


def build_peer(name: str) -> nn.Module:
    """The backbone alone, with random weights."""
    try:
        return require("timm").create_model(name, features_only=True)
    except RuntimeError as error:
        raise ConfigError(f"timm cannot build {name} as a backbone: {error}") from error


def reparameterised(model: nn.Module) -> nn.Module:
    """A copy with its training-time branches merged."""
    return require("timm.utils").reparameterize_model(model.eval()).eval()


@torch.no_grad()
def with_norms_folded(model: nn.Module, example: Tensor) -> nn.Module:
    """A copy in which each BatchNorm after a conv, or before a 1x1 conv, is part of that conv.

    Neighbours are found by watching one call. If that changes the result, none is folded.
    """
    folded = copy.deepcopy(model)
    names = {module: name for name, module in folded.named_modules()}
    done = set()
    merged: Any
    for first, second in _neighbours(folded, example):
        if type(first) is nn.Conv2d and is_foldable(second):
            conv, norm, merged = first, second, fuse_conv_bn_eval(first, second)
        elif type(first) is nn.BatchNorm2d and first not in done and _is_pointwise(second):
            conv, norm, merged = second, first, Kernel.of(second).after(*affine_of(first))
        else:
            continue
        conv.weight, conv.bias = (nn.Parameter(t.float()) for t in (merged.weight, merged.bias))
        done.add(norm)
        parent, _, name = names[norm].rpartition(".")
        # timm's BatchNormAct2d holds its activation.
        setattr(folded.get_submodule(parent), name, getattr(norm, "act", nn.Identity()))
    pairs = zip(folded(example), model(example), strict=True)
    return folded if all((a - b).norm() <= 1e-3 * b.norm() for a, b in pairs) else model


def _is_pointwise(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and layer.kernel_size == (1, 1) and layer.groups == 1


def _neighbours(model: nn.Module, example: Tensor) -> list[tuple[Any, Any]]:
    """Pairs of convs and norms where the second, and no other, reads the first's output."""
    makers: dict[int, tuple[nn.Module, Tensor]] = {}  # The tensor is held, so its id stays unique.
    readers: dict[nn.Module, list[nn.Module]] = {}

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if id(inputs[0]) in makers:
            readers.setdefault(makers[id(inputs[0])][0], []).append(module)
        makers[id(output)] = module, output

    layers = [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)]
    handles = [layer.register_forward_hook(watch) for layer in layers]
    model(example)
    for handle in handles:
        handle.remove()
    return [(maker, each[0]) for maker, each in readers.items() if len(each) == 1]
