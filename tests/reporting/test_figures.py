"""The evaluators' numbers, against pycocotools, scikit-learn and cases worked by hand."""

import copy
from pathlib import Path

import numpy as np
import pytest
from mmdet.datasets import CocoDataset
from mmengine.registry import DefaultScope
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics

from mmscformer.cls.dataset import CheckedClassFolders
from mmscformer.cls.evaluator import ClassificationEvaluator
from mmscformer.data.evaluation import EvalResult
from mmscformer.data.predictions import Prediction
from mmscformer.det.evaluator import DetectionEvaluator
from mmscformer.seg.dataset import CheckedSegDataset
from mmscformer.seg.evaluator import SegmentationEvaluator

from ..cls.test_init import COLOURS, write_folders
from ..det.test_reading import dataset
from ..user_data import scenes


def evaluate(evaluator, objects=None, labels=None):
    for index in range(len(evaluator.paths)):
        found = objects[index] if objects else []
        evaluator.add(Prediction(None, [], "", found, labels[index] if labels else None))
    return evaluator.evaluate()


def assert_agrees(eval_result, truth, predicted):
    assert np.array_equal(eval_result.confusion, metrics.confusion_matrix(truth, predicted))
    per_class = metrics.precision_recall_fscore_support(truth, predicted, average=None)
    precision, recall, _, counts = per_class
    ours = [eval_result.precision, eval_result.recall, eval_result.counts]
    np.testing.assert_allclose(ours, [precision, recall, counts])


def test_classes_with_mistakes_come_before_others_of_the_same_score():
    confusion = np.diag([2, 2, 1, 2])
    confusion[2, 1] = 1
    eval_result = EvalResult("images", "", {}, {"AP": np.array([1, 1, 1, 0.9])}, confusion, [])
    assert eval_result.weakest_first == [3, 2, 1, 0]


def test_a_segmentors_figures():
    scenes.write_semantic()
    with DefaultScope.overwrite_default_scope("mmseg"):
        data = CheckedSegDataset(
            data_prefix=dict(img_path="images", seg_map_path="masks"),
            metainfo=dict(classes=list("abc")),
            pipeline=[dict(type="LoadAnnotations")],
            ignored=[3],
        )
    maps = [scenes.label_map(i) for i in range(3)]
    predictions = [np.roll(label_map, 3 * i, axis=1) % 3 for i, label_map in enumerate(maps)]
    eval_result = evaluate(SegmentationEvaluator([data], "abc"), labels=predictions)
    truth = np.concatenate(maps, axis=None)
    predicted = np.concatenate(predictions, axis=None)
    truth, predicted = truth[truth < 3], predicted[truth < 3]
    assert_agrees(eval_result, truth, predicted)
    iou = metrics.jaccard_score(truth, predicted, average=None)
    np.testing.assert_allclose(
        [*eval_result.scores["IoU"], eval_result.overall["mIoU"]], [*iou, iou.mean()]
    )
    assert 0 == eval_result.image_errors[0].severity < eval_result.image_errors[1].severity


def test_a_classifiers_figures():
    write_folders("set", 15)
    truth = np.repeat(range(3), 15)
    scores = (np.random.default_rng(0).random((45, 3)) + 0.3 * np.eye(3)[truth]).round(1)  # Ties.
    objects = [
        [dict(category_id=int(i), score=row[i]) for i in np.argsort(-row, kind="stable")]
        for row in scores
    ]
    eval_result = evaluate(
        ClassificationEvaluator([CheckedClassFolders("set")], list(COLOURS)), objects
    )
    assert_agrees(eval_result, truth, scores.argmax(1))
    expected = metrics.average_precision_score(np.eye(3)[truth], scores, average=None)
    np.testing.assert_allclose(eval_result.scores["AP"], expected)


def test_a_detectors_figures_worked_by_hand():
    """Shape 1 gets the wrong class, 2 is missed, 3 is found twice, and two boxes score low."""
    scenes.write_instances()
    predictions = [(*shape, 0.9) for shape in scenes.SHAPES[3:] + scenes.SHAPES[:1]]
    predictions += [(0, 2, scenes.SHAPES[1][2], 0.9), (*scenes.SHAPES[3], 0.9)]
    predictions += [(2, 0, [70, 50, 5, 5], 0.21), (2, 1, [70, 50, 5, 5], 0.1)]
    objects = [
        [
            dict(category_id=c, bbox=box, area=9, score=s)
            for p, c, box, s in predictions
            if p == image
        ]
        for image in range(3)
    ]
    with DefaultScope.overwrite_default_scope("mmdet"):
        eval_result = evaluate(DetectionEvaluator([dataset()], scenes.CLASSES), objects)
    assert eval_result.confusion.tolist() == [
        [2, 0, 1, 0],
        [0, 4, 0, 0],
        [0, 0, 1, 1],
        [0, 0, 1, 0],
    ]
    assert eval_result.threshold == 0.56  # Midway through 0.22 to 0.9, which all do as well.
    assert eval_result.overall["best F1"] == 2 * 7 / (9 + 9)
    np.testing.assert_allclose(
        [eval_result.precision, eval_result.recall], [[1, 1, 1 / 3], [2 / 3, 1, 0.5]]
    )
    assert (
        eval_result.image_errors[0].description
        == "1 found, 1 missed, 1 of the wrong class, 0 false"
    )


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_a_detectors_figures_on_real_labels(shared_data, kind):
    ann_file = shared_data / "coco/annotations/instances_val2017.json"
    classes = CocoDataset.METAINFO["classes"]
    with DefaultScope.overwrite_default_scope("mmdet"):
        images = shared_data / "coco/val2017"
        data = dataset(True, classes, ann_file, images, test_mode=True, indices=30)
    truth = COCO(ann_file)
    rng = np.random.default_rng(0)
    results = []
    ids = [int(Path(data.get_data_info(i)["img_path"]).stem) for i in range(30)]
    for ann in [ann for image in ids for ann in truth.imgToAnns[image]] * 2:
        box = (ann["bbox"] * rng.uniform(0.9, 1.1, 4)).tolist()
        category = ann["category_id"] if rng.random() < 0.7 else 1
        record = dict(image_id=ann["image_id"], category_id=category, score=rng.random())
        results.append(record | dict(bbox=box, area=ann["area"], segmentation=truth.annToRLE(ann)))
    objects = [
        [
            r | dict(category_id=data.cat_ids.index(r["category_id"]))
            for r in results
            if r["image_id"] == i
        ]
        for i in ids
    ]
    maps = [np.zeros(1)] * 30 if kind == "segm" else None
    eval_result = evaluate(DetectionEvaluator([data], classes), objects, maps)

    def stock(threshold):
        kept = copy.deepcopy([result for result in results if result["score"] >= threshold])
        evaluation = COCOeval(truth, truth.loadRes(kept), kind)
        evaluation.params.imgIds = ids
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        return evaluation

    def defined(values):
        return np.where(values < 0, np.nan, values)

    whole = stock(0)
    ap = defined(whole.eval["precision"][..., 0, -1].mean((0, 1)))
    np.testing.assert_allclose(eval_result.scores["AP"], ap, atol=5.1e-4)
    np.testing.assert_allclose(list(eval_result.overall.values())[:2], whole.stats[:2], atol=5.1e-4)
    recall = defined(stock(eval_result.threshold).eval["recall"][0, :, 0, -1])
    np.testing.assert_allclose(eval_result.recall, recall)
    assert 0.1 < whole.stats[0] < 0.9
