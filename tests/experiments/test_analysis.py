import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import mutual_info_score

import mmscformer
from mmscformer.cli import main
from mmscformer.errors import ConfigError
from mmscformer.experiments.features import (
    FeatureHooks,
    binned,
    channel_tsne,
    mutual_information,
    spectrum,
)
from mmscformer.experiments.loaded_model import load_model_or_timm
from mmscformer.experiments.robustness import wnids

from ..helpers import tiny_config
from ..inference.test_export import with_weights


@pytest.mark.parametrize(("height", "width"), [(16, 20), (15, 21)])
def test_a_sinusoid_peaks_at_its_frequency(height, width):
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    wave = torch.cos(2 * math.pi * (3 * rows / height + 5 * columns / width))
    values = spectrum(wave.expand(2, 4, -1, -1))
    peaks = np.argwhere(values > 1) - (height // 2, width // 2)
    assert peaks.tolist() == [[-3, -5], [3, 5]]
    assert values.max() == pytest.approx(math.log1p((height * width / 2) ** 2))


def test_mutual_information_of_duplicated_independent_and_dead_channels():
    feature = torch.rand(2, 40, 50, 50)
    feature[:, 39], feature[:, 3] = 5 - 2 * feature[:, 0], 0
    values = mutual_information(feature)
    assert values[0, 39] == pytest.approx(math.log(16), abs=0.01)
    assert values[0, 1] < 0.04
    assert values[3].max() < 1e-9
    labels, _ = binned(feature)
    for i, j in [(0, 0), (0, 39), (1, 2), (35, 3), (34, 7)]:
        assert values[i, j] == pytest.approx(mutual_info_score(labels[i], labels[j]), abs=1e-9)


def test_tsne_keeps_families_of_channels_together_whatever_their_scale():
    feature = torch.rand(1, 3, 8, 8).repeat(1, 10, 1, 1) + 0.02 * torch.rand(1, 30, 8, 8)
    points = torch.from_numpy(channel_tsne(feature * torch.rand(30, 1, 1) * 99))
    nearest = torch.cdist(points, points).topk(2, largest=False).indices[:, 1]
    assert points.shape == (30, 3)
    assert torch.equal(nearest % 3, torch.arange(30) % 3)


def test_grad_cam_finds_the_side_that_holds_the_photo(resnet18, shared_data):
    photo = next((shared_data / "imagenet_200/n01531178").iterdir())  # A goldfinch.
    for name, left in (("left", 0), ("right", 112)):
        canvas = Image.new("RGB", (224, 224), "grey")
        canvas.paste(Image.open(photo).resize((112, 112)), (left, 56))
        canvas.save(f"{name}.png")
    Image.effect_noise((224, 224), 60).save("noise.png")
    words = ["analyze", resnet18, "left.png", "right.png", "noise.png", "--figures", "grad_cam"]
    assert main(words) == 0
    numbers = {key.split(": ")[1]: value for key, value in np.load("analysis/grad_cam.npz").items()}
    assert [wnids()[label] for label in numbers["classes"][:2]] == ["n01531178"] * 2
    left, right, _ = numbers["cam"]
    assert left[:, :112].sum() > 3 * left[:, 112:].sum()
    assert right[:, 112:].sum() > 3 * right[:, :112].sum()
    assert numbers["similarity"][0, 1] > 0.8 > numbers["similarity"][0, 2]


def test_every_figure_for_a_segmentor_beside_a_timm_model(shapes, resnet18):
    cfg = tiny_config("seg", shapes)
    model = with_weights(cfg)
    images = shapes / "images/val"
    options = dict(stages=[0], size=64)
    paths = mmscformer.analyze(cfg, "w.pth", images, "out", compare=[resnet18], **options)
    assert [path.stem for path in paths] == [
        "spectrum",
        "mutual_information",
        "tsne",
        "inside_sca",
        "grad_cam",
    ]
    assert all(Image.open(path).width > 500 for path in paths)
    assert [points.shape for points in np.load("out/tsne.npz").values()] == [(8, 3), (64, 3)]
    assert np.load("out/inside_sca.npz")["12x6 descriptor: spectrum"].shape == (1, 2)

    parts = FeatureHooks(load_model_or_timm(cfg, "w.pth")).inside_sca(0, torch.rand(1, 3, 64, 64))
    sca = model.backbone.stages[0].blocks[1].mixer
    gated = parts["Y"] * (1 + torch.nn.functional.gelu(sca.gate(parts["V"])))
    torch.testing.assert_close(sca.proj(gated), parts["output"])

    for mistake, message in [
        (dict(block=2), "no block 2"),
        (dict(stages=[4]), "stages 0 to 3"),
        (dict(block=0, figures=["inside_sca"]), "odd-numbered"),
    ]:
        with pytest.raises(ConfigError, match=message):
            mmscformer.analyze(cfg, "w.pth", images, "other", **options | mistake)
    assert not Path("other").exists()
