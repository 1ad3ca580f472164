"""iFormer: Inception Transformer (Si et al., NeurIPS 2022).

Each block's mixer sends some channels through a depthwise conv and a max-pool, and the others
through attention. The state-dict keys are those of the authors' checkpoints.

This file needs only PyTorch, so it can be copied into another project, under Apache-2.0:

    model = IFormer("s").eval()
    load_weights(model, "my_weights.pth")
    feature_maps = model(images)
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

HEAD_WIDTH = 32
_POS_EMBED_SIDES = (56, 28, 14, 7)
_FIRST_LAYER_SCALE_STAGE = 2
NormLayer = Callable[[int], nn.Module]
if TYPE_CHECKING:
    FeatureMaps = tuple[Tensor, ...]
else:
    FeatureMaps = list[Tensor]  # TorchScript has no tuple of variable length.


@dataclass(frozen=True)
class IFormerArch:
    """The shape of a network. Tuples hold one entry for each of the four stages.

    Attributes:
        channels: The widths.
        attention_heads: For each block, how many heads of 32 channels go to attention. The
            other channels go to the conv and the max-pool.
        attention_strides: The stride of the pooling before attention.
        kernel_size: The kernel size of the depthwise convs.
    """

    channels: tuple[int, ...]
    attention_heads: tuple[tuple[int, ...], ...]
    attention_strides: tuple[int, ...] = (2, 2, 1, 1)
    kernel_size: int = 3

    @property
    def depths(self) -> tuple[int, ...]:
        return tuple(map(len, self.attention_heads))


IFORMER_VARIANTS = {
    "s": IFormerArch((96, 192, 320, 384), ((1,) * 3, (3,) * 3, (7,) * 4 + (9,) * 5, (11,) * 3)),
    "b": IFormerArch((96, 192, 384, 512), ((1,) * 4, (3,) * 6, (8,) * 7 + (10,) * 7, (15,) * 6)),
    "l": IFormerArch((96, 192, 448, 640), ((1,) * 4, (3,) * 6, (10,) * 9 + (12,) * 9, (19,) * 8)),
}


# Layers


def depthwise_conv(width: int, kernel_size: int) -> nn.Conv2d:
    return nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2, groups=width, bias=False)


class ChannelLayerNorm(nn.LayerNorm):
    """LayerNorm over the channels of an NCHW feature map."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)
        pixels = F.layer_norm(pixels, self.normalized_shape, self.weight, self.bias, self.eps)
        return pixels.permute(0, 3, 1, 2)


class HighFrequencyMixer(nn.Module):
    """Doubles its channels: half go through a depthwise conv, and half through a max-pool."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.half_width = width // 2
        self.conv1 = nn.Conv2d(self.half_width, width, 1, bias=False)
        self.proj1 = depthwise_conv(width, kernel_size)
        self.proj2 = nn.Conv2d(self.half_width, width, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for_conv, for_pool = x.split([self.half_width, self.half_width], dim=1)
        convolved = self.proj1(self.conv1(for_conv))
        pooled = self.proj2(F.max_pool2d(for_pool, 3, stride=1, padding=1))
        return F.gelu(convolved), F.gelu(pooled)


@torch.fx.wrap
def average_pool(x: Tensor, stride: int) -> Tensor:
    """Average pooling that rounds the size up, so the last windows may hold fewer pixels."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript would compile both operands.)
        if hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting():
            # With ceil_mode, torch.export would accept only multiples of the stride.
            padding = (0, stride - 1, 0, stride - 1)
            coverage = F.avg_pool2d(F.pad(torch.ones_like(x[:1, :1]), padding), stride)
            return F.avg_pool2d(F.pad(x, padding), stride) / coverage
    return F.avg_pool2d(x, stride, ceil_mode=True, count_include_pad=False)


class LowFrequencyMixer(nn.Module):
    """Self-attention over a feature map pooled by ``stride``, upsampled to the original size."""

    def __init__(self, heads: int, stride: int) -> None:
        super().__init__()
        self.heads = heads
        self.head_width = HEAD_WIDTH
        self.stride = stride
        self.qkv = nn.Linear(heads * HEAD_WIDTH, 3 * heads * HEAD_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        if self.stride > 1:
            x = average_pool(x, self.stride)
        tokens = self.qkv(x.flatten(2).transpose(1, 2))
        qkv = tokens.reshape(batch, -1, 3, self.heads, self.head_width)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        # The fused kernel never materialises the tokens x tokens matrix.
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        mixed = mixed.reshape(batch, x.shape[2], x.shape[3], channels)
        if self.stride > 1:  # Upsample and crop at once, so one graph fits odd and even sizes.
            columns = torch.arange(width, device=x.device) // self.stride
            rows = torch.arange(height, device=x.device) // self.stride
            # Core ML's converter would make these floats, but for the casts.
            mixed = mixed.index_select(2, columns.int()).index_select(1, rows.int())
        return mixed.permute(0, 3, 1, 2)


class InceptionMixer(nn.Module):
    """Splits the channels between the two mixers above, and fuses their outputs."""

    def __init__(self, width: int, heads: int, attention_stride: int, kernel_size: int) -> None:
        super().__init__()
        low = heads * HEAD_WIDTH
        high = width - low
        joined = 2 * high + low
        self.split_sizes = [high, low]
        self.high_mixer = HighFrequencyMixer(high, kernel_size)
        self.low_mixer = LowFrequencyMixer(heads, attention_stride)
        self.conv_fuse = depthwise_conv(joined, kernel_size)
        self.proj = nn.Conv2d(joined, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        joined = self.branches(x)
        return self.proj(joined + self.conv_fuse(joined))

    def branches(self, x: Tensor) -> Tensor:
        """Return the outputs of the conv, the max-pool and attention, joined along the channels."""
        high, low = x.split(self.split_sizes, dim=1)
        convolved, pooled = self.high_mixer(high)
        return torch.cat([convolved, pooled, self.low_mixer(low)], dim=1)


class Stem(nn.Module):
    def __init__(self, in_channels: int, width: int, norm_layer: NormLayer) -> None:
        super().__init__()
        self.proj1 = nn.Conv2d(in_channels, width // 2, 3, stride=2, padding=1)
        self.norm1 = norm_layer(width // 2)
        self.proj2 = nn.Conv2d(width // 2, width, 3, stride=2, padding=1)
        self.norm2 = norm_layer(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm2(self.proj2(F.gelu(self.norm1(self.proj1(x)))))


class PatchEmbedding(nn.Module):
    def __init__(self, in_channels: int, width: int, norm_layer: NormLayer) -> None:
        super().__init__()
        self.proj = nn.Conv2d(in_channels, width, 3, stride=2, padding=1)
        self.norm = norm_layer(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.proj(x))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)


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


class InceptionBlock(nn.Module):
    """The mixer, then an MLP, each with a LayerNorm before it and a residual connection."""

    __jit_unused_properties__ = ["mixer"]

    def __init__(self, arch: IFormerArch, stage: int, heads: int, drop_path_rate: float) -> None:
        super().__init__()
        width = arch.channels[stage]
        has_scales = stage >= _FIRST_LAYER_SCALE_STAGE
        self.layer_scale_1 = nn.Parameter(torch.full((width,), 1e-6)) if has_scales else None
        self.layer_scale_2 = nn.Parameter(torch.full((width,), 1e-6)) if has_scales else None
        self.norm1 = ChannelLayerNorm(width)
        self.attn = InceptionMixer(width, heads, arch.attention_strides[stage], arch.kernel_size)
        self.norm2 = ChannelLayerNorm(width)
        self.mlp = Mlp(width)
        self.drop_path = DropPath(drop_path_rate)

    @property
    def mixer(self) -> nn.Module:
        return self.attn

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(_scaled(self.attn(self.norm1(x)), self.layer_scale_1))
        return x + self.drop_path(_scaled(self.mlp(self.norm2(x)), self.layer_scale_2))


def _scaled(x: Tensor, scale: Tensor | None) -> Tensor:
    return x if scale is None else x * scale[:, None, None]


class Stage(nn.Sequential):
    """A stage's blocks. Its embeddings belong to the network, as in the authors' checkpoints."""

    def forward(self, x: Tensor, with_cp: bool = False) -> Tensor:
        for block in self:
            if with_cp and not torch.jit.is_scripting():
                x = checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        return x


def add_positions(x: Tensor, pos_embed: Tensor) -> Tensor:
    """Add a (1, h, w, C) position embedding, resized to the (B, C, H, W) feature map."""
    positions = pos_embed.permute(0, 3, 1, 2)
    return x + F.interpolate(positions, x.shape[2:], mode="bilinear", align_corners=False)


class IFormer(nn.Module):
    """Maps (B, in_channels, H, W) of any size to a tuple of contiguous NCHW feature maps.

    Args:
        arch: A variant's name, from ``IFORMER_VARIANTS``, or any other shape.
        in_channels: Channels of the input.
        out_indices: Stages to return, from 0 to 3. Stages past the last one are not built.
        out_norm: Whether each returned feature map passes through a LayerNorm of its own.
        drop_path_rate: Stochastic depth in the last block. It rises linearly from 0.
        norm_layer: Makes the norm layers of the embeddings from their numbers of channels.
        with_cp: Whether to save memory in training by recomputing each block.
        output_stride: Must be 32: iFormer cannot be dilated.

    Attributes:
        out_channels: The outputs' numbers of channels.
        out_strides: Their strides. Sizes are rounded up.
        min_export_size: A graph that is traced or exported on images with sides of at least this
            length works for all such images.
    """

    __jit_unused_properties__ = ["stages"]
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # The stages' layers are set by name.

    def __init__(
        self,
        arch: str | IFormerArch = "l",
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
            arch = IFORMER_VARIANTS[arch]
        if output_stride != 32:
            raise ValueError(f"output_stride must be 32, not {output_stride!r}.")
        self.arch = arch
        self.in_channels = in_channels
        self.with_cp = with_cp
        self.channels_last = True
        self.strides = (4, 8, 16, 32)
        self.out_indices = tuple(range(4)[index] for index in out_indices)  # -1 becomes 3.
        self.out_channels = tuple(arch.channels[index] for index in self.out_indices)
        self.out_strides = tuple(self.strides[index] for index in self.out_indices)
        self.num_stages = max(self.out_indices) + 1
        self.min_export_size = 33

        self.patch_embed = Stem(in_channels, arch.channels[0], norm_layer)
        for index in range(self.num_stages):
            number = index + 1  # The authors number the stages from 1.
            width, side = arch.channels[index], _POS_EMBED_SIDES[index]
            if index > 0:
                embedding = PatchEmbedding(arch.channels[index - 1], width, norm_layer)
                setattr(self, f"patch_embed{number}", embedding)
            positions = nn.init.trunc_normal_(torch.empty(1, side, side, width), std=0.02)
            setattr(self, f"pos_embed{number}", nn.Parameter(positions))
            rates = drop_path_rates(arch.depths, index, drop_path_rate)
            stage = Stage()
            for heads, rate in zip(arch.attention_heads[index], rates, strict=True):
                stage.append(InceptionBlock(arch, index, heads, rate))
            setattr(self, f"blocks{number}", stage)
        self.out_norms = nn.ModuleDict()
        if out_norm:
            for index in sorted(self.out_indices):
                self.out_norms[str(index)] = ChannelLayerNorm(arch.channels[index])
        self.apply(_initialise)

    @property
    def stages(self) -> list[Stage]:
        return [getattr(self, f"blocks{index + 1}") for index in range(self.num_stages)]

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
        return self.patch_embed(in_fastest_layout(x, self.channels_last))

    def forward_stages(self, x: Tensor, last: int = 3) -> list[Tensor]:
        """Map the stem's output to that of each stage up to ``last``, before any output norm."""
        x = self.blocks1(add_positions(x, self.pos_embed1), self.with_cp)
        feature_maps = [x]
        if hasattr(self, "blocks2") and last >= 1:
            x = self.blocks2(add_positions(self.patch_embed2(x), self.pos_embed2), self.with_cp)
            feature_maps.append(x)
        if hasattr(self, "blocks3") and last >= 2:
            x = self.blocks3(add_positions(self.patch_embed3(x), self.pos_embed3), self.with_cp)
            feature_maps.append(x)
        if hasattr(self, "blocks4") and last >= 3:
            x = self.blocks4(add_positions(self.patch_embed4(x), self.pos_embed4), self.with_cp)
            feature_maps.append(x)
        return feature_maps


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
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
