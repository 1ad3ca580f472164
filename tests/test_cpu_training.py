"""Compares the parts that save time or memory in training with the stock parts they replace."""

import copy

import pytest
import torch
import torchvision
from mmdet.models.task_modules import BboxOverlaps2D

from mmscformer.backbones import scformer
from mmscformer.det import ChunkedBboxOverlaps
from mmscformer.ops import roi_align

from .helpers import tiny_backbone


def boxes(count, extent, max_side):
    corners = torch.rand(count, 2) * 1.4 * extent - 0.2 * extent
    return torch.cat([corners, corners + torch.rand(count, 2) ** 3 * max_side], 1)


def gradient_of_fallback(grad, rois, shape, ratio, aligned):
    found, unused = torch.zeros(shape, dtype=grad.dtype), torch.empty(0)
    settings = *grad.shape[2:], 0.25, ratio, 1, aligned
    roi_align.roi_align_backward(grad, rois, unused, unused, found, *settings)
    return found


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("shape", [(3, 5, 19, 26), (1, 1, 1, 1)])
def test_roi_gradient_against_torchvision(aligned, ratio, shape):
    extent = 4 * shape[3]
    rois = torch.cat([torch.randint(shape[0], (70, 1)), boxes(70, extent, 2 * extent)], 1).double()
    rois[0, 3:], rois[1, 1:] = rois[0, 1:3], torch.tensor([0, 0, extent, extent])  # Empty; whole.
    features = torch.randn(shape, dtype=torch.double, requires_grad=True)
    pooled = torchvision.ops.roi_align(features, rois, (3, 4), 0.25, ratio, aligned)
    grad = torch.randn_like(pooled)
    pooled.backward(grad)
    found = gradient_of_fallback(grad, rois, shape, ratio, aligned)
    torch.testing.assert_close(found, features.grad)


@pytest.mark.parametrize("rois", [[], [[0.0, 4, 4, 4, 4]], [[0.0, 9000, 9000, 9010, 9010]]])
def test_rois_that_read_nothing_give_no_gradient(rois):
    rois = torch.tensor(rois).view(-1, 5)
    assert not gradient_of_fallback(
        torch.ones(len(rois), 2, 7, 7), rois, (1, 2, 8, 8), 0, True
    ).any()


@pytest.mark.parametrize("mode", ["iou", "iof", "giou"])
@pytest.mark.parametrize("counts", [(70, 40_000), (0, 5), (5, 0), (1, 1)])
def test_chunked_overlaps_equal_mmdets(mode, counts):
    objects, anchors = (boxes(count, 100, 80) for count in counts)
    expected = BboxOverlaps2D()(objects, anchors, mode)
    assert torch.equal(ChunkedBboxOverlaps()(objects, anchors, mode), expected)


def saved_bytes_and_results(model, x):
    saved = {}

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        outputs = model(x)
    sum(output.sin().sum() for output in outputs).backward()
    return sum(saved.values()), [*(param.grad for param in model.parameters()), *model.buffers()]


def test_large_feature_maps_are_recomputed_with_the_same_gradients(monkeypatch):
    model, x = tiny_backbone("SCFormer"), torch.randn(2, 3, 64, 96)
    everything, expected = saved_bytes_and_results(copy.deepcopy(model), x)
    monkeypatch.setattr(scformer, "MIN_RECOMPUTED_VALUES", 0)
    less, results = saved_bytes_and_results(model, x)
    assert all(map(torch.equal, results, expected))
    assert less < 0.9 * everything


@pytest.mark.skipif(not hasattr(torch.func, "debug_unwrap"), reason="needs a newer torch")
def test_recomputing_leaves_torch_func_working(monkeypatch):
    monkeypatch.setattr(scformer, "MIN_RECOMPUTED_VALUES", 0)
    model = tiny_backbone("SCFormer", norm_cfg=dict(type="GN"))
    x = torch.randn(1, 3, 64, 64, requires_grad=True)

    def loss(images):
        return model(images)[-1].sin().sum()

    torch.testing.assert_close(torch.func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0])
