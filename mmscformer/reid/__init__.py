"""Person retrieval between visible and infrared images, by the AGW method, on mmpretrain."""

from .datasets import LLCM, SYSUMM01
from .metric import CrossModalRetrieval
from .model import AGW
from .sampler import IdentityBatchSampler
from .task import RetrievalTask

__all__ = ["AGW", "LLCM", "SYSUMM01", "TASK", "CrossModalRetrieval", "IdentityBatchSampler"]

TASK = RetrievalTask()
