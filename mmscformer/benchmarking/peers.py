"""The models that the paper compares with, from timm, made as fast as they go."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..deploy.folding import Kernel, affine_of, is_foldable
from ..deploy.fused_conv import FusedConv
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
    done = set()
    merged: Any
    for first, second in _neighbours(folded, example, (nn.Conv2d, nn.BatchNorm2d)):
        if type(first) is nn.Conv2d and is_foldable(second):
            conv, norm, merged = first, second, fuse_conv_bn_eval(first, second)
        elif type(first) is nn.BatchNorm2d and first not in done and _is_pointwise(second):
            conv, norm, merged = second, first, Kernel.of(second).after(*affine_of(first))
        else:
            continue
        conv.weight, conv.bias = (nn.Parameter(t.float()) for t in (merged.weight, merged.bias))
        done.add(norm)
        # timm's BatchNormAct2d holds its activation.
        _replace(folded, norm, getattr(norm, "act", nn.Identity()))
    return folded if _agree(folded, model, example) else model


class _ConvReLU(FusedConv):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._activation = ("relu", [], "")

    def _step_by_step(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        return super()._step_by_step(x, shortcut).relu_()


@torch.no_grad()
def with_fused_convs(model: nn.Module, example: Tensor) -> nn.Module:
    """A copy in which each conv, with the GELU or ReLU after it, is one of ``fuse``'s calls."""
    fused = copy.deepcopy(model)
    gelus = nn.GELU, require("timm.layers").GELU
    followers = dict(_neighbours(fused, example, (nn.Conv2d, nn.ReLU, *gelus)))
    for conv in filter(_keeps_size, list(fused.modules())):
        kernel, after = Kernel.of(conv), followers.get(conv)
        weights = kernel.weight.float(), kernel.bias.float()
        kind = _ConvReLU if isinstance(after, nn.ReLU) else FusedConv
        gelu = isinstance(after, gelus)
        _replace(fused, conv, kind(*weights, kernel.stride, kernel.groups, gelu, kernel.dilation))
        if after and (gelu or kind is _ConvReLU):
            _replace(fused, after, nn.Identity())
    return fused if _agree(fused, model, example) else model


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    parent, _, name = next(n for n, each in model.named_modules() if each is old).rpartition(".")
    setattr(model.get_submodule(parent), name, new)


def _agree(changed: nn.Module, model: nn.Module, example: Tensor) -> bool:
    pairs = zip(changed(example), model(example), strict=True)
    return all((a - b).norm() <= 1e-3 * b.norm() for a, b in pairs)


def _keeps_size(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer.padding == tuple(layer.dilation[0] * (side // 2) for side in layer.kernel_size)
        and len(set(layer.stride)) == 1
    )


def _is_pointwise(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and layer.kernel_size == (1, 1) and layer.groups == 1


def _neighbours(
    model: nn.Module, example: Tensor, kinds: tuple[type, ...]
) -> list[tuple[Any, Any]]:
    """Pairs of layers of these kinds, where the second, and no other, reads the first's output."""
    # The tensor is held, so its id stays unique. Its version tells of a shortcut added in place.
    makers: dict[int, tuple[nn.Module, Tensor, int]] = {}
    readers: dict[nn.Module, list[nn.Module]] = {}

    def note_reader(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        maker, _, version = makers.get(id(inputs[0]), (None, None, None))
        if maker and version == inputs[0]._version:
            readers.setdefault(maker, []).append(module)

    def note_maker(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        makers[id(output)] = module, output, output._version

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, kinds):
                hooks.enter_context(layer.register_forward_pre_hook(note_reader))
                hooks.enter_context(layer.register_forward_hook(note_maker))
        model(example)
    return [(maker, each[0]) for maker, each in readers.items() if len(each) == 1]
