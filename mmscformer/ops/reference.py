"""Test cases for mmcv's ops, with fixed inputs, and a check against compiled mmcv's results.

Run this module where mmcv is compiled to record mmcv_ops.npz again.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

RECORDED_RESULTS = Path(__file__).with_name("mmcv_ops.npz")
Results = Sequence[Any]  # Tensors: the outputs, then any gradients.


def uniform(seed: int, *shape: int) -> Tensor:
    return torch.tensor(np.random.RandomState(seed).rand(*shape), dtype=torch.float32)


def boxes_and_scores(count: int) -> Results:
    corners = uniform(0, count, 2) * 60
    # The scores have no ties, because mmcv does not define their order.
    scores = np.random.RandomState(2).permutation(count) / count
    boxes = torch.cat([corners, corners + uniform(1, count, 2) * 20], 1)
    return boxes, torch.tensor(scores).float()


def nms(device: str, count: int = 400, **options: Any) -> Results:
    from mmcv import ops

    boxes, scores = boxes_and_scores(count)
    return ops.nms(boxes.to(device), scores.to(device), 0.4, **options)


def nms_at_the_threshold(device: str, tenths: int) -> Results:
    from mmcv import ops

    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, tenths, 10], [5, 5, 5, 5]], device=device)
    return ops.nms(boxes, boxes.new_tensor([0.9, 0.8, 0.7]), tenths / 10)


def batched_nms(device: str, **options: Any) -> Results:
    from mmcv import ops

    boxes, scores = boxes_and_scores(400)
    inputs = (boxes.to(device), scores.to(device), torch.arange(400, device=device) % 3)
    return ops.batched_nms(*inputs, dict(type="nms", iou_threshold=0.3, **options))


def roi_align(
    device: str,
    sampling_ratio: int,
    aligned: bool,
    count: int = 6,
    layout: torch.memory_format = torch.contiguous_format,
) -> Results:
    from mmcv import ops

    features = uniform(3, 2, 3, 9, 11).to(device, memory_format=layout).requires_grad_()
    rows = [
        [0, 1.3, 2.1, 14.7, 11.2],
        [1, 0, 0, 22, 18],
        [1, 5, 5, 5, 5],
        [0, -9, -7, 6, 8],
        [1, 40, 40, 60, 60],
        [0, 3.2, 4.4, 3.9, 4.8],
    ]
    rois = features.new_tensor(rows)[:count]
    output = ops.roi_align(features, rois, (3, 4), 0.5, sampling_ratio, "avg", aligned)
    output.backward(uniform(4, *output.shape).to(device))
    return output, features.grad


def focal_loss(device: str, gamma: float, alpha: float, reference: bool = False) -> Results:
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


def deformable_attention(device: str, reference: bool = False) -> Results:
    """Compiled mmcv has this kernel for CUDA only; the reference is its own CPU formula."""
    from mmcv.ops import multi_scale_deform_attn as ops

    shapes = torch.tensor([[5, 4], [3, 2]], device=device)
    inputs = (
        uniform(7, 2, 26, 2, 3),
        uniform(8, 2, 3, 2, 2, 2, 2) * 1.4 - 0.2,
        uniform(9, 2, 3, 2, 2, 2),
    )
    value, locations, weights = (tensor.to(device).requires_grad_() for tensor in inputs)
    if reference:
        output = ops.multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)
    else:
        starts = shapes.new_tensor([0, 20])
        function = ops.MultiScaleDeformableAttnFunction
        output = function.apply(value, shapes, starts, locations, weights, 64)
    output.backward(uniform(10, *output.shape).to(device))
    return output, value.grad, locations.grad, weights.grad


def soft_nms(device: str, count: int = 150, **options: Any) -> Results:
    from mmcv import ops

    boxes, scores = boxes_and_scores(count)
    return ops.soft_nms(boxes.to(device) / 2, scores.to(device), 0.2, min_score=0.05, **options)


def batched_soft_nms(device: str) -> Results:
    from mmcv import ops

    boxes, scores = boxes_and_scores(150)
    inputs = (boxes.to(device), scores.to(device), torch.arange(150, device=device) % 3)
    return ops.batched_nms(*inputs, dict(type="soft_nms", iou_threshold=0.1))


def nms_match(device: str) -> Results:
    from mmcv import ops

    boxes, scores = boxes_and_scores(150)
    groups = ops.nms_match(torch.cat([boxes, scores[:, None]], 1).to(device), 0.2)
    return torch.cat(groups), torch.tensor([len(group) for group in groups])


def with_gradients(device: str, function: Callable[..., Tensor], *inputs: Tensor) -> Results:
    leaves: list[Any] = [tensor.to(device).requires_grad_() for tensor in inputs]
    output = function(*leaves)
    output.backward(uniform(11, *output.shape).to(device))
    return output, *(leaf.grad for leaf in leaves)


# Stride, padding, dilation, groups and offset groups; then the output's size, from a 7x6 input.
CONV_SHAPES = {"plain": ((1, 1, 1, 1, 1), (7, 6)), "odd": (((2, 1), (1, 2), (1, 2), 2, 2), (4, 6))}


def deformable_conv(
    device: str,
    shape: str,
    modulated: bool = False,
    offset_size: tuple[int, int] | None = None,
    bias: bool = True,
) -> Results:
    from mmcv import ops

    settings, size = CONV_SHAPES[shape]
    size = offset_size or size
    *_, groups, offset_groups = settings
    x, weight = uniform(12, 2, 4, 7, 6), uniform(13, 2, 4 // groups, 3, 3) - 0.5
    offset = uniform(14, 2, 18 * offset_groups, *size) * 5 - 2.5
    if not modulated:
        return with_gradients(
            device, lambda *t: ops.deform_conv2d(*t, *settings), x, offset, weight
        )
    inputs = [x, offset, uniform(15, 2, 9 * offset_groups, *size), weight]
    if bias:
        inputs.append(uniform(16, 2))
    rest = settings if bias else (None, *settings)
    return with_gradients(device, lambda *t: ops.modulated_deform_conv2d(*t, *rest), *inputs)


def psa_mask(device: str, kind: str, size: tuple[int, int]) -> Results:
    from mmcv import ops

    return with_gradients(device, ops.PSAMask(kind, size), uniform(17, 2, size[0] * size[1], 3, 4))


COMPILED_CASES: dict[str, Callable[..., Results]] = {
    **{f"soft_nms_{m}": partial(soft_nms, method=m) for m in ("naive", "linear", "gaussian")},
    "soft_nms_offset_1": partial(soft_nms, offset=1),
    "soft_nms_empty": partial(soft_nms, count=0),
    "batched_soft_nms": batched_soft_nms,
    "nms_match": nms_match,
    "deform_conv": partial(deformable_conv, shape="plain"),
    "deform_conv_odd": partial(deformable_conv, shape="odd"),
    "modulated_conv": partial(deformable_conv, shape="plain", modulated=True),
    "modulated_conv_odd": partial(deformable_conv, shape="odd", modulated=True, bias=False),
    "modulated_conv_as_in_dyhead": partial(
        deformable_conv, shape="plain", modulated=True, offset_size=(9, 11)
    ),
    **{
        f"psa_{kind}_{size[0]}": partial(psa_mask, kind=kind, size=size)
        for kind, size in itertools.product(("collect", "distribute"), ((5, 7), (2, 3)))
    },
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
CUDA_ONLY_CASES: dict[str, Callable[..., Results]] = {
    "focal_loss": partial(focal_loss, gamma=2.0, alpha=0.25),
    "focal_loss_low_gamma": partial(focal_loss, gamma=0.5, alpha=0.6),
    "deformable_attention": deformable_attention,
}


def check_against_record(name: str, results: Results, tolerance: float = 1e-5) -> None:
    with np.load(RECORDED_RESULTS) as recorded:
        for i, result in enumerate(results):
            expected = torch.tensor(recorded[f"{name}.{i}"])
            torch.testing.assert_close(
                result.detach().cpu(), expected, atol=tolerance, rtol=tolerance
            )


if __name__ == "__main__":
    import mmcv._ext

    assert mmcv._ext.__file__.endswith((".so", ".pyd"))
    results = {name: case("cpu") for name, case in COMPILED_CASES.items()}
    results |= {name: case("cpu", reference=True) for name, case in CUDA_ONLY_CASES.items()}
    np.savez_compressed(
        RECORDED_RESULTS,
        recorded_with=f"mmcv {mmcv.__version__}, torch {torch.__version__}",
        **{f"{k}.{i}": t.detach().numpy() for k, v in results.items() for i, t in enumerate(v)},
    )
