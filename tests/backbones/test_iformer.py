import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from mmscformer import IFormer, SCFormer
from mmscformer.backbones.iformer import InceptionMixer
from mmscformer.checkpoint.loading import load_backbone
from mmscformer.checkpoint.writing import save_backbone
from mmscformer.errors import CheckpointError, ConfigError
from mmscformer.inference.measure import count_macs, count_parameters, peak_memory_mb

from ..helpers import TINY_IFORMER, assert_same_tensors, randomise, tiny_backbone


@pytest.mark.parametrize(
    ("arch", "parameters", "published_gmacs"),
    [
        ("s", 19_480_576, 4.8),
        ("b", 47_352_192, 9.4),
        ("l", 85_994_816, 14.0),
        (dict(base="s", attention_strides=[1, 1, 1, 1]), 19_480_576, 7.0),
    ],
)
def test_parameters_and_macs(arch, parameters, published_gmacs):
    with torch.device("meta"):
        model = IFormer(arch, out_norm=False).eval()
        macs = count_macs(lambda: model(torch.zeros(1, 3, 224, 224)))
    assert count_parameters(model) == parameters
    assert macs / 1e9 == pytest.approx(published_gmacs, rel=0.03)


def mixer_by_loops(weights, x, low_width, stride):
    """Compute the mixer on one (C, H, W) image, one pixel at a time."""
    _, height, width = x.shape
    cells = list(itertools.product(range(height), range(width)))
    half = (len(x) - low_width) // 2

    def matrix(name):
        return weights[f"{name}.weight"].flatten(1)

    def neighbours(values, row, column):
        for dy, dx in itertools.product((-1, 0, 1), repeat=2):
            if (row + dy, column + dx) in values:
                yield (dy + 1) * 3 + dx + 1, values[row + dy, column + dx]

    def depthwise(name, values, cell):
        return sum(matrix(name)[:, index] * value for index, value in neighbours(values, *cell))

    pixel = {cell: x[:, cell[0], cell[1]] for cell in cells}
    widened = {cell: matrix("high_mixer.conv1") @ pixel[cell][:half] for cell in cells}
    groups = {}
    for row, column in cells:
        groups.setdefault((row // stride, column // stride), []).append(pixel[row, column])
    qkv = {
        group: matrix("low_mixer.qkv") @ torch.stack(members).mean(0)[2 * half :]
        + weights["low_mixer.qkv.bias"]
        for group, members in groups.items()
    }
    joined = {}
    for cell in cells:
        largest = torch.stack([value for _, value in neighbours(pixel, *cell)]).amax(0)
        pooled = matrix("high_mixer.proj2") @ largest[half : 2 * half]
        parts = [
            F.gelu(depthwise("high_mixer.proj1", widened, cell)),
            F.gelu(pooled + weights["high_mixer.proj2.bias"]),
        ]
        for start in range(0, low_width, 32):
            query = qkv[cell[0] // stride, cell[1] // stride][start : start + 32]
            scores = [math.exp(query @ t[low_width + start :][:32] / 32**0.5) for t in qkv.values()]
            values = [token[2 * low_width + start :][:32] for token in qkv.values()]
            parts.append(sum(s * v for s, v in zip(scores, values, strict=True)) / sum(scores))
        joined[cell] = torch.cat(parts)
    fused = [joined[cell] + depthwise("conv_fuse", joined, cell) for cell in cells]
    return (torch.stack(fused) @ matrix("proj").T + weights["proj.bias"]).T.view(-1, height, width)


@pytest.mark.parametrize(("stride", "size"), [(1, (3, 4)), (2, (4, 6)), (2, (5, 3)), (2, (1, 1))])
def test_the_mixer_against_loops(stride, size):
    mixer = randomise(InceptionMixer(72, 2, stride, 3)).double()
    x = 2 * torch.randn(2, 72, *size, dtype=torch.double)
    expected = torch.stack([mixer_by_loops(mixer.state_dict(), image, 64, stride) for image in x])
    torch.testing.assert_close(mixer(x), expected)


def test_memory_is_linear_in_the_area_up_to_detection_size():
    model = tiny_backbone("IFormer", out_indices=0).eval().requires_grad_(False)
    small, large = (
        peak_memory_mb(lambda size=size: model(torch.zeros(1, 3, *size)), torch.device("cpu"))
        for size in [(400, 667), (800, 1333)]
    )
    assert 3 < large / small < 4.4  # A whole attention matrix would make it nearer 16.


def test_the_keys_are_those_of_the_authors_checkpoints():
    with torch.device("meta"):
        shapes = {key: tuple(value.shape) for key, value in IFormer("s").state_dict().items()}
    expected = {
        "patch_embed.proj2.bias": (96,),
        "patch_embed3.proj.weight": (320, 192, 3, 3),
        "pos_embed2": (1, 28, 28, 192),
        "blocks1.0.attn.high_mixer.conv1.weight": (64, 32, 1, 1),
        "blocks1.0.attn.conv_fuse.weight": (160, 1, 3, 3),
        "blocks3.4.attn.low_mixer.qkv.weight": (864, 288),
        "blocks4.2.layer_scale_2": (384,),
    }
    assert expected.items() <= shapes.items()
    assert "blocks2.0.layer_scale_1" not in shapes


def test_weights_load_from_the_authors_layout_and_wrong_ones_are_named(tmp_path):
    trained = tiny_backbone("IFormer", out_norm=False)
    head = {"norm.weight": torch.ones(48), "head.weight": torch.ones(5, 48)}
    torch.save({**trained.state_dict(), **head}, "authors.pth")
    model = IFormer(TINY_IFORMER, out_norm=False)
    load_backbone(model, "authors.pth")
    assert_same_tensors(model.state_dict(), trained.state_dict())
    load_backbone(IFormer(TINY_IFORMER, in_channels=1, out_indices=1), "authors.pth")
    with pytest.raises(CheckpointError, match="holds no SCFormer"):
        load_backbone(SCFormer("xxs"), "authors.pth")
    with pytest.raises(CheckpointError, match=r"does not fit this IFormer-S \(arch='s'\)"):
        load_backbone(IFormer("s"), "authors.pth")
    save_backbone(trained, tmp_path / "ours.safetensors")
    with pytest.raises(CheckpointError, match="attention_strides"):
        load_backbone(IFormer({**TINY_IFORMER, "attention_strides": [1] * 4}), "ours.safetensors")


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        ("m", "s, b, l"),
        (dict(base="s", kernel_size=4), "odd"),
        (dict(base="s", channels=(32, 192, 320, 384)), "stage 0 has 32 channels"),
        (dict(base="s", attention_heads=(1, 3, 7, 11)), "four lists"),
    ],
)
def test_bad_archs(arch, message):
    with pytest.raises(ConfigError, match=message):
        IFormer(arch)
