"""Initialises a smaller SCFormer from a larger one.

The smaller network takes the most useful blocks, channels and neurons. Its convs are then refitted
by least squares, in order, so that each makes up for what was left out before it.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.registered import SCFormer
from ..backbones.scformer import InceptionLocalRepresentation, SpatialCoordinationAttention
from .layer_settings import downsample_of, pass_through
from .least_squares import as_rows, patches_at, regress

_FIT_PIXELS = 20_000


@dataclass
class _Goal:
    """What a conv of the smaller network is refitted to.

    Attributes:
        wanted: Its outputs at the sampled pixels, or the residual stream once they are added to it.
        stream_norm: In the second case, the norm at which its branch reads the stream.
        next_norm: The BatchNorm that follows a conv without a bias.
    """

    wanted: Tensor
    stream_norm: nn.Module | None = None
    next_norm: Any = None


class _Activations:
    """The inputs and outputs of a network's layers on a batch, at a sample of their pixels."""

    def __init__(self) -> None:
        self.inputs: dict[nn.Module, Tensor] = {}
        self.outputs: dict[nn.Module, Tensor] = {}

    def keep_input(self, module: nn.Module, inputs: tuple[Tensor]) -> None:
        self.inputs[module] = _sample(inputs[0])

    def keep_output(self, module: nn.Module, inputs: object, output: Tensor) -> None:
        self.outputs[module] = _sample(output)


def _sampled_pixels(feature_map: Tensor) -> Tensor:
    """Return indices of pixels, which are the same for all feature maps of one size."""
    count = feature_map[:, 0].numel()
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return order[:_FIT_PIXELS].to(feature_map.device)


def _sample(feature_map: Tensor) -> Tensor:
    return as_rows(feature_map)[_sampled_pixels(feature_map)]


@torch.no_grad()
def shrink(large: SCFormer, small: SCFormer, images: Tensor) -> None:
    """Initialise ``small`` from ``large``, and leave both in eval mode.

    Args:
        large: The trained network.
        small: The network to initialise, with the same heads and pools. None of its stages may be
            wider or deeper, and its mixers are the first of the other's.
        images: A normalised calibration batch, whose sides are multiples of 32.
    """
    seen = _record(large.eval(), images)
    goals: dict[nn.Module, _Goal] = {}

    def copy_downsample(new: Any, old: Any, outputs: Tensor, inputs: Tensor | None) -> None:
        _copy(new.conv, old.conv, outputs, inputs)
        _copy(new.norm, old.norm, outputs)
        goals[new.conv] = _Goal(seen.outputs[old.conv][:, outputs], next_norm=new.norm)

    usefulness = _read_strength(large.stem[1].conv)
    channels = _most_useful(usefulness, [small.arch.channels[0] // 2])
    copy_downsample(small.stem[0], large.stem[0], channels, None)
    for stage, (new, old) in enumerate(zip(small.stages, large.stages, strict=True)):
        previous = channels
        channels = _stream_channels(old.blocks, small.arch.channels[stage])
        copy_downsample(
            downsample_of(small, stage), downsample_of(large, stage), channels, previous
        )
        kept = _blocks_to_keep(old.blocks, new.blocks, seen)
        ends = [*kept[1:], len(old.blocks)]
        for block, index, end in zip(new.blocks, kept, ends, strict=True):
            goals |= _copy_mixer(block, old.blocks[index], channels, seen)
            goals |= _copy_ffn(block, old.blocks[index], channels, seen)
            # A block also stands for the dropped ones after it.
            stream = seen.outputs[old.blocks[end - 1]][:, channels]
            goals[block.ffn.reduce] = _Goal(stream, stream_norm=block.norm2)
        _copy(small.out_norms[str(stage)], large.out_norms[str(stage)], channels)
    _refit(small.eval(), goals, images)


def _record(backbone: SCFormer, images: Tensor) -> _Activations:
    seen = _Activations()
    with ExitStack() as hooks:
        for name, module in backbone.named_modules():
            if name.endswith(("norm1", "norm2", "reduce", "mixer.proj")):
                hooks.enter_context(module.register_forward_pre_hook(seen.keep_input))
            is_block = hasattr(module, "ffn")
            if is_block or name.endswith((".conv", "expand", "value")):
                hooks.enter_context(module.register_forward_hook(seen.keep_output))
        backbone(images)
    return seen


def _read_strength(layer: Any) -> Tensor:
    """Return the sum of the squared weights on each of a layer's input channels."""
    return layer.weight.transpose(0, 1).flatten(1).square().sum(1)


def _most_useful(usefulness: Tensor, counts: Sequence[int]) -> Tensor:
    """Return the indices of the best ``counts[i]`` channels of each of as many equal groups."""
    groups = torch.arange(len(usefulness), device=usefulness.device).chunk(len(counts))
    chosen = []
    for group, count in zip(groups, counts, strict=True):
        best = usefulness[group].argsort(descending=True)[:count]
        chosen.append(group[best].sort().values)
    return torch.cat(chosen)


def _stream_channels(blocks: Sequence[Any], width: int) -> Tensor:
    """Choose the channels that the SFFNs read most. Each stays in its quarter, for ILR's sake."""
    strengths = [_read_strength(block.ffn.expand) * block.norm2.weight**2 for block in blocks]
    usefulness = F.normalize(torch.stack(strengths), p=1).sum(0)
    return _most_useful(usefulness, [width // 4] * 4)


def _blocks_to_keep(old: Sequence[Any], new: Sequence[Any], seen: _Activations) -> list[int]:
    """Drop the pairs of blocks that change the stream least, keeping the order of the mixers."""
    changes = []
    for block in old:
        before, after = seen.inputs[block.norm1], seen.outputs[block]
        changes.append(float((after - before).var(0).sum() / after.var(0).sum()))
    wanted_mixers = [type(block.mixer) for block in new]
    kept = list(range(len(old)))
    while len(kept) > len(new):
        count = min(2, len(kept) - len(new))
        options = [
            kept[:start] + kept[start + count :] for start in range(1, len(kept) - count + 1)
        ]
        fitting = [
            option
            for option in options
            if [type(old[index].mixer) for index in option[: len(new)]] == wanted_mixers
        ]
        kept = max(fitting, key=lambda option: sum(changes[index] for index in option))
    return kept


def _copy(new: nn.Module, old: nn.Module, outputs: Tensor, inputs: Tensor | None = None) -> None:
    """Copy these output and input channels of a layer into the first outputs of another."""
    for key, tensor in new.state_dict().items():
        if tensor.ndim:
            kept = old.state_dict()[key][outputs]
            if tensor.ndim > 1 and inputs is not None:
                kept = kept[:, inputs]
            tensor[: len(outputs)] = kept


def _copy_mixer(new: Any, old: Any, channels: Tensor, seen: _Activations) -> dict[nn.Module, _Goal]:
    _copy(new.norm1, old.norm1, channels)
    if isinstance(new.mixer, SpatialCoordinationAttention):
        return _copy_sca(new, old, channels, seen)
    if isinstance(new.mixer, InceptionLocalRepresentation):
        groups = channels.split(new.mixer.split_sizes)
        first_channel = 0
        for conv, source, group in zip(
            new.mixer.children(), old.mixer.children(), groups, strict=True
        ):
            _copy(conv, source, group - first_channel)
            first_channel += len(source.weight)
    else:
        _copy(new.mixer, old.mixer, channels)
    return {}


def _copy_sca(new: Any, old: Any, channels: Tensor, seen: _Activations) -> dict[nn.Module, _Goal]:
    sca, source = new.mixer, old.mixer
    # A value counts through its own gate, and as a term of its head's weighted sums.
    through_gate = seen.inputs[source.proj].var(0) * _read_strength(source.proj)
    as_term = seen.outputs[source.value].square().mean(0)
    usefulness = through_gate / through_gate.sum().clamp_min(1e-20) + as_term / as_term.sum()
    values = _most_useful(usefulness, [sca.head_dim] * sca.num_heads)
    _copy(sca.value, source.value, values, channels)
    _copy(sca.gate, source.gate, values)
    _copy(sca.proj, source.proj, channels, values)
    sca.temperature.copy_(source.temperature)

    descriptors = _most_useful(_read_strength(source.qk), [sca.qk.in_features])
    _copy(sca.descriptors, source.descriptors, descriptors, channels)
    queries_and_keys = torch.cat([values, values + source.proj.in_channels])
    _copy(sca.qk, source.qk, queries_and_keys, descriptors)
    return {
        sca.value.conv: _Goal(seen.outputs[source.value.conv][:, values], next_norm=sca.value.norm),
        sca.proj: _Goal(seen.inputs[old.norm2][:, channels], stream_norm=new.norm1),
    }


def _copy_ffn(new: Any, old: Any, channels: Tensor, seen: _Activations) -> dict[nn.Module, _Goal]:
    """Take the most useful neurons. If there is room for more, those keep their random weights."""
    ffn, source = new.ffn, old.ffn
    usefulness = seen.inputs[source.reduce].var(0) * _read_strength(source.reduce)
    neurons = _most_useful(usefulness, [ffn.expand.out_channels])
    _copy(new.norm2, old.norm2, channels)
    _copy(ffn.expand, source.expand, neurons, channels)
    if ffn.depthwise is not None:
        pass_through(ffn.depthwise)
        if source.depthwise is not None:
            _copy(ffn.depthwise, source.depthwise, neurons)
    ffn.reduce.weight.zero_()
    ffn.reduce.weight[:, : len(neurons)] = source.reduce.weight[channels][:, neurons]
    return {ffn.expand: _Goal(seen.outputs[source.expand][:, neurons])}


def _refit(backbone: SCFormer, goals: dict[nn.Module, _Goal], images: Tensor) -> None:
    """Run the backbone once, and correct each conv as the images reach it."""
    seen = _Activations()
    with ExitStack() as hooks:
        for conv, goal in goals.items():
            hooks.enter_context(conv.register_forward_hook(partial(_correct, goal, seen)))
            if goal.stream_norm is not None:
                hooks.enter_context(goal.stream_norm.register_forward_pre_hook(seen.keep_input))
        backbone(images)


def _correct(
    goal: _Goal, seen: _Activations, conv: Any, inputs: tuple[Tensor], output: Tensor
) -> Tensor:
    """Add the regression of a conv's error to its weights, and return its corrected output."""
    count = goal.wanted.shape[1]
    error = goal.wanted - _sample(output)[:, :count]
    if goal.stream_norm is not None:
        error -= seen.inputs[goal.stream_norm]
    if conv.kernel_size == (1, 1):
        features = _sample(inputs[0])
    else:
        features = patches_at(inputs[0], _sampled_pixels(output), stride=2).flatten(1)
    weight, bias = regress(features, error)
    conv.weight[:count] += weight.T.reshape(count, *conv.weight.shape[1:])
    if goal.next_norm is None:
        conv.bias[:count] += bias
    else:
        goal.next_norm.running_mean -= bias
    return conv.forward(inputs[0])
