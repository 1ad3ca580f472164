"""The shortened NMS gives mmdet's proposals."""

import pytest
import torch
from mmdet.models import RPNHead
from mmengine.config import ConfigDict
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData

from mmscformer.det.proposals import quicken_proposals


@pytest.mark.parametrize("kind", ["nms", "soft_nms"])
@pytest.mark.parametrize("best_are_crowded", [False, True])
def test_proposals_are_mmdets(kind, best_are_crowded):
    corners, scores = torch.rand(400, 2) * 60, torch.randperm(400) / 400
    if best_are_crowded:  # Then the best few leave too few, and all must be looked at.
        corners[scores > 0.7] /= 60
    boxes, levels = torch.cat([corners, corners + 30], 1), torch.randint(3, (400,))
    cfg = ConfigDict(nms=dict(type=kind, iou_threshold=0.7), max_per_img=20, min_bbox_size=0)
    with DefaultScope.overwrite_default_scope("mmdet"):
        stock, quick = RPNHead(4), RPNHead(4)
    quicken_proposals(quick)
    expected, actual = (
        head._bbox_post_process(
            results=InstanceData(bboxes=boxes, scores=scores, level_ids=levels), cfg=cfg
        )
        for head in (stock, quick)
    )
    assert len(actual) == 20
    assert torch.equal(actual.bboxes, expected.bboxes)
    assert torch.equal(actual.scores, expected.scores)
