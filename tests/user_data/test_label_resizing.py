"""Labels must stay aligned with their image in the pipelines that init writes."""

import numpy as np
import pytest
from mmdet.structures.mask import BitmapMasks
from mmengine.registry import TRANSFORMS, DefaultScope

from .test_planning import init, instances, regions


def centre(weights):
    return np.array([np.average(axis, weights=weights) for axis in np.indices(weights.shape)])


@pytest.mark.parametrize("pretrained", [True, False])
@pytest.mark.parametrize("data", [instances, regions])
def test_resized_labels_keep_the_centre_of_what_they_mark(dummy_starter, data, pretrained):
    cfg, _ = init(data(), arch="xxs", size=256, pretrained=pretrained)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        resize = TRANSFORMS.build(cfg.train_dataloader.dataset.pipeline[2])
    shifts = []
    for side in range(61, 101):
        marked = np.zeros((side, side), np.uint8)
        marked[side // 4 : side // 2, 20:41] = 1
        sample = dict(img=marked[..., None].repeat(3, 2) * 255, img_shape=marked.shape)
        if data is instances:
            sample = resize(sample | dict(gt_masks=BitmapMasks([marked], side, side)))
            labels = sample["gt_masks"].masks[0]
        else:
            sample = resize(sample | dict(gt_seg_map=marked, seg_fields=["gt_seg_map"]))
            labels = sample["gt_seg_map"]
        shifts.append(centre(labels) - centre(sample["img"][..., 0]))
    assert np.abs(np.mean(shifts, axis=0)).max() < 0.15  # The toolboxes' Resize gives 0.5.
