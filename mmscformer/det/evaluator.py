"""Analyses a detector's errors for the report, with COCOeval's matching."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from PIL import Image
from pycocotools import mask as mask_utils
from pycocotools.cocoeval import COCOeval

from ..data.evaluation import EvalResult, ImageErrors, safe_divide
from ..data.formats.images import LabelledImage, Object
from ..data.formats.reader import read_coco
from ..data.predictions import Prediction
from .dataset import CheckedCocoDataset, draw_labelled
from .metric import run_coco_eval, summarize_ap

_SCORE_THRESHOLDS = np.arange(1, 100) / 100
_IOU_THRESHOLD = 0.5
Record = dict[str, Any]
RecordsByImage = dict[int, list[Record]]


class DetectionEvaluator:
    """Compares masks if all labels and predictions have them, and boxes otherwise."""

    def __init__(self, datasets: Sequence[BaseDataset], classes: Sequence[str]) -> None:
        self.classes = classes
        self.images = [image for dataset in datasets for image in _labelled_images(dataset)]
        self.paths = [image.path for image in self.images]
        self._detections: list[list[Record]] = []
        self._use_masks = all(
            obj.mask for image in self.images for obj in image.objects + image.ignored
        )

    def add(self, prediction: Prediction) -> None:
        self._detections.append([dict(obj) for obj in prediction.objects])
        self._use_masks &= prediction.labels is not None

    def draw_truth(self, index: int, image: np.ndarray) -> Image.Image:
        return draw_labelled(image, self.images[index], self.classes, self._use_masks)

    def evaluate(self) -> EvalResult:
        iou_type = "segm" if self._use_masks else "bbox"
        num_classes = len(self.classes)
        coco_eval = run_coco_eval(iou_type, self.images, self._detections, num_classes)
        ground_truth, detections = _matches(coco_eval)
        curves = _curves(ground_truth, detections)
        is_best = curves["F1"] == curves["F1"].max()
        threshold = float(_SCORE_THRESHOLDS[is_best][is_best.sum() // 2])
        confusion = np.zeros((num_classes + 1, num_classes + 1), int)
        mistakes = []
        for index in range(len(self.images)):
            kept = [det for det in detections[index] if det["score"] >= threshold]
            pairs = np.array(_label_pairs(ground_truth[index], kept, iou_type), int).reshape(-1, 2)
            np.add.at(confusion, tuple(pairs.T), 1)
            mistakes.append(_image_errors(pairs, ground_truth[index], kept))
        precision = coco_eval.eval["precision"]
        overall = summarize_ap(precision, np.nan)
        per_class = [summarize_ap(precision[:, :, i : i + 1], np.nan) for i in range(num_classes)]
        shape = "mask" if self._use_masks else "box"
        return EvalResult(
            unit="objects",
            method=f"An object is found when a detection of its class overlaps its {shape} by an "
            f"IoU of {_IOU_THRESHOLD} or more. AP is COCO's: the mean over IoUs from 0.5 to 0.95.",
            overall={
                f"{shape} AP": overall["mAP"],
                f"{shape} AP50": overall["mAP_50"],
                "best F1": float(curves["F1"].max()),
            },
            scores={
                title: np.array([scores[name] for scores in per_class])
                for title, name in (("AP", "mAP"), ("AP50", "mAP_50"))
            },
            confusion=confusion,
            image_errors=mistakes,
            threshold=threshold,
            curves=curves,
        )


def _labelled_images(dataset: BaseDataset) -> Iterator[LabelledImage]:
    infos = map(dataset.get_data_info, range(len(dataset)))
    if isinstance(dataset, CheckedCocoDataset):
        # Its data infos omit tiny objects, which are still scored, so read the labels again.
        with dataset.source.cached_checks():
            by_path = {image.path: image for image in read_coco(dataset.source).images}
        yield from (by_path[info["img_path"]] for info in infos)
        return
    for info in infos:
        image = LabelledImage(0, info["img_path"], info["img_path"], info["width"], info["height"])
        for instance in info.get("instances", ()):
            x1, y1, x2, y2 = instance["bbox"]
            box = [x1, y1, x2 - x1, y2 - y1]
            is_crowd = bool(instance.get("ignore_flag"))
            image.objects.append(
                Object(instance["bbox_label"], box, box[2] * box[3], is_crowd, instance.get("mask"))
            )
        yield image


def _matches(coco_eval: COCOeval) -> tuple[RecordsByImage, RecordsByImage]:
    """Return the ground truth and the detections that COCOeval did not ignore.

    A detection's ``match`` is the id of the object that it matched, or 0.
    """
    ground_truth, detections = defaultdict(list), defaultdict(list)
    for result in coco_eval.evalImgs:
        if result is None or result["aRng"] != coco_eval.params.areaRng[0]:
            continue
        for gt_id, is_ignored in zip(result["gtIds"], result["gtIgnore"], strict=True):
            if not is_ignored:
                ground_truth[result["image_id"]].append(coco_eval.cocoGt.anns[gt_id])
        outcomes = zip(result["dtIds"], result["dtMatches"][0], result["dtIgnore"][0], strict=True)
        for det_id, match, is_ignored in outcomes:
            if not is_ignored:
                record = {**coco_eval.cocoDt.anns[det_id], "match": int(match)}
                detections[result["image_id"]].append(record)
    return ground_truth, detections


def _curves(ground_truth: RecordsByImage, detections: RecordsByImage) -> dict[str, np.ndarray]:
    """Return the precision, recall and F1 at each score threshold."""
    flat = [det for records in detections.values() for det in records]

    def count_at_thresholds(scores: list[float]) -> np.ndarray:
        return len(scores) - np.searchsorted(np.sort(scores), _SCORE_THRESHOLDS)

    kept = count_at_thresholds([det["score"] for det in flat])
    true_positives = count_at_thresholds([det["score"] for det in flat if det["match"]])
    num_objects = np.array(sum(map(len, ground_truth.values())))
    return {
        "threshold": _SCORE_THRESHOLDS,
        "precision": safe_divide(true_positives, kept),
        "recall": safe_divide(true_positives, num_objects),
        "F1": 2 * true_positives / np.maximum(kept + num_objects, 1),
    }


def _label_pairs(
    ground_truth: list[Record], detections: list[Record], iou_type: str
) -> list[tuple[int, int]]:
    """Return one image's (true label, predicted label) pairs, with -1 for the background.

    An unmatched detection is paired with a missed object of another class, if they overlap.
    """
    matched_ids = {det["match"] for det in detections}
    pairs = [(det["category_id"], det["category_id"]) for det in detections if det["match"]]
    missed = [obj for obj in ground_truth if obj["id"] not in matched_ids]
    unmatched = [det for det in detections if not det["match"]]
    unmatched.sort(key=lambda det: -det["score"])
    ious = np.zeros((len(unmatched), len(missed)))
    if ious.size:
        key = "segmentation" if iou_type == "segm" else "bbox"
        ious = mask_utils.iou(
            [det[key] for det in unmatched], [obj[key] for obj in missed], [0] * len(missed)
        )
    labels = np.array([obj["category_id"] for obj in missed], int)
    is_unpaired = np.ones(len(missed), bool)
    for det, row in zip(unmatched, ious, strict=True):
        row = row * (is_unpaired & (labels != det["category_id"]))
        if row.size and row.max() >= _IOU_THRESHOLD:
            is_unpaired[row.argmax()] = False
            pairs.append((labels[row.argmax()], det["category_id"]))
        else:
            pairs.append((-1, det["category_id"]))
    return pairs + [(label, -1) for label in labels[is_unpaired].tolist()]


def _image_errors(
    pairs: np.ndarray, ground_truth: list[Record], detections: list[Record]
) -> ImageErrors:
    actual, predicted = pairs.T
    found, wrong = (actual == predicted).sum(), (actual != predicted).sum()
    missed, false = (predicted < 0).sum(), (actual < 0).sum()
    text = f"{found} found, {missed} missed, {wrong - missed - false} of the wrong class"
    counts = dict(found=found, missed=missed, wrong_class=wrong - missed - false, false=false)
    matched_ids = {det["match"] for det in detections}
    return ImageErrors(
        # The error count times the error rate. By count alone, crowded images would rank worst.
        float(wrong**2 / max(1, len(pairs))),
        f"{text}, {false} false",
        {name: int(count) for name, count in counts.items()},
        missed=[obj["bbox"] for obj in ground_truth if obj["id"] not in matched_ids],
        false=[det["bbox"] for det in detections if not det["match"]],
    )
