"""SCFormer against its definition, written out in NumPy with none of the package's layers."""

import numpy as np
import pytest
import torch
from scipy.special import erf, softmax

from mmscformer import SCFormer
from mmscformer.backbones import scformer

from ..helpers import randomise

ARCH = dict(
    channels=(8, 16, 40, 32), depths=(2,) * 4, expansions=(4, 4, 4, 3), depthwise_ffn_stages=2
)
HEADS = (1, 2, 5, 8)
POOLS = (
    [(12, 6), (6, 12), (8, 8)],
    [(8, 4), (4, 8), (4, 4)],
    [(6, 3), (3, 6), (2, 2)],
    [(3, 1), (1, 3), (1, 1)],
)


def gelu(x):
    return x * (1 + erf(x / np.sqrt(2))) / 2


class Reference:
    """Computes the network on one (C, H, W) image, in eval mode."""

    def __init__(self, state):
        self.state = {key: tensor.numpy() for key, tensor in state.items()}

    def conv(self, name, x, stride=1):
        weight, bias = self.state[f"{name}.weight"], self.state.get(f"{name}.bias", np.zeros(1))
        height, width = weight.shape[2:]
        padded = np.pad(x, [(0, 0), (height // 2,) * 2, (width // 2,) * 2])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (height, width), (1, 2))
        formula = "cyxij,cgij->cyx" if weight.shape[1] == 1 else "cyxij,ocij->oyx"
        return np.einsum(formula, windows[:, ::stride, ::stride], weight) + bias[:, None, None]

    def norm(self, name, x):
        parts = ("running_mean", "running_var", "weight", "bias")
        mean, variance, weight, bias = (self.state[f"{name}.{p}"][:, None, None] for p in parts)
        return (x - mean) / np.sqrt(variance + 1e-5) * weight + bias

    def conv_norm(self, name, x, stride=1):
        return self.norm(f"{name}.norm", self.conv(f"{name}.conv", x, stride))

    def ilr(self, name, x):
        parts = np.split(x, [len(x) // 4, len(x) // 2])
        convs = zip(("conv_h", "conv_w", "conv_square"), parts, strict=True)
        return np.concatenate([self.conv(f"{name}.{conv}", part) for conv, part in convs])

    def sca(self, name, x, stage):
        state = self.state
        channels, height, width = x.shape
        tokens = []
        for index, (tall, wide) in enumerate(POOLS[stage]):
            tall, wide = min(tall, height), min(wide, width)
            rows, columns = height // tall, width // wide
            cells = x[:, : rows * tall, : columns * wide].reshape(-1, rows, tall, columns, wide)
            pooled = self.conv(f"{name}.descriptors.projs.{index}", cells.mean((2, 4)))
            tokens.append(pooled.reshape(channels // 2, -1).T)
        tokens = np.concatenate(tokens)
        tokens = (tokens - tokens.mean(1)[:, None]) / np.sqrt(tokens.var(1)[:, None] + 1e-5)
        scale, shift = (state[f"{name}.descriptors.norm.{p}"] for p in ("weight", "bias"))
        qk = gelu(tokens * scale + shift) @ state[f"{name}.qk.weight"].T + state[f"{name}.qk.bias"]
        query, key = np.split(qk / np.linalg.norm(qk, axis=0), 2, axis=1)
        value, mixed = self.conv_norm(f"{name}.value", x), np.empty_like(x)
        for head, own in enumerate(np.split(np.arange(channels), HEADS[stage])):
            logits = state[f"{name}.temperature"][head] * (query[:, own].T @ key[:, own])
            mixed[own] = np.einsum("ij,jyx->iyx", softmax(logits, axis=1), value[own])
        gate = gelu(self.conv_norm(f"{name}.gate", value))
        return self.conv(f"{name}.proj", mixed + mixed * gate)

    def ffn(self, name, x, stage):
        x = gelu(self.conv(f"{name}.expand", x))
        if stage < ARCH["depthwise_ffn_stages"]:
            x = gelu(self.conv(f"{name}.depthwise", x))
        return self.conv(f"{name}.reduce", x)

    def feature_maps(self, x):
        x = gelu(self.conv_norm("stem.0", x, 2))
        for stage in range(4):
            x = gelu(self.conv_norm(f"stages.{stage}.downsample" if stage else "stem.1", x, 2))
            for block in (0, 1):
                name = f"stages.{stage}.blocks.{block}"
                normed, mixer = self.norm(f"{name}.norm1", x), f"{name}.mixer"
                x = x + (self.sca(mixer, normed, stage) if block else self.ilr(mixer, normed))
                x = x + self.ffn(f"{name}.ffn", self.norm(f"{name}.norm2", x), stage)
            yield self.norm(f"out_norms.{stage}", x)


@pytest.mark.parametrize("size", [(101, 133), (19, 30)], ids=["regular", "smaller than the pools"])
def test_the_network_computes_its_definition(size):
    model, image = randomise(SCFormer(ARCH)).double().eval(), torch.randn(3, *size).double()
    expected = Reference(model.state_dict()).feature_maps(image.numpy())
    for actual, wanted in zip(model(image[None]), expected, strict=True):
        np.testing.assert_allclose(actual[0].detach(), wanted, rtol=0, atol=1e-10)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gelu_in_bfloat16_keeps_its_values_and_its_layout(layout, inplace):
    x = torch.randn(2, 3, 4, 5).to(torch.bfloat16, memory_format=layout)
    values = x.float().numpy()
    result = scformer.gelu(x, inplace)
    expected = values * (1 + erf(values / np.sqrt(2))) / 2
    np.testing.assert_allclose(result.float().numpy(), expected, rtol=0.01, atol=1e-4)
    assert result.is_contiguous(memory_format=layout)
    assert (result.data_ptr() == x.data_ptr()) == inplace
