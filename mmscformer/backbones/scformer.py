"""SCFormer: Spatial Coordination for Efficient and Robust Vision Transformers.

The network is a stem and four stages of blocks. Each block is a mixer and a feed-forward network:

    even blocks:  x + ILR(norm(x)),  then  x + SFFN(norm(x))
    odd blocks:   x + SCA(norm(x)),  then  x + SFFN(norm(x))

This file needs only PyTorch, so it can be copied into another project, under Apache-2.0:

    model = SCFormer("s").eval()
    load_weights(model, "scformer_s.pth")
    feature_maps = model(images)  # RGB, normalised with ImageNet's mean and std
"""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

STRIDES = (4, 8, 16, 32)
TRAINS_IN_CHANNELS_LAST = torch.__version__ >= "2.2"  # It is slow before that.
MAX_RECOMPUTED_WIDTH = 160
MIN_RECOMPUTED_VALUES = 2**20
NormLayer = Callable[[int], nn.Module]
PoolSizes = tuple[tuple[int, int], ...]
if TYPE_CHECKING:
    FeatureMaps = tuple[Tensor, ...]
else:
    FeatureMaps = list[Tensor]  # TorchScript has no tuple of variable length.


@dataclass(frozen=True)
class SCFormerArch:
    """The shape of an SCFormer. Each tuple has one entry for each of the four stages.

    Attributes:
        channels: The stages' widths, each a multiple of 4 and of its number of heads.
        depths: Their numbers of blocks.
        expansions: The SFFN's hidden width, as a multiple of the stage's.
        depthwise_ffn_stages: How many stages, from the first, have the SFFN's depthwise conv.
        num_heads: SCA's heads.
        pool_sizes: The (height, width) windows of SCA's descriptors.
        mixers: Each block's mixer: 'ilr', 'sca' or 'conv7'. None alternates ILR and SCA.
    """

    channels: tuple[int, ...]
    depths: tuple[int, ...]
    expansions: tuple[int, ...]
    depthwise_ffn_stages: int
    num_heads: tuple[int, ...] = (1, 2, 5, 8)
    pool_sizes: tuple[PoolSizes, ...] = (
        ((12, 6), (6, 12), (8, 8)),
        ((8, 4), (4, 8), (4, 4)),
        ((6, 3), (3, 6), (2, 2)),
        ((3, 1), (1, 3), (1, 1)),
    )
    mixers: tuple[tuple[str, ...], ...] | None = None

    def mixers_of(self, stage: int) -> tuple[str, ...]:
        if self.mixers is None:
            return tuple(("ilr", "sca")[block % 2] for block in range(self.depths[stage]))
        return self.mixers[stage]


SCFORMER_VARIANTS = {
    "xxs": SCFormerArch((24, 48, 120, 192), (2, 2, 4, 2), (8, 4, 4, 4), 3),
    "xs": SCFormerArch((32, 64, 160, 256), (2, 2, 6, 2), (4, 4, 4, 4), 3),
    "s": SCFormerArch((40, 80, 200, 320), (2, 2, 8, 2), (4, 4, 4, 4), 2),
    "m": SCFormerArch((48, 96, 200, 384), (2, 2, 10, 4), (4, 4, 4, 4), 2),
    "ml": SCFormerArch((64, 128, 300, 512), (2, 4, 12, 4), (4, 4, 4, 3), 1),
    "l": SCFormerArch((72, 144, 320, 512), (4, 4, 16, 4), (4, 4, 4, 4), 1),
}


# Layers


@torch.fx.wrap
def gelu(x: Tensor, inplace: bool) -> Tensor:
    """In inference, overwriting the input saves allocating a feature map."""
    # oneDNN's GELU is twice as fast in bfloat16, but PyTorch gives it only contiguous tensors.
    as_nhwc = (
        x.dtype == torch.bfloat16
        and x.is_cpu
        and x.is_contiguous(memory_format=torch.channels_last)
    )
    if as_nhwc:
        x = x.permute(0, 2, 3, 1)
    x = torch.ops.aten.gelu_(x) if inplace else F.gelu(x)
    return x.permute(0, 3, 1, 2) if as_nhwc else x


@torch.fx.wrap
def add_residual(x: Tensor, branch: Tensor, inplace: bool) -> Tensor:
    return branch.add_(x) if inplace and branch.dtype == x.dtype else x + branch


def depthwise_conv(width: int, kernel: tuple[int, int]) -> nn.Conv2d:
    padding = (kernel[0] // 2, kernel[1] // 2)
    return nn.Conv2d(width, width, kernel, padding=padding, groups=width, bias=False)


class ConvNorm(nn.Module):
    """A conv without bias, padded to keep the size at stride 1, then a norm."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        norm_layer: NormLayer,
        stride: int = 1,
        groups: int = 1,
    ) -> None:
        super().__init__()
        padding = kernel_size // 2
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
        )
        self.norm = norm_layer(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Downsample(ConvNorm):
    """Halves each side, rounding up: 3x3 conv of stride 2, norm, GELU."""

    def __init__(self, in_channels: int, out_channels: int, norm_layer: NormLayer) -> None:
        super().__init__(in_channels, out_channels, 3, norm_layer, stride=2)
        self.inplace = False

    def forward(self, x: Tensor) -> Tensor:
        return gelu(self.norm(self.conv(x)), self.inplace)


class InceptionLocalRepresentation(nn.Module):
    """ILR: depthwise 3x1, 1x3 and 7x7 convs on a quarter, a quarter and half of the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.split_sizes = [width // 4, width // 4, width // 2]
        self.conv_h = depthwise_conv(width // 4, (3, 1))
        self.conv_w = depthwise_conv(width // 4, (1, 3))
        self.conv_square = depthwise_conv(width // 2, (7, 7))

    def forward(self, x: Tensor) -> Tensor:
        tall, wide, square = x.split(self.split_sizes, dim=1)
        return torch.cat([self.conv_h(tall), self.conv_w(wide), self.conv_square(square)], dim=1)


@torch.fx.wrap
def average_pool(x: Tensor, window: list[int]) -> Tensor:
    """Average pooling. The window shrinks to fit a feature map that is smaller than it."""
    height, width = window
    if x.shape[2] < height:
        height = int(x.shape[2])
    if x.shape[3] < width:
        width = int(x.shape[3])
    if height == 1 and width == 1:
        return x
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript would compile both operands.)
        if _may_pool_to_one_line(x, height, width):
            return _pool_to_column(x, height, width)
    return F.avg_pool2d(x, [height, width])


class PooledDescriptors(nn.Module):
    """Pools a (B, C, H, W) feature map with windows of several shapes into (B, tokens, C/2)."""

    def __init__(self, width: int, pool_sizes: PoolSizes) -> None:
        super().__init__()
        self.windows = [list(size) for size in pool_sizes]
        self.dilation = 1
        self.projs = nn.ModuleList(nn.Conv2d(width, width // 2, 1) for _ in pool_sizes)
        self.norm = nn.LayerNorm(width // 2)

    def forward(self, x: Tensor) -> Tensor:
        if self.dilation > 1:  # Pool only the pixels that a strided stage would have had.
            x = x[:, :, :: self.dilation, :: self.dilation]
        tokens = []
        for index, proj in enumerate(self.projs):
            pooled = self.pool(x, self.windows[index])
            tokens.append(proj(pooled).flatten(2).transpose(1, 2))
        return F.gelu(self.norm(torch.cat(tokens, dim=1)))

    def pool(self, x: Tensor, window: list[int]) -> Tensor:
        return average_pool(x, window)


class SpatialCoordinationAttention(nn.Module):
    """SCA: attention between channels, with queries and keys taken from pooled descriptors.

    A head of d channels has a d x d attention matrix, so the cost is linear in the image's area.
    """

    def __init__(
        self, width: int, num_heads: int, pool_sizes: PoolSizes, norm_layer: NormLayer
    ) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.head_dim = width // num_heads
        self.descriptors = PooledDescriptors(width, pool_sizes)
        self.qk = nn.Linear(width // 2, 2 * width)
        self.temperature = nn.Parameter(torch.ones(num_heads, 1, 1))
        self.value = ConvNorm(width, width, 1, norm_layer)
        self.gate = ConvNorm(width, width, 3, norm_layer, groups=width)
        self.proj = nn.Conv2d(width, width, 1)
        self.inplace = False

    def forward(self, x: Tensor) -> Tensor:
        value = self.value(x)
        attended = self.attend(self.attention(x), value)
        gate = gelu(self.gate(value), self.inplace)
        # Keep the gate first: a product takes its first factor's memory format, here that of x.
        if self.inplace:
            return self.proj(gate.add_(1).mul_(attended))
        return self.proj((1 + gate) * attended)

    def attention(self, x: Tensor) -> Tensor:
        """Return softmax(temperature * cosine(Q, K)), as (B, heads, d, d) in float32 or better."""
        qk = self.qk(self.descriptors(x))  # (B, tokens, 2C)
        # The lengths are sums over thousands of tokens, which would overflow in half precision.
        qk = qk.to(torch.promote_types(qk.dtype, torch.float32))
        qk = qk * qk.square().sum(dim=1, keepdim=True).clamp(min=1e-24).rsqrt()  # Unit length.
        qk = qk.reshape(qk.shape[0], -1, 2 * self.num_heads, self.head_dim).transpose(1, 2)
        query, key = qk.split(self.num_heads, dim=1)  # Each is (B, heads, tokens, d).
        cosines = query.transpose(2, 3) @ key
        return (cosines * self.temperature).softmax(dim=-1)

    def attend(self, attention: Tensor, value: Tensor) -> Tensor:
        """Multiply each head's channels of the (B, C, H, W) value by its attention matrix."""
        heads = value.reshape(value.shape[0], self.num_heads, self.head_dim, -1)
        return (attention.to(value.dtype) @ heads).reshape(value.shape)


class SwitchableFeedForward(nn.Module):
    """SFFN: two 1x1 convs. The early stages have a depthwise 3x3 conv between them."""

    def __init__(self, width: int, expansion: int, depthwise: bool) -> None:
        super().__init__()
        hidden = width * expansion
        self.expand = nn.Conv2d(width, hidden, 1)
        self.depthwise = (
            nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden) if depthwise else None
        )
        self.reduce = nn.Conv2d(hidden, width, 1)
        self.inplace = False

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript would compile both operands.)
            if self.training and _is_worth_recomputing(x):
                return checkpoint(self.layers, x, use_reentrant=False, preserve_rng_state=False)
        return self.layers(x)

    def layers(self, x: Tensor) -> Tensor:
        x = gelu(self.expand(x), self.inplace)
        if self.depthwise is not None:
            x = gelu(self.depthwise(x), self.inplace)
        return self.reduce(x)


class DropPath(nn.Module):
    """In training, zeroes a residual branch for a random fraction of the samples."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        # With a Python float, torch.compile would build a separate graph for each block.
        self.keep_prob = torch.tensor(1 - rate, device="cpu") if rate else None

    def forward(self, x: Tensor) -> Tensor:
        if self.keep_prob is None:
            return x
        if not self.training:
            return x
        is_kept = torch.rand([x.shape[0], 1, 1, 1], device=x.device) < self.keep_prob
        return x * (is_kept / self.keep_prob).to(x.dtype)

    def extra_repr(self) -> str:
        return f"rate={self.rate:.3f}"


# Blocks, stages and the network


class Block(nn.Module):
    """A mixer and then an SFFN, each with a norm before it and a residual connection."""

    def __init__(
        self,
        width: int,
        mixer: nn.Module,
        ffn: SwitchableFeedForward,
        norm_layer: NormLayer,
        drop_path_rate: float,
    ) -> None:
        super().__init__()
        self.norm1 = norm_layer(width)
        self.mixer = mixer
        self.norm2 = norm_layer(width)
        self.ffn = ffn
        self.drop_path = DropPath(drop_path_rate)
        self.inplace = False

    def forward(self, x: Tensor) -> Tensor:
        x = add_residual(x, self.drop_path(self.mixer(self.norm1(x))), self.inplace)
        return add_residual(x, self.drop_path(self.ffn(self.norm2(x))), self.inplace)


class Stage(nn.Module):
    """A downsampling conv, except in stage 0, and then the blocks."""

    def __init__(
        self,
        arch: SCFormerArch,
        index: int,
        norm_layer: NormLayer,
        drop_path_rates: Sequence[float],
    ) -> None:
        super().__init__()
        width = arch.channels[index]
        self.downsample: nn.Module = nn.Identity()
        if index > 0:
            self.downsample = Downsample(arch.channels[index - 1], width, norm_layer)
        self.blocks = nn.ModuleList()
        for kind, drop_path_rate in zip(arch.mixers_of(index), drop_path_rates, strict=True):
            mixer: nn.Module
            if kind == "ilr":
                mixer = InceptionLocalRepresentation(width)
            elif kind == "sca":
                heads, pool_sizes = arch.num_heads[index], arch.pool_sizes[index]
                mixer = SpatialCoordinationAttention(width, heads, pool_sizes, norm_layer)
            elif kind == "conv7":  # The baseline of the paper's ablations.
                mixer = depthwise_conv(width, (7, 7))
            else:
                raise ValueError(f"A mixer is 'ilr', 'sca' or 'conv7', not {kind!r}.")
            depthwise = index < arch.depthwise_ffn_stages
            ffn = SwitchableFeedForward(width, arch.expansions[index], depthwise)
            self.blocks.append(Block(width, mixer, ffn, norm_layer, drop_path_rate))

    def forward(self, x: Tensor, with_cp: bool = False) -> Tensor:
        x = self.downsample(x)
        for block in self.blocks:
            if with_cp and not torch.jit.is_scripting():
                x = run_with_recompute(block, x)
            else:
                x = block(x)
        return x

    def dilate(self, dilation: int) -> None:
        """Replace the stride by dilation. Every ``dilation``-th pixel keeps its strided value."""
        _dilate_conv(self.downsample.get_submodule("conv"), dilation // 2)
        for module in self.blocks.modules():
            if isinstance(module, PooledDescriptors):
                module.dilation = dilation
            elif isinstance(module, nn.Conv2d) and module.kernel_size != (1, 1):
                _dilate_conv(module, dilation)


def _dilate_conv(conv: Any, dilation: int) -> None:
    conv.stride = (1, 1)
    conv.dilation = (dilation, dilation)
    conv.padding = tuple(dilation * (side // 2) for side in conv.kernel_size)


class SCFormer(nn.Module):
    """Maps (B, in_channels, H, W) of any size to a tuple of contiguous NCHW feature maps.

    Args:
        arch: A variant's name, from ``SCFORMER_VARIANTS``, or any other shape.
        in_channels: Channels of the input.
        out_indices: Stages to return, from 0 to 3. Stages past the last one are not built.
        out_norm: Whether each returned feature map passes through a norm of its own.
        drop_path_rate: Stochastic depth in the last block. It rises linearly from 0.
        norm_layer: Makes a norm layer from its number of channels.
        with_cp: Whether to save memory in training by recomputing each block.
        output_stride: 32, or 8 or 16 to dilate the later stages, which keep the same weights.

    Attributes:
        out_channels: The outputs' numbers of channels.
        out_strides: Their strides. Sizes are rounded up.
        min_export_size: A graph that is traced or exported on images with sides of at least this
            length works for all such images. On smaller ones, the pooling windows shrink.
    """

    def __init__(
        self,
        arch: str | SCFormerArch = "l",
        in_channels: int = 3,
        out_indices: Sequence[int] = (0, 1, 2, 3),
        out_norm: bool = True,
        drop_path_rate: float = 0.0,
        norm_layer: NormLayer = nn.BatchNorm2d,
        with_cp: bool = False,
        output_stride: int = 32,
    ) -> None:
        super().__init__()
        if isinstance(arch, str):
            arch = SCFORMER_VARIANTS[arch]
        if output_stride not in (8, 16, 32):
            raise ValueError(f"output_stride must be 8, 16 or 32, not {output_stride!r}.")
        self.arch = arch
        self.in_channels = in_channels
        self.with_cp = with_cp
        self.channels_last = TRAINS_IN_CHANNELS_LAST
        self.strides = tuple(min(stride, output_stride) for stride in STRIDES)
        self.out_indices = tuple(range(4)[index] for index in out_indices)  # -1 becomes 3.
        self.out_channels = tuple(arch.channels[index] for index in self.out_indices)
        self.out_strides = tuple(self.strides[index] for index in self.out_indices)
        self.num_stages = max(self.out_indices) + 1

        width = arch.channels[0]
        self.stem = nn.Sequential(
            Downsample(in_channels, width // 2, norm_layer),
            Downsample(width // 2, width, norm_layer),
        )
        self.stages: Any = nn.ModuleList()
        self.min_export_size = 1
        for index in range(self.num_stages):
            rates = drop_path_rates(arch.depths, index, drop_path_rate)
            stage = Stage(arch, index, norm_layer, rates)
            if self.strides[index] < STRIDES[index]:
                stage.dilate(STRIDES[index] // self.strides[index])
            self.stages.append(stage)
            longest_window = max(max(size) for size in arch.pool_sizes[index])
            shortest_side = (longest_window - 1) * STRIDES[index] + 1
            self.min_export_size = max(self.min_export_size, shortest_side)
        self.out_norms = nn.ModuleDict()
        if out_norm:
            for index in sorted(self.out_indices):
                self.out_norms[str(index)] = norm_layer(arch.channels[index])
        self.apply(_initialise)

    def forward(self, x: Tensor) -> FeatureMaps:
        feature_maps = self.forward_stages(self.forward_stem(x))
        for key, norm in self.out_norms.items():
            feature_maps[int(key)] = norm(feature_maps[int(key)])
        outputs = []
        for index in self.out_indices:
            # Some kernels misread channels-last input, such as mmcv's RoIAlign.
            outputs.append(feature_maps[index].clone(memory_format=torch.contiguous_format))
        if torch.jit.is_scripting():
            return outputs  # type: ignore[return-value]
        return tuple(outputs)

    def forward_stem(self, x: Tensor) -> Tensor:
        """Map (B, in_channels, H, W) images to the first stage's input, at stride 4."""
        x = in_fastest_layout(x, self.channels_last)
        if self.with_cp and not torch.jit.is_scripting():
            return run_with_recompute(self.stem, x)
        return self.stem(x)

    def forward_stages(self, x: Tensor, last: int = 3) -> list[Tensor]:
        """Map the stem's output to that of each stage up to ``last``, before any output norm."""
        feature_maps = []
        for index, stage in enumerate(self.stages):
            if index <= last:
                x = stage(x, self.with_cp)
                feature_maps.append(x)
        return feature_maps


def _initialise(module: nn.Module) -> None:
    """Layers that mix channels start small. Spatial convs keep PyTorch's initialisation."""
    if isinstance(module, nn.Conv2d | nn.Linear):
        if isinstance(module, nn.Linear) or module.kernel_size == (1, 1):
            nn.init.normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def drop_path_rates(depths: Sequence[int], stage: int, last_rate: float) -> list[float]:
    """Return the rates of a stage's blocks. They rise linearly over the whole network."""
    first_block = sum(depths[:stage])
    last_block = sum(depths) - 1
    blocks = range(first_block, first_block + depths[stage])
    return [last_rate * block / last_block for block in blocks]


# Loading and running


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a .pth file of mmscformer's: a backbone's weights, or those of a model that holds one.

    Nothing in the file is run. Output norms that it lacks keep their values.

    Raises:
        ValueError: The file holds another network. The model is left as it was.
    """
    contents = torch.load(path, map_location="cpu", weights_only=True)
    stored = contents.get("state_dict", contents)
    prefix = "backbone." if any(key.startswith("backbone.") for key in stored) else ""
    state = model.state_dict()
    for key, tensor in state.items():
        if prefix + key not in stored and key.startswith("out_norms."):
            continue
        weight = stored.get(prefix + key)
        if weight is None or weight.shape != tensor.shape:
            raise ValueError(f"{path} holds another network, with no {key} of this one's shape.")
        # A weight that is stored in int8 has a scale for each output channel.
        state[key] = weight * stored.get(f"{prefix}{key}.int8_scale", 1)
    for name, module in model.named_modules():
        if name.rpartition(".")[2].startswith("blocks"):
            next_block = f"{prefix}{name}.{len(list(module.children()))}."
            if any(key.startswith(next_block) for key in stored):
                raise ValueError(f"{path} holds another network, with more of {name}.")
    model.load_state_dict(state)


@torch.fx.wrap
def in_fastest_layout(x: Tensor, channels_last: bool) -> Tensor:
    """Return ``x`` in channels-last if that is asked for, except where it is wrong or slow."""
    # MPS is reported to give wrong gradients in it (PyTorch's bug 175190). In float32, cuDNN
    # would spend seconds preparing its depthwise convs for each new image size.
    is_cuda_float32 = x.is_cuda and x.dtype == torch.float32 and not torch.is_autocast_enabled()
    if channels_last and not x.is_mps and not is_cuda_float32:
        return x.contiguous(memory_format=torch.channels_last)
    return x.contiguous()


def run_with_recompute(module: nn.Module, x: Tensor) -> Tensor:
    """Return ``module(x)`` with gradient checkpointing. BatchNorms count each batch only once."""
    if not torch.is_grad_enabled():
        return module(x)
    # The compiler already updates the statistics only once. torch 2.1 lacks this function.
    if hasattr(torch.compiler, "is_compiling") and torch.compiler.is_compiling():
        return checkpoint(module, x, use_reentrant=False)
    contexts = nullcontext(), _PreserveBatchNormStats(module)
    return checkpoint(module, x, use_reentrant=False, context_fn=lambda: contexts)


class _PreserveBatchNormStats:
    """Lets a module's BatchNorms update copies of their buffers, which are then dropped.

    This is a class so that it is reusable: a retained graph enters it in each backward pass.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __enter__(self) -> None:
        self.originals = []
        for layer in self.module.modules():
            if layer.training:
                for name, buffer in list(layer.named_buffers(recurse=False)):
                    self.originals.append((layer, name, buffer))
                    setattr(layer, name, buffer.clone())

    def __exit__(self, *exception: object) -> None:
        for layer, name, buffer in self.originals:
            setattr(layer, name, buffer)


def _is_worth_recomputing(x: Tensor) -> bool:
    """Return whether an SFFN with this input should compute its hidden layers again for backward.

    In the early stages they take over a third of the network's memory, and little of its time.
    """
    if not isinstance(x, Tensor) or not x.requires_grad or torch.jit.is_tracing():
        return False
    if hasattr(torch.compiler, "is_compiling") and torch.compiler.is_compiling():
        return False  # The compiler chooses for itself what to keep.
    if hasattr(torch.func, "debug_unwrap") and torch.func.debug_unwrap(x) is not x:
        return False  # torch.func's transforms cannot checkpoint.
    return x.shape[1] <= MAX_RECOMPUTED_WIDTH and x.numel() >= MIN_RECOMPUTED_VALUES


def _may_pool_to_one_line(x: Tensor, height: int, width: int) -> bool:
    """Return whether ``torch.export`` is running, with sizes that allow a pooled side of 1."""
    if not (hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()):
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    has_two_rows = statically_known_true(x.shape[2] >= 2 * height)
    has_two_columns = statically_known_true(x.shape[3] >= 2 * width)
    return not (has_two_rows and has_two_columns)


def _pool_to_column(x: Tensor, height: int, width: int) -> Tensor:
    """Return the pooled pixels as (B, C, pixels, 1).

    ``torch.export`` refuses a side that is 1 for only some inputs. So this pools a spare row and
    column, and leaves them out once the feature map is flat.
    """
    pooled = F.avg_pool2d(F.pad(x, (0, width, 0, height)), [height, width])
    rows, columns = pooled.shape[2] - 1, pooled.shape[3] - 1
    pixels = torch.arange(rows * columns, device=x.device)
    return pooled[:, :, pixels // columns, pixels % columns].unsqueeze(3)
