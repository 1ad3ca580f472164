"""COCO's AP, against the ground truth as our reader gives it."""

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

from ..data.findings import raise_errors
from ..data.remembered import checked_once
from ..data.tables import format_table
from ..errors import ConfigError
from ..files import json_that, refuse_foreign
from .dataset import SOURCE_KEY
from .formats.coco_pictures import Picture
from .formats.coco_reader import CocoSource, read_coco, require_objects

# COCO's AP counts a picture's 100 best detections of each class. mmdet's other figures count 1,000.
_COCO_LIMITS = [100, 1000]
# Each figure's IoU thresholds, size range and detection limit, as indices into COCOeval's.
_FIGURES: dict[str, tuple[int | slice, int, int]] = {
    "mAP": (slice(None), 0, 0),
    "mAP_50": (0, 0, -1),
    "mAP_75": (5, 0, -1),
    "mAP_s": (slice(None), 1, -1),
    "mAP_m": (slice(None), 2, -1),
    "mAP_l": (slice(None), 3, -1),
}


@METRICS.register_module()
class CheckedCocoMetric(CocoMetric):
    """CocoMetric's figures, for exactly the pictures and objects that the data set has.

    Where a picture has over 100 objects, every detection counts, not only the best 100.

    Args:
        ann_file: Needed only when the data set is no CheckedCocoDataset, which names its own.
        metric: 'bbox', 'segm', or both in a list.
        classwise: Also give each class's AP.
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
        kinds = [metric] if isinstance(metric, str) else list(metric)
        if backend_args or not set(kinds) <= {"bbox", "segm"}:
            raise ConfigError(
                "CheckedCocoMetric scores 'bbox' and 'segm' from local files. For anything else, "
                "use type='CocoMetric'."
            )
        if format_only and not outfile_prefix:
            raise ConfigError("format_only needs an outfile_prefix to write the results to.")
        super().__init__(
            metric=kinds,
            classwise=classwise,
            format_only=format_only,
            outfile_prefix=outfile_prefix,
            collect_device=collect_device,
            prefix=prefix,
        )
        self.ann_file = ann_file
        for kind in kinds if outfile_prefix else ():
            is_results = json_that(lambda records: all(each["score"] >= 0 for each in records))
            refuse_foreign(Path(f"{outfile_prefix}.{kind}.json"), is_results)

    @property
    def dataset_meta(self) -> dict[str, Any] | None:
        return self._dataset_meta

    @dataset_meta.setter
    def dataset_meta(self, meta: dict[str, Any]) -> None:
        """Reads the ground truth now, before training, and not at the first validation."""
        self._dataset_meta = meta
        if SOURCE_KEY in meta:
            source = CocoSource(**meta[SOURCE_KEY])
            if self.ann_file and Path(self.ann_file).resolve() != Path(source.ann_file).resolve():
                print_log(
                    f"Scoring against the data set's {source.ann_file}, not {self.ann_file}.",
                    "current",
                )
        elif self.ann_file:
            source = CocoSource(self.ann_file, None, meta["classes"], masks=False)
        else:
            raise ConfigError("CheckedCocoMetric needs an ann_file, or a CheckedCocoDataset.")
        with checked_once(source.ann_file, source.images):
            self.truth = read_coco(replace(source, masks=source.masks or "segm" in self.metrics))
        if not self.format_only:
            require_objects(self.truth)
        raise_errors(self.truth.findings)
        self.truth.findings.log_notes()

    def process(self, data_batch: object, data_samples: Sequence[dict[str, Any]]) -> None:
        # The parent wants ground truth with each sample, which we have from the reader.
        super().process(data_batch, [{**sample, "instances": None} for sample in data_samples])

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        predictions = {str(found["img_id"]): found for _, found in results}
        # Sorted as pycocotools would, since the order breaks ties between equal scores.
        pictures = sorted(
            (picture for picture in self.truth.pictures if str(picture.id) in predictions),
            key=lambda picture: picture.id,
        )
        figures: dict[str, float] = {}
        for kind in self.metrics:
            found = [_detections(predictions[str(picture.id)], kind) for picture in pictures]
            if self.outfile_prefix:
                self._write_results(kind, pictures, found)
            if not self.format_only:
                figures |= self._figures(
                    kind, _precision(kind, pictures, found, len(self.truth.classes))
                )
        return figures

    def _figures(self, kind: str, precision: np.ndarray) -> dict[str, float]:
        figures = {f"{kind}_{name}": value for name, value in _summary(precision).items()}
        if self.classwise:
            rows = []
            for label, name in enumerate(self.truth.classes):
                of_class = _summary(precision[:, :, label : label + 1], np.nan)
                figures[f"{name}_precision"] = of_class["mAP"]  # CocoMetric's key.
                rows.append([name, *of_class.values()])
            print_log(f"{kind}\n{format_table(['class', *_FIGURES], rows)}", "current")
        return figures

    def _write_results(self, kind: str, pictures: list[Picture], found: list[list[Any]]) -> None:
        records = [
            {
                **each,
                "image_id": picture.id,
                "category_id": self.truth.category_ids[each["category_id"]],
            }
            for picture, detections in zip(pictures, found, strict=True)
            for each in detections
        ]
        path = Path(f"{self.outfile_prefix}.{kind}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([each for each in records if each["category_id"] is not None]))


def _detections(found: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    """One picture's detections as COCO records, with labels for category ids."""
    if kind == "segm" and "masks" not in found and len(found["labels"]):
        raise ConfigError("The metric scores 'segm', but the model predicts no masks. Use 'bbox'.")
    scores = found.get("mask_scores", found["scores"]) if kind == "segm" else found["scores"]
    records = []
    for i, (x1, y1, x2, y2) in enumerate(found["bboxes"].tolist()):
        record = {
            "category_id": int(found["labels"][i]),
            "score": float(scores[i]),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
        }
        if kind == "segm":
            mask = found["masks"][i]
            counts = mask["counts"] if isinstance(mask["counts"], str) else mask["counts"].decode()
            record.update(
                segmentation={**mask, "counts": counts}, area=float(mask_utils.area(mask))
            )
        records.append(record)
    return records


def _index(pictures: list[Picture], records: list[list[Any]], num_classes: int) -> COCO:
    """Everything is numbered afresh, as pycocotools takes an annotation id of 0 for no match."""
    flat = ({**each, "image_id": i} for i, of_picture in enumerate(records) for each in of_picture)
    index = COCO()
    index.dataset = {
        "images": [{"id": i, "width": p.width, "height": p.height} for i, p in enumerate(pictures)],
        "categories": [{"id": label} for label in range(num_classes)],
        "annotations": [{**each, "id": number} for number, each in enumerate(flat, 1)],
    }
    index.createIndex()
    return index


def _precision(
    kind: str, pictures: list[Picture], found: list[list[Any]], num_classes: int
) -> np.ndarray:
    """COCOeval's precision by (IoU threshold, recall, class, size range, detection limit)."""
    truth = [
        [
            dict(
                category_id=o.label,
                bbox=o.box,
                area=o.area,
                iscrowd=int(o.is_crowd),
                segmentation=o.mask,
            )
            for o in picture.objects
        ]
        for picture in pictures
    ]
    is_dense = max(map(len, truth), default=0) > _COCO_LIMITS[0]
    with contextlib.redirect_stdout(io.StringIO()):
        indices = (_index(pictures, records, num_classes) for records in (truth, found))
        evaluation = COCOeval(*indices, kind)
        evaluation.params.maxDets = [max(1, *map(len, found))] if is_dense else _COCO_LIMITS
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"]


def _summary(precision: np.ndarray, undefined: float = -1.0) -> dict[str, float]:
    summary = {}
    for name, (thresholds, size_range, limit) in _FIGURES.items():
        values = precision[thresholds, :, :, size_range, limit]
        values = values[values > -1]
        summary[name] = float(round(values.mean(), 3)) if values.size else undefined
    return summary
