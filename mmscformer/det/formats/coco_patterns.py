"""Faults of a COCO file that no single annotation shows."""

from collections import Counter
from dataclasses import replace

from pycocotools import mask as mask_utils

from ...data.findings import Findings
from . import coco_faults as faults
from .coco_pictures import Picture
from .coco_shapes import box_fits, to_rle

_NEARLY_ALL = 0.9
_ALL_MISFIT = replace(faults.BOX_MISFITS, severity=faults.FATAL)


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
        if not (misfit := _ruled_out_by_masks(pictures)):
            findings.add(faults.CORNER_BOXES)
        elif not findings.count(faults.BOX_MISFITS):
            findings.forget(faults.BOX_DOUBTFUL)
            findings.add(_ALL_MISFIT, misfit)


def _ruled_out_by_masks(pictures: list[Picture]) -> str | None:
    """An example, if most masks show that their boxes are no corners either."""
    masked = [(p, each) for p in pictures for each in p.objects if each.mask is not None]
    misfits = []
    for picture, each in (sample := masked[:: len(masked) // 100 + 1]):
        size = picture.width, picture.height
        x, y, width, height = mask_utils.toBbox(to_rle(each.mask or [], *size)).tolist()
        left, top, right, bottom = each.box
        if not box_fits(
            [left, top, right - left, bottom - top], (x, y, x + width, y + height), *size
        ):
            misfits.append(f"{picture.name} (box {each.box}, its mask's {[x, y, width, height]})")
    return misfits[0] if 2 * len(misfits) > len(sample) else None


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
