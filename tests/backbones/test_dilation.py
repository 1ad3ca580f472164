import random

import pytest
import timm
import torch

import mmscformer
import mmscformer.timm_models
from mmscformer import IFormer, SCFormer
from mmscformer.errors import ConfigError

from ..helpers import TINY_ARCH, randomise, relative_error

ARCH = dict(TINY_ARCH, depths=(1, 1, 2, 2), depthwise_ffn_stages=4)
both_strides = pytest.mark.parametrize("stride", [8, 16])


@both_strides
@pytest.mark.parametrize("size", [(224, 256), (97, 131), (5, 40)])
def test_a_dilated_feature_map_holds_the_plain_one_at_every_second_or_fourth_pixel(stride, size):
    plain, dilated = randomise(SCFormer(ARCH)).eval(), SCFormer(ARCH, output_stride=stride).eval()
    dilated.load_state_dict(plain.state_dict())
    assert dilated.out_strides == {8: (4, 8, 8, 8), 16: (4, 8, 16, 16)}[stride]
    x = torch.randn(2, 3, *size)
    for own, full, fine, coarse in zip(
        dilated.out_strides, plain.out_strides, dilated(x), plain(x), strict=True
    ):
        assert fine.shape[2:] == tuple(-(-side // own) for side in size)
        torch.testing.assert_close(fine[:, :, :: full // own, :: full // own], coarse)


@both_strides
@torch.no_grad()
def test_fused(stride):
    model, rng = randomise(SCFormer(ARCH, output_stride=stride)).eval(), random.Random(stride)
    for _ in range(2):
        x = torch.randn(2, 3, rng.randint(150, 300), rng.randint(1, 90))
        assert relative_error(mmscformer.fuse(model)(x), model(x)) < 1e-4


def test_in_timm_with_the_starter_weights():
    x, options = torch.randn(1, 3, 64, 96), dict(pretrained=True, features_only=True)
    plain = timm.create_model("scformer_s", **options).eval()
    dilated = timm.create_model("scformer_s", output_stride=8, **options).eval()
    assert dilated.feature_info.reduction() == [4, 8, 8, 8]
    assert relative_error([dilated(x)[-1][:, :, ::4, ::4]], plain(x)[-1:]) < 1e-4


@pytest.mark.parametrize(
    ("family", "stride", "choices"),
    [(SCFormer, 4, "8 or 16 or 32"), (SCFormer, "8", "8 or 16 or 32"), (IFormer, 8, "32")],
)
def test_other_strides_are_refused(family, stride, choices):
    with pytest.raises(ConfigError, match=f"output_stride must be {choices}, not"):
        family("s", output_stride=stride)
