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

from ..data.validation import raise_errors
from ..data.validation_cache import validation_cache
from ..errors import ConfigError
from ..fileio import check_overwrite, json_matching
from ..text import format_table
from .dataset import SOURCE_KEY
from .formats.images import LabelledImage
from .formats.reader import Coco, read_coco, require_objects
from .formats.records import CocoSource

_UNKNOWN_IMAGES = (
    "Its labels come from one file, and {} is not of that file. If the dataset is a "
    "ConcatDataset, use mmdet's, without ignore_keys=['coco_source']."
)
# COCO's AP counts an image's 100 best detections of each class. mmdet's other figures count 1,000.
_COCO_LIMITS = [100, 1000]
# Each figure's IoU thresholds, size range and detection limit, as indices into COCOeval's.
FIGURES: dict[str, tuple[int | slice, int, int]] = {
    "mAP": (slice(None), 0, 0),
    "mAP_50": (0, 0, -1),
    "mAP_75": (5, 0, -1),
    "mAP_s": (slice(None), 1, -1),
    "mAP_m": (slice(None), 2, -1),
    "mAP_l": (slice(None), 3, -1),
}


@METRICS.register_module()
class CheckedCocoMetric(CocoMetric):
    """CocoMetric's figures, for exactly the images and objects that the dataset has.

    Where an image has over 100 objects, every detection counts, not only the best 100.

    Args:
        ann_file: Needed only when the dataset is no CheckedCocoDataset, which names its own.
        metric: 'bbox', 'segm', or both in a list.
        classwise: Also give each class's AP, as ``<class>_<metric>_AP``.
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
            is_results = json_matching(lambda records: all(each["score"] >= 0 for each in records))
            check_overwrite(Path(f"{outfile_prefix}.{kind}.json"), is_results)

    @property
    def dataset_meta(self) -> dict[str, Any] | None:
        return self._dataset_meta

    @dataset_meta.setter
    def dataset_meta(self, meta: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Reads the ground truth now, before training, and not at the first validation."""
        metas = meta if isinstance(meta, list) else [meta]  # A list is a ConcatDataset's.
        self._dataset_meta = metas[0]
        if len(metas) > 1 and (self.outfile_prefix or any(SOURCE_KEY not in m for m in metas)):
            raise ConfigError(
                "A ConcatDataset is scored only if all its parts are CheckedCocoDatasets, and "
                "without outfile_prefix, as their ids may clash. Test each part alone."
            )
        self.truth, *others = map(self._read_truth, metas)
        if others:
            by_path = {p.path: p for part in (self.truth, *others) for p in part.images}
            images = [replace(each, id=number) for number, each in enumerate(by_path.values())]
            self.truth = self.truth._replace(images=images)
        self._goes_by_path = SOURCE_KEY in metas[0]

    def _read_truth(self, meta: dict[str, Any]) -> Coco:
        if SOURCE_KEY in meta:
            source = CocoSource(**meta[SOURCE_KEY])
            if self.ann_file and Path(self.ann_file).resolve() != Path(source.ann_file).resolve():
                print_log(
                    f"Scoring against the dataset's {source.ann_file}, not {self.ann_file}.",
                    "current",
                )
        elif self.ann_file:
            source = CocoSource(self.ann_file, None, meta["classes"], masks=False)
        else:
            raise ConfigError("CheckedCocoMetric needs an ann_file, or a CheckedCocoDataset.")
        with validation_cache(*source.place):
            truth = read_coco(replace(source, masks=source.masks or "segm" in self.metrics))
        if not self.format_only:
            require_objects(truth)
        raise_errors(truth.issues)
        truth.issues.log_notes()
        return truth

    def process(self, data_batch: object, data_samples: Sequence[dict[str, Any]]) -> None:
        # The parent wants ground truth with each sample, which we have from the reader.
        super().process(data_batch, [{**sample, "instances": None} for sample in data_samples])
        for (_, found), sample in zip(self.results[::-1], data_samples[::-1], strict=False):
            found["img_path"] = sample.get("img_path") if self._goes_by_path else None

    def _by_id(self, results: list[Any]) -> dict[str, dict[str, Any]]:
        """Several files give their images the same ids, so paths decide where there are any."""
        ids = {image.path: image.id for image in self.truth.images}
        predictions = {}
        for _, found in results:
            if (path := found.get("img_path")) and path not in ids:
                raise ConfigError(f"CheckedCocoMetric: {_UNKNOWN_IMAGES.format(path)}")
            predictions[str(ids[path] if path else found["img_id"])] = found
        return predictions

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        predictions = self._by_id(results)
        # Sorted as pycocotools would, since the order breaks ties between equal scores.
        images = sorted(
            (image for image in self.truth.images if str(image.id) in predictions),
            key=lambda image: image.id,
        )
        figures: dict[str, float] = {}
        for kind in self.metrics:
            found = [_detections(predictions[str(image.id)], kind) for image in images]
            if self.outfile_prefix:
                self._write_results(kind, images, found)
            if not self.format_only:
                evaluation = evaluated(kind, images, found, len(self.truth.classes))
                figures |= self._figures(kind, evaluation.eval["precision"])
        return figures

    def _figures(self, kind: str, precision: np.ndarray) -> dict[str, float]:
        figures = {f"{kind}_{name}": value for name, value in summary(precision).items()}
        if self.classwise:
            rows = []
            for label, name in enumerate(self.truth.classes):
                of_class = summary(precision[:, :, label : label + 1], np.nan)
                figures[f"{name}_{kind}_AP"] = of_class["mAP"]
                figures[f"{name}_precision"] = of_class["mAP"]  # CocoMetric's name for it.
                rows.append([name, *of_class.values()])
            print_log(f"{kind}\n{format_table(['class', *FIGURES], rows)}", "current")
        return figures

    def _write_results(
        self, kind: str, images: list[LabelledImage], found: list[list[Any]]
    ) -> None:
        records = [
            {
                **each,
                "image_id": image.id,
                "category_id": self.truth.category_ids[each["category_id"]],
            }
            for image, detections in zip(images, found, strict=True)
            for each in detections
        ]
        path = Path(f"{self.outfile_prefix}.{kind}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        known = [record for record in records if record["category_id"] is not None]
        path.write_text(json.dumps(known, default=bytes.decode))  # mmdet's run lengths are bytes.


def _detections(found: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    """One image's detections as COCO records, with labels for category ids."""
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
            record.update(segmentation=mask, area=float(mask_utils.area(mask)))
        records.append(record)
    return records


def _index(images: list[LabelledImage], records: list[list[Any]], num_classes: int) -> COCO:
    """Everything is numbered afresh, as pycocotools takes an annotation id of 0 for no match."""
    flat = ({**each, "image_id": i} for i, of_image in enumerate(records) for each in of_image)
    index = COCO()
    index.dataset = {
        "images": [{"id": i, "width": p.width, "height": p.height} for i, p in enumerate(images)],
        "categories": [{"id": label} for label in range(num_classes)],
        "annotations": [{**each, "id": number} for number, each in enumerate(flat, 1)],
    }
    index.createIndex()
    return index


def _truth(image: LabelledImage, found: list[Any]) -> list[dict[str, Any]]:
    """An ignored region is a crowd of every class that is detected in its image."""
    labels = sorted({each["category_id"] for each in found})
    regions = [each._replace(label=label) for each in image.ignored for label in labels]
    return [
        dict(
            category_id=o.label,
            bbox=o.box,
            area=o.area,
            iscrowd=int(o.is_crowd),
            segmentation=o.mask,
        )
        for o in image.objects + regions
    ]


def evaluated(
    kind: str, images: list[LabelledImage], found: list[list[Any]], num_classes: int
) -> COCOeval:
    """Its ``eval["precision"]`` is by (IoU threshold, recall, class, size, detection limit)."""
    truth = list(map(_truth, images, found))
    is_dense = max((len(each.objects) for each in images), default=0) > _COCO_LIMITS[0]
    with contextlib.redirect_stdout(io.StringIO()):
        indices = (_index(images, records, num_classes) for records in (truth, found))
        evaluation = COCOeval(*indices, kind)
        evaluation.params.maxDets = [max(1, *map(len, found))] if is_dense else _COCO_LIMITS
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def summary(precision: np.ndarray, undefined: float = -1.0) -> dict[str, float]:
    summary = {}
    for name, (thresholds, size_range, limit) in FIGURES.items():
        values = precision[thresholds, :, :, size_range, limit]
        values = values[values > -1]
        summary[name] = float(round(values.mean(), 3)) if values.size else undefined
    return summary
