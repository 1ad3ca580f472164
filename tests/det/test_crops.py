"""Where CropWithObject puts a crop."""

import numpy as np
import pytest
from mmdet.structures.bbox import HorizontalBoxes

from mmscformer.det import CropWithObject

# Nine objects of class 0 in a row, and far from them one of class 1.
COMMON = [[x, 10, x + 20, 30] for x in range(0, 270, 30)]
RARE = [800, 300, 860, 340]


def crops(boxes, labels, ignored=(), count=400, **options):
    np.random.seed(0)
    crop = CropWithObject(**{"crop_size": (100, 60), **options})
    for _ in range(count):
        yield crop(
            dict(
                img=np.zeros((400, 1000, 3), np.uint8),
                gt_bboxes=HorizontalBoxes(np.array(boxes, np.float32)),
                gt_bboxes_labels=np.array(labels),
                gt_ignore_flags=np.isin(np.arange(len(boxes)), ignored),
            )
        )


def test_a_rare_class_gets_as_many_crops_as_a_common_one():
    results = crops([*COMMON, RARE], [0] * 9 + [1], move_prob=1)
    assert np.mean([1 in r["gt_bboxes_labels"] for r in results]) == pytest.approx(0.5, abs=0.08)


def test_a_moved_crop_holds_the_whole_object_at_any_place():
    boxes = np.concatenate([r["gt_bboxes"].numpy() for r in crops([RARE], [0], move_prob=1)])
    assert (boxes[:, 2:] - boxes[:, :2] == [60, 40]).all()
    assert boxes[:, :2].min(axis=0).tolist() == [0, 0]
    assert boxes[:, 2:].max(axis=0).tolist() == [100, 60]


def test_a_moved_crop_lies_inside_a_larger_object():
    for result in crops([[300, 100, 500, 300]], [0], count=20, move_prob=1):
        assert result["gt_bboxes"].numpy().tolist() == [[0, 0, 100, 60]]


def test_no_crop_is_moved_onto_an_ignored_region():
    results = crops([COMMON[0], RARE], [0, 1], ignored=[1], count=40)
    assert [r["gt_bboxes_labels"].tolist() for r in results] == [[0]] * 40


@pytest.mark.parametrize(("move_prob", "share"), [(0, 0.25), (0.6, 0.475)])
def test_move_prob_is_the_share_of_crops_that_are_moved(move_prob, share):
    # Every crop has an object of class 0. A quarter of the random ones reach the last, and so do
    # five eighths of the moved ones: those on it, and those on the other that lie to the right.
    boxes = [[490, 10, 510, 30], [875, 10, 895, 30]]
    results = crops(boxes, [0, 1], crop_size=(500, 400), move_prob=move_prob)
    found = np.mean([1 in r["gt_bboxes_labels"] for r in results])
    assert found == pytest.approx(share, abs=0.07)
