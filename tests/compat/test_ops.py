import math

import numpy as np
import pytest
import torch
from mmcv import ops

from mmscformer.compat.mmcv_ext import has_compiled_ops
from mmscformer.errors import UnsupportedOpError

from . import op_cases

pytestmark = pytest.mark.skipif(has_compiled_ops(), reason="compiled mmcv is in use")
CASES = op_cases.COMPILED_CASES | op_cases.CUDA_ONLY_CASES
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def assert_recorded(name, results):
    recorded = np.load(op_cases.VECTORS)
    for i, result in enumerate(results):
        expected = torch.tensor(recorded[f"{name}.{i}"])
        torch.testing.assert_close(result.detach().cpu(), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_matches_what_mmcv_recorded(name, device):
    assert_recorded(name, CASES[name](device))


def test_roi_align_reads_channels_last():
    results = op_cases.roi_align("cpu", 0, True, layout=torch.channels_last)
    assert_recorded("roi_align_0_True", results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    features = torch.ones(1, 2, 8, 8, dtype=dtype, requires_grad=True)
    output = ops.roi_align(features, torch.tensor([[0.0, 1, 1, 5, 5]]), 2)
    output.sum().backward()
    assert output.dtype == dtype and (output == 1).all() and features.grad.sum() == 8
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10]])
    assert ops.nms(boxes, torch.tensor([0.5, 0.9], dtype=dtype), 0.5)[1].tolist() == [1]


def test_focal_loss_by_hand():
    # At p = 1/2 each entry is alpha or 1 - alpha, times (1/2)^2 ln 2; a sample's class weights it.
    weight, target = torch.tensor([1.0, 3.0]), torch.tensor([1, 0])
    loss = ops.sigmoid_focal_loss(torch.zeros(2, 2), target, 2.0, 0.25, weight, "none")
    expected = torch.tensor([[0.75 * 3, 0.25 * 3], [0.25, 0.75]]) * math.log(2) / 4
    torch.testing.assert_close(loss, expected)
    with pytest.raises(ValueError, match="background"):
        ops.sigmoid_focal_loss(torch.zeros(1, 2), torch.tensor([2]), 2.0, 0.25, weight)


def test_focal_loss_is_finite_for_extreme_logits():
    logits = torch.tensor([[200.0, -200.0], [-200.0, 200.0]], requires_grad=True)
    ops.sigmoid_focal_loss(logits, torch.tensor([0, 0]), 0.5, 0.25, None, "sum").backward()
    torch.testing.assert_close(logits.grad, torch.tensor([[0, 0], [-0.25, 0.75]]))


def test_deformable_attention_by_hand():
    from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

    # A 1x2 map holding 10 and 30: its centre reads 20, and its right edge half of 30.
    value = torch.tensor([10.0, 30.0]).view(1, 2, 1, 1)
    locations = torch.tensor([[0.5, 0.5], [1.0, 0.5]]).view(1, 1, 1, 1, 2, 2)
    weights = torch.tensor([0.75, 0.25]).view(1, 1, 1, 1, 2)

    def attend(start):
        level = torch.tensor([[1, 2]]), torch.tensor([start])
        return MultiScaleDeformableAttnFunction.apply(value, *level, locations, weights, 1)

    assert attend(0).item() == pytest.approx(0.75 * 20 + 0.25 * 15)
    with pytest.raises(UnsupportedOpError, match="ms_deform_attn"):
        attend(1)


@pytest.mark.parametrize("roi", [[0.0, 5, 5, 1, 1], [1.0, 1, 1, 5, 5], [-1.0, 1, 1, 5, 5]])
def test_impossible_rois_are_refused(roi):
    with pytest.raises(ValueError, match="roi_align"):
        ops.roi_align(torch.ones(1, 1, 8, 8), torch.tensor([roi]), 2)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("pool_mode='max'", lambda x: ops.RoIAlign(2, pool_mode="max")(x, torch.zeros(1, 5))),
        ("softnms", lambda x: ops.soft_nms(torch.rand(3, 4), torch.rand(3))),
        ("roi_pool_forward", lambda x: ops.RoIPool(2)(x, torch.zeros(1, 5))),
        ("deform_conv_forward", lambda x: ops.DeformConv2dPack(1, 1, 3)(x)),
    ],
)
def test_other_ops_raise_by_name(name, call):
    with pytest.raises(UnsupportedOpError, match=f"{name}.*compiled mmcv"):
        call(torch.ones(1, 1, 8, 8))
