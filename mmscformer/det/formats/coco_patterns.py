"""Faults of a COCO file that no single annotation shows."""

from collections import Counter

from ...data.findings import Findings
from . import coco_faults as faults
from .coco_pictures import Picture

_NEARLY_ALL = 0.9


def check_as_a_whole(pictures: list[Picture], classes: list[str], findings: Findings) -> None:
    kinds = Counter((each.label, each.is_crowd) for picture in pictures for each in picture.objects)
    if not (total := kinds.total()):
        return
    crowds = sum(count for (_, is_crowd), count in kinds.items() if is_crowd)
    if crowds > total / 4:
        findings.add(faults.ALL_CROWD if crowds == total else faults.MUCH_CROWD)
    for label, name in enumerate(classes):
        if crowds < total and kinds[label, True] and not kinds[label, False]:
            findings.add(faults.CROWD_CLASS, repr(name))
    if findings.count(faults.UNDER_A_PIXEL) > _NEARLY_ALL * total:
        findings.forget(faults.UNDER_A_PIXEL)
        findings.add(faults.ALL_UNDER_A_PIXEL)
    if _are_corners(pictures, total):
        findings.add(faults.CORNER_BOXES)


def _are_corners(pictures: list[Picture], total: int) -> bool:
    """Whether nearly all boxes make sense as two corners, while many leave the picture as sizes."""
    as_corners = overshooting = 0
    for picture in pictures:
        width, height = picture.width, picture.height
        for each in picture.objects:
            x, y, third, fourth = each.box
            as_corners += x < third <= width + 1 and y < fourth <= height + 1
            overshooting += x + third > 1.1 * width or y + fourth > 1.1 * height
    return as_corners > _NEARLY_ALL * total and overshooting > total / 10
