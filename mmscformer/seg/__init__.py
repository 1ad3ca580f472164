"""Semantic segmentation, on mmseg."""

from ..engine.task import Task

_ADE20K_LAYOUT = """\
ADE20K's scene parsing set (ADEChallengeData2016.zip) is published at
http://sceneparsing.csail.mit.edu. Unpack it as:
  {root}/
    annotations/training/*.png
    annotations/validation/*.png
    images/training/*.jpg
    images/validation/*.jpg"""

TASK = Task(published_layouts={"ADE20KDataset": _ADE20K_LAYOUT})
