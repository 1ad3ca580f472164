import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from mmcv import ops

from mmscformer.errors import UnsupportedOpError
from mmscformer.ops import has_compiled_ops, reference

pytestmark = pytest.mark.skipif(has_compiled_ops(), reason="compiled mmcv is in use")
CASES = reference.COMPILED_CASES | reference.CUDA_ONLY_CASES
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_matches_what_mmcv_recorded(name, device):
    reference.check_against_record(name, CASES[name](device))


def test_roi_align_reads_channels_last():
    results = reference.roi_align("cpu", 0, True, layout=torch.channels_last)
    reference.check_against_record("roi_align_0_True", results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    features = torch.ones(1, 2, 8, 8, dtype=dtype, requires_grad=True)
    output = ops.roi_align(features, torch.tensor([[0.0, 1, 1, 5, 5]]), 2)
    output.sum().backward()
    assert output.dtype == dtype
    assert (output == 1).all()
    assert features.grad.sum() == 8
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

    # A 1x2 feature map holding 10 and 30: its centre reads 20, and its right edge half of 30.
    value = torch.tensor([10.0, 30.0]).view(1, 2, 1, 1)
    locations = torch.tensor([[0.5, 0.5], [1.0, 0.5]]).view(1, 1, 1, 1, 2, 2)
    weights = torch.tensor([0.75, 0.25]).view(1, 1, 1, 1, 2)

    def attend(start):
        level = torch.tensor([[1, 2]]), torch.tensor([start])
        return MultiScaleDeformableAttnFunction.apply(value, *level, locations, weights, 1)

    assert attend(0).item() == pytest.approx(0.75 * 20 + 0.25 * 15)
    with pytest.raises(UnsupportedOpError, match="ms_deform_attn"):
        attend(1)


@pytest.mark.parametrize("device", DEVICES)
def test_carafe_by_hand(device):
    # A 1x2 feature map in two groups, upsampled 2x.
    # Positions 3, 4 and 5 of a 3x3 window are its left, centre and right pixels.
    features = torch.tensor([[1.0, 2], [10, 20]], device=device).view(1, 2, 1, 2).requires_grad_()
    masks = torch.zeros(2, 9, 2, 4, device=device)
    masks[0, 4, 0], masks[0, 5, 1] = 1, 3  # Its upper row copies; its lower one reads rightwards.
    masks[1, 3], masks[1, 4, :, ::2], masks[1, 1] = 0.5, 0.25, 7  # Position 1 is in the padding.
    masks = masks.view(1, 18, 2, 4).requires_grad_()
    output = ops.carafe(features, masks, 3, 2, 2)
    assert output.tolist() == [[[[1, 1, 2, 2], [6, 6, 0, 0]], [[2.5, 0, 10, 5]] * 2]]
    output.sum().backward()
    assert features.grad.flatten().tolist() == [2, 2 + 6, 0.5 + 2, 0.5]
    assert masks.grad[0, [1, 5, 9 + 3], 0].tolist() == [[0] * 4, [2, 2, 0, 0], [0, 0, 10, 10]]


def test_carafe_equals_its_definition():
    features, masks = torch.rand(2, 4, 3, 4).double(), torch.rand(2, 50, 9, 12).double()
    padded, output = F.pad(features, [2] * 4), ops.carafe(features, masks, 5, 2, 3)
    for channel, y, x in itertools.product(range(4), range(9), range(12)):
        window = padded[:, channel, y // 3 : y // 3 + 5, x // 3 : x // 3 + 5].flatten(1)
        weights = masks[:, :, y, x].chunk(2, dim=1)[channel // 2]
        torch.testing.assert_close(output[:, channel, y, x], (window * weights).sum(1))
    inputs = features.requires_grad_(), masks.requires_grad_()
    assert torch.autograd.gradcheck(lambda *t: ops.carafe(*t, 5, 2, 3), inputs, fast_mode=True)


@pytest.mark.filterwarnings("ignore:This overload of addmm is deprecated")  # mmcv's own call.
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", [(1, 1), (3, 3), (3, 5)])
def test_masked_conv_is_a_conv_where_its_mask_is_set(kernel, device):
    conv = ops.MaskedConv2d(3, 4, kernel, padding=(kernel[0] // 2, kernel[1] // 2)).to(device)
    x, mask = torch.randn(1, 3, 5, 6, device=device), torch.rand(1, 5, 6, device=device) > 0.4
    tolerance = 1e-5 if device == "cpu" else 5e-3  # A GPU's convs round to TF32.
    torch.testing.assert_close(conv(x, mask), conv(x) * mask, atol=tolerance, rtol=0)


def test_deformable_conv_in_half_precision():
    conv = ops.ModulatedDeformConv2dPack(2, 2, 3, padding=1).bfloat16()
    x = torch.rand(1, 2, 5, 5).bfloat16().requires_grad_()
    output = conv(x)  # Its offsets start at 0, and its masks at a half.
    output.sum().backward()
    expected = F.conv2d(x.float(), conv.weight.float(), padding=1) / 2
    torch.testing.assert_close(output, expected.bfloat16())
    assert x.grad.dtype == torch.bfloat16
    assert x.grad.any()


def test_too_few_offsets_are_refused():
    with pytest.raises(ValueError, match="too small"):
        reference.deformable_conv("cpu", "plain", modulated=True, offset_size=(3, 3))


@pytest.mark.parametrize("roi", [[0.0, 5, 5, 1, 1], [1.0, 1, 1, 5, 5], [-1.0, 1, 1, 5, 5]])
def test_impossible_rois_are_refused(roi):
    with pytest.raises(ValueError, match="roi_align"):
        ops.roi_align(torch.ones(1, 1, 8, 8), torch.tensor([roi]), 2)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("pool_mode='max'", lambda x: ops.RoIAlign(2, pool_mode="max")(x, torch.zeros(1, 5))),
        ("roi_pool_forward", lambda x: ops.RoIPool(2)(x, torch.zeros(1, 5))),
        ("deform_roi_pool_forward", lambda x: ops.DeformRoIPool(2)(x, torch.zeros(1, 5))),
    ],
)
def test_other_ops_raise_by_name(name, call):
    with pytest.raises(UnsupportedOpError, match=f"{name}.*compiled mmcv"):
        call(torch.ones(1, 1, 8, 8))
