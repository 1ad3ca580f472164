"""Calls to mmcv's ops, on inputs that are the same everywhere.

Run this file where mmcv is compiled to record tests/data/mmcv_ops.npz again.
"""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import torch

VECTORS = Path(__file__).parents[1] / "data/mmcv_ops.npz"


def uniform(seed, *shape):
    return torch.tensor(np.random.RandomState(seed).rand(*shape), dtype=torch.float32)


def boxes_and_scores(count):
    corners = uniform(0, count, 2) * 60
    scores = np.random.RandomState(2).permutation(count) / count  # mmcv's order of ties is open.
    return torch.cat([corners, corners + uniform(1, count, 2) * 20], 1), torch.tensor(
        scores
    ).float()


def nms(device, count=400, **options):
    from mmcv import ops

    boxes, scores = boxes_and_scores(count)
    return ops.nms(boxes.to(device), scores.to(device), 0.4, **options)


def nms_at_the_threshold(device, tenths):
    from mmcv import ops

    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, tenths, 10], [5, 5, 5, 5]], device=device)
    return ops.nms(boxes, boxes.new_tensor([0.9, 0.8, 0.7]), tenths / 10)


def batched_nms(device, **options):
    from mmcv import ops

    boxes, scores = boxes_and_scores(400)
    inputs = (boxes.to(device), scores.to(device), torch.arange(400, device=device) % 3)
    return ops.batched_nms(*inputs, dict(type="nms", iou_threshold=0.3, **options))


def roi_align(device, sampling_ratio, aligned, count=6, layout=torch.contiguous_format):
    from mmcv import ops

    features = uniform(3, 2, 3, 9, 11).to(device, memory_format=layout).requires_grad_()
    rois = [
        [0, 1.3, 2.1, 14.7, 11.2],
        [1, 0, 0, 22, 18],
        [1, 5, 5, 5, 5],
        [0, -9, -7, 6, 8],
        [1, 40, 40, 60, 60],
        [0, 3.2, 4.4, 3.9, 4.8],
    ]
    rois = features.new_tensor(rois)[:count]
    output = ops.roi_align(features, rois, (3, 4), 0.5, sampling_ratio, "avg", aligned)
    output.backward(uniform(4, *output.shape).to(device))
    return output, features.grad


def focal_loss(device, gamma, alpha, reference=False):
    """Compiled mmcv has this kernel for CUDA only; the reference is mmdet's CPU formula."""
    from mmcv import ops
    from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

    logits = (uniform(5, 12, 4) * 16 - 8).to(device).requires_grad_()
    target = torch.arange(12, device=device) % 5
    if reference:
        one_hot = torch.nn.functional.one_hot(target, 5)[:, :4]
        loss = py_sigmoid_focal_loss(logits, one_hot, None, gamma, alpha, "none")
    else:
        loss = ops.sigmoid_focal_loss(logits, target, gamma, alpha, None, "none")
    loss.backward(uniform(6, 12, 4).to(device))
    return loss, logits.grad


def deformable_attention(device, reference=False):
    """Compiled mmcv has this kernel for CUDA only; the reference is its own CPU formula."""
    from mmcv.ops import multi_scale_deform_attn as ops

    shapes = torch.tensor([[5, 4], [3, 2]], device=device)
    inputs = (
        uniform(7, 2, 26, 2, 3),
        uniform(8, 2, 3, 2, 2, 2, 2) * 1.4 - 0.2,
        uniform(9, 2, 3, 2, 2, 2),
    )
    value, locations, weights = (each.to(device).requires_grad_() for each in inputs)
    if reference:
        output = ops.multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)
    else:
        starts = shapes.new_tensor([0, 20])
        function = ops.MultiScaleDeformableAttnFunction
        output = function.apply(value, shapes, starts, locations, weights, 64)
    output.backward(uniform(10, *output.shape).to(device))
    return output, value.grad, locations.grad, weights.grad


COMPILED_CASES = {
    "nms": nms,
    "nms_offset_1": partial(nms, offset=1),
    "nms_limits": partial(nms, score_threshold=0.3, max_num=50),
    "nms_empty": partial(nms, count=0),
    **{f"nms_iou_0.{t}": partial(nms_at_the_threshold, tenths=t) for t in (3, 5, 6, 7)},
    "batched_nms": batched_nms,
    "batched_nms_split": partial(batched_nms, split_thr=100),
    "batched_nms_agnostic": partial(batched_nms, class_agnostic=True),
    **{
        f"roi_align_{ratio}_{aligned}": partial(roi_align, sampling_ratio=ratio, aligned=aligned)
        for ratio, aligned in itertools.product((0, 2), (True, False))
    },
    "roi_align_empty": partial(roi_align, sampling_ratio=0, aligned=True, count=0),
}
CUDA_ONLY_CASES = {
    "focal_loss": partial(focal_loss, gamma=2.0, alpha=0.25),
    "focal_loss_low_gamma": partial(focal_loss, gamma=0.5, alpha=0.6),
    "deformable_attention": deformable_attention,
}

if __name__ == "__main__":
    import mmcv._ext

    assert mmcv._ext.__file__.endswith((".so", ".pyd"))
    results = {name: case("cpu") for name, case in COMPILED_CASES.items()}
    results |= {name: case("cpu", reference=True) for name, case in CUDA_ONLY_CASES.items()}
    np.savez_compressed(
        VECTORS,
        recorded_with=f"mmcv {mmcv.__version__}, torch {torch.__version__}",
        **{f"{k}.{i}": t.detach().numpy() for k, v in results.items() for i, t in enumerate(v)},
    )
