"""Where a detector goes wrong, by COCO's own matching."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from PIL import Image
from pycocotools import mask as mask_utils
from pycocotools.cocoeval import COCOeval

from ..data.evaluation import EvalResult, ImageErrors, share
from ..data.predictions import Prediction
from ..data.validation_cache import validation_cache
from .dataset import CheckedCocoDataset, draw_labelled
from .formats.images import LabelledImage, Object
from .formats.reader import read_coco
from .metric import evaluated, summary

_THRESHOLDS = np.arange(1, 100) / 100
_OVERLAP = 0.5
Record = dict[str, Any]


def _labelled_images(dataset: BaseDataset) -> Iterator[LabelledImage]:
    infos = map(dataset.get_data_info, range(len(dataset)))
    if isinstance(dataset, CheckedCocoDataset):  # It leaves out tiny objects, which do count.
        with validation_cache(*dataset.source.place):
            by_path = {each.path: each for each in read_coco(dataset.source).images}
        yield from (by_path[info["img_path"]] for info in infos)
        return
    for info in infos:
        image = LabelledImage(0, info["img_path"], info["img_path"], info["width"], info["height"])
        for each in info.get("instances", ()):
            x1, y1, x2, y2 = each["bbox"]
            box, is_crowd = [x1, y1, x2 - x1, y2 - y1], bool(each.get("ignore_flag"))
            found = Object(each["bbox_label"], box, box[2] * box[3], is_crowd, each.get("mask"))
            image.objects.append(found)
        yield image


class DetectionEvaluator:
    def __init__(self, datasets: Sequence[BaseDataset], classes: Sequence[str]) -> None:
        self.classes = classes
        self.images = [each for dataset in datasets for each in _labelled_images(dataset)]
        self.paths = [each.path for each in self.images]
        self._found: list[list[Record]] = []
        self._by_masks = all(o.mask for p in self.images for o in p.objects + p.ignored)

    def add(self, prediction: Prediction) -> None:
        self._found.append([dict(each) for each in prediction.objects])
        self._by_masks &= prediction.labels is not None

    def draw_truth(self, index: int, image: np.ndarray) -> Image.Image:
        return draw_labelled(image, self.images[index], self.classes, self._by_masks)

    def evaluate(self) -> EvalResult:
        kind, count = "segm" if self._by_masks else "bbox", len(self.classes)
        evaluation = evaluated(kind, self.images, self._found, count)
        truths, detections = _matches(evaluation)
        curves = _curves(truths, detections)
        is_best = curves["F1"] == curves["F1"].max()
        threshold = float(_THRESHOLDS[is_best][is_best.sum() // 2])
        confusion, mistakes = np.zeros((count + 1, count + 1), int), []
        for index in range(len(self.images)):
            kept = [each for each in detections[index] if each["score"] >= threshold]
            pairs = np.array(_pairs(truths[index], kept, kind), int).reshape(-1, 2)
            np.add.at(confusion, tuple(pairs.T), 1)
            mistakes.append(_mistake(pairs))
        precision = evaluation.eval["precision"]
        overall = summary(precision, np.nan)
        by_class = [summary(precision[:, :, i : i + 1], np.nan) for i in range(count)]
        shape = "mask" if self._by_masks else "box"
        return EvalResult(
            unit="objects",
            method=f"An object is found when a detection of its class overlaps its {shape} by an "
            f"IoU of {_OVERLAP} or more. AP is COCO's: the mean over IoUs from 0.5 to 0.95.",
            overall={
                f"{shape} AP": overall["mAP"],
                f"{shape} AP50": overall["mAP_50"],
                "best F1": float(curves["F1"].max()),
            },
            scores={
                title: np.array([each[name] for each in by_class])
                for title, name in (("AP", "mAP"), ("AP50", "mAP_50"))
            },
            confusion=confusion,
            mistakes=mistakes,
            threshold=threshold,
            curves=curves,
        )


ByImage = dict[int, list[Record]]


def _matches(evaluation: COCOeval) -> tuple[ByImage, ByImage]:
    """The objects and detections that count. A detection's ``match`` is its object's id, or 0."""
    truths, detections = defaultdict(list), defaultdict(list)
    for each in evaluation.evalImgs:
        if each is None or each["aRng"] != evaluation.params.areaRng[0]:
            continue
        for number, is_ignored in zip(each["gtIds"], each["gtIgnore"], strict=True):
            if not is_ignored:
                truths[each["image_id"]].append(evaluation.cocoGt.anns[number])
        outcomes = zip(each["dtIds"], each["dtMatches"][0], each["dtIgnore"][0], strict=True)
        for number, match, is_ignored in outcomes:
            if not is_ignored:
                record = {**evaluation.cocoDt.anns[number], "match": int(match)}
                detections[each["image_id"]].append(record)
    return truths, detections


def _curves(truths: ByImage, detections: ByImage) -> dict[str, np.ndarray]:
    flat = [each for records in detections.values() for each in records]

    def reaching(scores: list[float]) -> np.ndarray:
        return len(scores) - np.searchsorted(np.sort(scores), _THRESHOLDS)

    kept = reaching([each["score"] for each in flat])
    right = reaching([each["score"] for each in flat if each["match"]])
    total = np.array(sum(map(len, truths.values())))
    return {
        "threshold": _THRESHOLDS,
        "precision": share(right, kept),
        "recall": share(right, total),
        "F1": 2 * right / np.maximum(kept + total, 1),
    }


def _pairs(truths: list[Record], kept: list[Record], kind: str) -> list[tuple[int, int]]:
    """Each true and predicted class, with -1 for none."""
    matched = {each["match"] for each in kept}
    pairs = [(each["category_id"],) * 2 for each in kept if each["match"]]
    missed = [each for each in truths if each["id"] not in matched]
    false = sorted((each for each in kept if not each["match"]), key=lambda each: -each["score"])
    overlaps = np.zeros((len(false), len(missed)))
    if overlaps.size:
        key = "segmentation" if kind == "segm" else "bbox"
        shapes = ([each[key] for each in records] for records in (false, missed))
        overlaps = mask_utils.iou(*shapes, [0] * len(missed))
    labels = np.array([each["category_id"] for each in missed], int)
    is_free = np.ones(len(missed), bool)
    for each, row in zip(false, overlaps, strict=True):
        row = row * (is_free & (labels != each["category_id"]))
        if is_confused := row.size and row.max() >= _OVERLAP:
            is_free[row.argmax()] = False
        pairs.append((labels[row.argmax()] if is_confused else -1, each["category_id"]))
    return pairs + [(label, -1) for label in labels[is_free].tolist()]


def _mistake(pairs: np.ndarray) -> ImageErrors:
    truth, predicted = pairs.T
    found, wrong = (truth == predicted).sum(), (truth != predicted).sum()
    missed, false = (predicted < 0).sum(), (truth < 0).sum()
    words = f"{found} found, {missed} missed, {wrong - missed - false} of the wrong class"
    # Many mistakes and a high share of them: by number alone, the most crowded images would win.
    return ImageErrors(float(wrong**2 / max(1, len(pairs))), f"{words}, {false} false")
