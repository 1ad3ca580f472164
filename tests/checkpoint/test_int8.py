import copy
from pathlib import Path

import pytest
import torch

from mmscformer import SCFormer
from mmscformer.checkpoint.loading import load_backbone
from mmscformer.checkpoint.state import dequantise, quantise
from mmscformer.checkpoint.writing import save_backbone
from mmscformer.pretraining.rounding import round_to_int8

from ..helpers import relative_error


def test_each_output_channel_has_its_own_scale():
    weight = torch.zeros(3, 64)
    weight[:2, :3] = torch.tensor([[254.0, -100.6, 0.9], [0.0127, 0.00504, -0.0127]])
    stored = quantise({"fc.weight": weight})
    assert stored["fc.weight"].dtype == torch.int8
    assert stored["fc.weight"][:, :3].tolist() == [[127, -50, 0], [127, 50, -127], [0, 0, 0]]
    (restored,) = dequantise(stored).values()
    expected = torch.tensor([[254.0, -100.0, 0.0], [0.0127, 0.005, -0.0127], [0.0, 0.0, 0.0]])
    torch.testing.assert_close(restored[:, :3], expected)


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
def test_real_weights_keep_their_features_in_under_a_third_of_the_space(name):
    # The other variants' starter weights are in int8 already.
    original, restored = SCFormer("xxs", pretrained=True).eval(), SCFormer("xxs").eval()
    crops = torch.nn.functional.interpolate(torch.randn(10, 3, 12, 12), 96, mode="bilinear")
    calibration, images = crops.split(8)
    rounded = copy.deepcopy(original)
    round_to_int8(rounded, calibration)
    save_backbone(rounded, Path(name), int8=True)
    load_backbone(restored, name)
    assert Path(name).stat().st_size < 4 / 3 * sum(p.numel() for p in original.parameters())
    with torch.no_grad():
        assert 0 < relative_error(restored(images), original(images)) < 0.08
