"""Person retrieval between visible and infrared pictures, by the AGW method, on mmpretrain."""

from ..tasks.interface import Task
from .datasets import LLCM, SYSUMM01, settle_identities
from .metric import CrossModalRetrieval, show_rankings
from .model import AGW
from .sampler import IdentityBatchSampler

__all__ = ["AGW", "LLCM", "SYSUMM01", "TASK", "CrossModalRetrieval", "IdentityBatchSampler"]

TASK = Task(
    settle_classes=settle_identities,
    draw_from_metric=show_rankings,
    backbone_lacks="the infrared one of its two stems",
    backbone_remark=" (visible stem)",
)
