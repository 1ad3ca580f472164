"""Lets an RPN's NMS stop once it has kept as many boxes as are wanted."""

from functools import partial
from typing import Any

from mmdet.models import RPNHead
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData

_CANDIDATES_PER_PROPOSAL = 3


def quicken_proposals(head: RPNHead) -> None:
    head._bbox_post_process = partial(_best_first, head)


def _best_first(
    head: RPNHead, results: InstanceData, cfg: ConfigDict, **options: Any
) -> InstanceData:
    """A box is suppressed only by better ones, so the best few give the start of the full list."""
    suppress = partial(RPNHead._bbox_post_process, head, cfg=cfg, **options)
    enough = _CANDIDATES_PER_PROPOSAL * cfg.max_per_img
    if cfg.nms.get("type", "nms") == "nms" and 0 < 2 * enough <= len(results):
        best = results.scores.topk(enough).indices.sort().values
        if len(kept := suppress(results[best])) == cfg.max_per_img:
            return kept
    return suppress(results)
