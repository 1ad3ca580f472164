"""COCO's AP, computed against the same checked ground truth that the dataset reads."""

import contextlib
import io
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmengine.logging import print_log
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..data.formats.images import LabelledImage
from ..data.formats.reader import LabelSet, read_coco, require_objects
from ..data.source import DatasetSource
from ..data.validation import raise_errors
from ..errors import ConfigError
from ..fileio import check_overwrite, json_matching
from ..text import format_table
from .dataset import SOURCE_KEY

# COCO's mAP counts an image's 100 best detections per class. mmdet's other metrics count 1,000.
_COCO_MAX_DETS = [100, 1000]
# Each metric's IoU thresholds, area range and detection limit, as indices into COCOeval's results.
_AP_INDICES: dict[str, tuple[int | slice, int, int]] = {
    "mAP": (slice(None), 0, 0),
    "mAP_50": (0, 0, -1),
    "mAP_75": (5, 0, -1),
    "mAP_s": (slice(None), 1, -1),
    "mAP_m": (slice(None), 2, -1),
    "mAP_l": (slice(None), 3, -1),
}


@METRICS.register_module()
class CheckedCocoMetric(CocoMetric):
    """CocoMetric that scores exactly the images and objects that the dataset has.

    Where an image has over 100 objects, every detection counts, not only the best 100.

    Args:
        ann_file: Needed only if the dataset is not a CheckedCocoDataset, which supplies its own.
        metric: 'bbox', 'segm', or both in a list.
        classwise: Also report each class's AP, as ``<class>_<metric>_AP``.
        format_only: Write the result files and score nothing.
        outfile_prefix: Write the detections to ``<prefix>.<metric>.json``, with the file's ids.
    """

    def __init__(
        self,
        ann_file: str | None = None,
        metric: str | Sequence[str] = "bbox",
        classwise: bool = False,
        format_only: bool = False,
        outfile_prefix: str | None = None,
        backend_args: None = None,
        collect_device: str = "cpu",
        prefix: str | None = None,
    ) -> None:
        iou_types = [metric] if isinstance(metric, str) else list(metric)
        if backend_args or not set(iou_types) <= {"bbox", "segm"}:
            raise ConfigError(
                "CheckedCocoMetric scores 'bbox' and 'segm' from local files. For anything else, "
                "use type='CocoMetric'."
            )
        if format_only and not outfile_prefix:
            raise ConfigError("format_only needs an outfile_prefix to write the results to.")
        super().__init__(
            metric=iou_types,
            classwise=classwise,
            format_only=format_only,
            outfile_prefix=outfile_prefix,
            collect_device=collect_device,
            prefix=prefix,
        )
        self.ann_file = ann_file
        if outfile_prefix:
            is_results = json_matching(lambda records: all(det["score"] >= 0 for det in records))
            for iou_type in iou_types:
                check_overwrite(Path(f"{outfile_prefix}.{iou_type}.json"), is_results)

    @property
    def dataset_meta(self) -> dict[str, Any] | None:
        return self._dataset_meta

    @dataset_meta.setter
    def dataset_meta(self, meta: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Read the ground truth now, so that its errors appear before training starts."""
        metas = meta if isinstance(meta, list) else [meta]  # A ConcatDataset gives a list.
        self._dataset_meta = metas[0]
        if len(metas) > 1 and (self.outfile_prefix or any(SOURCE_KEY not in m for m in metas)):
            raise ConfigError(
                "A ConcatDataset is scored only if all its parts are CheckedCocoDatasets, and "
                "without outfile_prefix, as their ids may clash. Test each part alone."
            )
        self.truth, *others = map(self._read_ground_truth, metas)
        if others:
            by_path = {image.path: image for part in (self.truth, *others) for image in part.images}
            images = [replace(image, id=number) for number, image in enumerate(by_path.values())]
            self.truth = self.truth._replace(images=images)
        self._match_by_path = SOURCE_KEY in metas[0]

    def _read_ground_truth(self, meta: dict[str, Any]) -> LabelSet:
        if SOURCE_KEY in meta:
            source = DatasetSource(**meta[SOURCE_KEY])
            if self.ann_file and Path(self.ann_file).resolve() != Path(source.labels).resolve():
                print_log(
                    f"Scoring against the dataset's {source.labels}, not {self.ann_file}.",
                    "current",
                )
        elif self.ann_file:
            source = DatasetSource(self.ann_file, classes=meta["classes"], masks=False)
        else:
            raise ConfigError("CheckedCocoMetric needs an ann_file, or a CheckedCocoDataset.")
        with source.cached_checks():
            truth = read_coco(replace(source, masks=source.masks or "segm" in self.metrics))
        if not self.format_only:
            require_objects(truth)
        raise_errors(truth.issues)
        truth.issues.log_notes()
        return truth

    def process(self, data_batch: object, data_samples: Sequence[dict[str, Any]]) -> None:
        # The parent wants ground truth with each sample, which we have from the reader.
        super().process(data_batch, [{**sample, "instances": None} for sample in data_samples])
        for (_, prediction), sample in zip(self.results[::-1], data_samples[::-1], strict=False):
            prediction["img_path"] = sample.get("img_path") if self._match_by_path else None

    def _predictions_by_id(self, results: list[Any]) -> dict[str, dict[str, Any]]:
        """Match predictions to images by path if possible, as ids can repeat across files."""
        ids = {image.path: image.id for image in self.truth.images}
        predictions = {}
        for _, prediction in results:
            path = prediction.get("img_path")
            if path and path not in ids:
                raise ConfigError(
                    f"CheckedCocoMetric read its labels from one file, which does not list {path}. "
                    "If the dataset is a ConcatDataset, use mmdet's, without "
                    "ignore_keys=['coco_source']."
                )
            predictions[str(ids[path] if path else prediction["img_id"])] = prediction
        return predictions

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        predictions = self._predictions_by_id(results)
        # Sorted as pycocotools would, since the order breaks ties between equal scores.
        images = sorted(
            (image for image in self.truth.images if str(image.id) in predictions),
            key=lambda image: image.id,
        )
        scores: dict[str, float] = {}
        for iou_type in self.metrics:
            detections = [
                _detection_records(predictions[str(image.id)], iou_type) for image in images
            ]
            if self.outfile_prefix:
                self._write_results(iou_type, images, detections)
            if not self.format_only:
                coco_eval = run_coco_eval(iou_type, images, detections, len(self.truth.classes))
                scores |= self._scores(iou_type, coco_eval.eval["precision"])
        return scores

    def _scores(self, iou_type: str, precision: np.ndarray) -> dict[str, float]:
        scores = {f"{iou_type}_{name}": value for name, value in summarize_ap(precision).items()}
        if self.classwise:
            rows = []
            for label, name in enumerate(self.truth.classes):
                class_scores = summarize_ap(precision[:, :, label : label + 1], np.nan)
                scores[f"{name}_{iou_type}_AP"] = class_scores["mAP"]
                rows.append([name, *class_scores.values()])
            print_log(f"{iou_type}\n{format_table(['class', *_AP_INDICES], rows)}", "current")
        return scores

    def _write_results(
        self, iou_type: str, images: list[LabelledImage], detections: list[list[Any]]
    ) -> None:
        records = [
            {
                **det,
                "image_id": image.id,
                "category_id": self.truth.category_ids[det["category_id"]],
            }
            for image, image_detections in zip(images, detections, strict=True)
            for det in image_detections
        ]
        path = Path(f"{self.outfile_prefix}.{iou_type}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        known = [record for record in records if record["category_id"] is not None]
        path.write_text(json.dumps(known, default=bytes.decode))  # mmdet's RLE counts are bytes.


def _detection_records(prediction: dict[str, Any], iou_type: str) -> list[dict[str, Any]]:
    """Return one image's detections as COCO records, with labels in place of category ids."""
    scores = prediction["scores"]
    if iou_type == "segm":
        if "masks" not in prediction and len(prediction["labels"]):
            raise ConfigError(
                "The metric scores 'segm', but the model predicts no masks. Use 'bbox'."
            )
        scores = prediction.get("mask_scores", scores)
    records = []
    for i, (x1, y1, x2, y2) in enumerate(prediction["bboxes"].tolist()):
        record = {
            "category_id": int(prediction["labels"][i]),
            "score": float(scores[i]),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
        }
        if iou_type == "segm":
            mask = prediction["masks"][i]
            record.update(segmentation=mask, area=float(mask_utils.area(mask)))
        records.append(record)
    return records


def _build_coco(images: list[LabelledImage], records: list[list[Any]], num_classes: int) -> COCO:
    """Index the records under new ids, as pycocotools takes an annotation id of 0 for no match."""
    flat = (
        {**record, "image_id": i}
        for i, image_records in enumerate(records)
        for record in image_records
    )
    coco = COCO()
    coco.dataset = {
        "images": [
            {"id": i, "width": image.width, "height": image.height}
            for i, image in enumerate(images)
        ],
        "categories": [{"id": label} for label in range(num_classes)],
        "annotations": [{**record, "id": number} for number, record in enumerate(flat, 1)],
    }
    coco.createIndex()
    return coco


def _ground_truth_records(image: LabelledImage, detections: list[Any]) -> list[dict[str, Any]]:
    """Return an image's COCO records. An ignored region is a crowd of every detected class."""
    labels = sorted({det["category_id"] for det in detections})
    regions = [region._replace(label=label) for region in image.ignored for label in labels]
    return [
        dict(
            category_id=obj.label,
            bbox=obj.box,
            area=obj.area,
            iscrowd=int(obj.is_crowd),
            segmentation=obj.mask,
            difficult=index in image.difficult,
        )
        for index, obj in enumerate(image.objects + regions)
    ]


class _CocoEval(COCOeval):
    """A crowd forgives any detection inside it, but a difficult object only one that matches it."""

    def computeIoU(self, imgId: int, catId: int) -> Any:
        difficult = [truth for truth in self._gts[imgId, catId] if truth["difficult"]]
        for truth in difficult:
            truth["iscrowd"] = 0
        ious = super().computeIoU(imgId, catId)
        for truth in difficult:
            truth["iscrowd"] = 1
        return ious


def run_coco_eval(
    iou_type: str, images: list[LabelledImage], detections: list[list[Any]], num_classes: int
) -> COCOeval:
    """Return a COCOeval that has evaluated and accumulated the detections.

    The axes of its ``eval["precision"]`` are (IoU threshold, recall, class, area, detection limit).
    """
    ground_truth = list(map(_ground_truth_records, images, detections))
    is_dense = max((len(image.objects) for image in images), default=0) > _COCO_MAX_DETS[0]
    with contextlib.redirect_stdout(io.StringIO()):
        coco_gt = _build_coco(images, ground_truth, num_classes)
        coco_dt = _build_coco(images, detections, num_classes)
        coco_eval = _CocoEval(coco_gt, coco_dt, iou_type)
        coco_eval.params.maxDets = [max(1, *map(len, detections))] if is_dense else _COCO_MAX_DETS
        coco_eval.evaluate()
        coco_eval.accumulate()
    return coco_eval


def summarize_ap(precision: np.ndarray, undefined: float = -1.0) -> dict[str, float]:
    """Return mAP, mAP_50 and the rest. A metric that has no ground truth is ``undefined``."""
    scores = {}
    for name, (thresholds, area_range, limit) in _AP_INDICES.items():
        values = precision[thresholds, :, :, area_range, limit]
        values = values[values > -1]
        scores[name] = float(round(values.mean(), 3)) if values.size else undefined
    return scores
