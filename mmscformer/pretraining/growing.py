"""Initialises a larger SCFormer from a smaller one, so that both compute nearly the same features.

Layers are widened by repeating channels, and new blocks start as the identity.
"""

import copy
from itertools import zip_longest

import torch
import torch.nn.functional as F
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch import Tensor, nn

from ..backbones.scformer import (
    SCFORMER_VARIANTS,
    Block,
    SCFormer,
    SCFormerArch,
    SpatialCoordinationAttention,
)
from ..checkpoint.loading import load_backbone
from ..checkpoint.reading import Checkpoint
from ..checkpoint.starter import STARTER
from ..checkpoint.widening import source_channels, widen
from ..errors import CheckpointError, ConfigError

_CALIBRATION_CROPS = 32
_RIDGE_PENALTY = 1e-3


def load_source(source: str) -> SCFormer:
    """Load the network to grow from: a variant's starter weights, or a checkpoint."""
    if source.lower() in SCFORMER_VARIANTS:
        backbone = SCFormer(source)
        load_backbone(backbone, STARTER)
        return backbone
    checkpoint = Checkpoint.read(source)
    arch = dict(checkpoint.meta.get("arch") or {})
    if arch.pop("type", None) != SCFormer.family:
        raise CheckpointError(
            f"{source} does not record an SCFormer. --from takes a variant's name, or a file "
            "that mmscformer wrote for one."
        )
    arch.pop("name", None)
    backbone = SCFormer(arch)
    load_backbone(backbone, checkpoint)
    return backbone


def check_can_grow(small: SCFormerArch, large: object) -> None:
    if not isinstance(large, SCFormerArch):
        raise ConfigError("Only an SCFormer can be grown. Leave --from out.")
    for field in ("channels", "depths"):
        before, after = getattr(small, field), getattr(large, field)
        if any(old > new for old, new in zip(before, after, strict=True)):
            raise ConfigError(
                f"--from has {field} {before}, which do not fit into {after}. "
                "Grow from a smaller variant."
            )
    same_mixers = all(
        large.mixers_of(stage)[:depth] == small.mixers_of(stage)
        for stage, depth in enumerate(small.depths)
    )
    same_attention = small.num_heads == large.num_heads and small.pool_sizes == large.pool_sizes
    if not (same_mixers and same_attention):
        raise ConfigError(
            "--from has other mixers, num_heads or pool_sizes than the network to train. "
            "Grow from one that has the same, or leave --from out."
        )


@HOOKS.register_module()
class GrowHook(Hook):
    """Initialises a ``FeatureDistiller``'s backbone from ``source``, unless the run is resumed."""

    def __init__(self, source: str) -> None:
        self.source = source

    def before_train(self, runner: Runner) -> None:
        if runner.iter:
            return
        model, dataset = runner.bare_model, runner.train_dataloader.dataset
        indices = torch.randint(len(dataset), [_CALIBRATION_CROPS]).tolist()
        crops = torch.stack([dataset[index]["inputs"] for index in indices])
        images = model.normalise(crops.to(next(model.parameters()).device) / 255)
        grown = copy.deepcopy(model.backbone).cpu()  # Not every device has double precision.
        grow(load_source(self.source), grown, images.cpu())
        model.backbone.load_state_dict(grown.state_dict())
        for tensor in model.backbone.state_dict().values():
            broadcast(tensor)


@torch.no_grad()
def grow(small: SCFormer, large: SCFormer, images: Tensor) -> None:
    """Initialise ``large`` from ``small``, on the CPU, and leave both in eval mode.

    The features are exactly the same where each width is multiplied by a whole number. Otherwise
    SCA's softmax and LayerNorm count the repeated channels more often than the others.

    Args:
        small: The trained network.
        large: The network to initialise. None of its stages may be narrower or shallower.
        images: A normalised calibration batch. An FFN that gains or loses its depthwise conv, or
            loses hidden channels, cannot be copied, so it is fitted to the old one's output.
    """
    check_can_grow(small.arch, large.arch)
    source = small.eval().state_dict()
    for key, tensor in large.eval().state_dict().items():
        if key in source:
            tensor.copy_(widen(source[key], tensor.shape))
    for stage in range(large.num_stages):
        for old, new in zip_longest(small.stages[stage].blocks, large.stages[stage].blocks):
            if old is None:
                is_sca = isinstance(new.mixer, SpatialCoordinationAttention)
                _zero(new.mixer.proj if is_sca else new.mixer)
                _zero(new.ffn.reduce)
            elif (
                type(new.ffn.depthwise) is not type(old.ffn.depthwise)
                or new.ffn.expand.out_channels < old.ffn.expand.out_channels
            ):
                _zero(new.ffn.reduce)
                (target,) = _outputs(small, images, old)
                _fit_ffn(large, new, images, target)


def _fit_ffn(backbone: SCFormer, block: Block, images: Tensor, target: Tensor) -> None:
    """Fit the FFN's zeroed last conv by ridge regression, so that the block outputs ``target``."""
    ffn = block.ffn
    hidden, output = _outputs(backbone, images, ffn.depthwise or ffn.expand, block)
    residual = target[:, source_channels(output.shape[1], target.shape[1])] - output
    x, y = (t.movedim(1, -1).flatten(0, 2).double() for t in (F.gelu(hidden), residual))
    centred = x - x.mean(0)
    gram = centred.T @ centred
    gram.diagonal().add_(_RIDGE_PENALTY * gram.diagonal().mean())
    weight = torch.linalg.solve(gram, centred.T @ y)
    ffn.reduce.weight.copy_(weight.T[..., None, None])
    ffn.reduce.get_parameter("bias").copy_(y.mean(0) - x.mean(0) @ weight)


def _outputs(backbone: SCFormer, images: Tensor, *modules: nn.Module) -> list[Tensor]:
    """Return the outputs of these modules of the backbone, in the order in which they run."""
    outputs: list[Tensor] = []
    hooks = [module.register_forward_hook(lambda _, x, y: outputs.append(y)) for module in modules]
    backbone(images)
    for hook in hooks:
        hook.remove()
    return outputs


def _zero(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.zero_()
