"""The detection task: how the commands train, test, predict with and export a detector."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from PIL import Image
from torch import nn

from ..data.predictions import (
    Detection,
    DrawnObject,
    Prediction,
    detection_prediction,
    draw_objects,
)
from ..data.source import DatasetSource
from ..data.transforms import step_name
from ..engine.datasets import leaf_datasets
from ..errors import ConfigError
from ..tasks import Batch, PredictionTask
from . import dummy, export
from .evaluator import DetectionEvaluator
from .models import LargeImagesHook, encode_mask, predict_rle_masks
from .transforms import MAX_BITMAP_BYTES, RunLengthMasks

_MIN_DRAWN_SCORE = 0.3
_META_KEYS = (
    "img_id",
    "img_path",
    "ori_shape",
    "img_shape",
    "scale_factor",
    "flip",
    "flip_direction",
)
_BOX_ONLY_TRANSFORMS = ("Mosaic", "MixUp")
_COCO_LAYOUT = """\
To download COCO 2017 (20 GB, from https://cocodataset.org), run:
  mmscformer download coco --data-root {root}
It is laid out as:
  {root}/
    annotations/instances_train2017.json
    annotations/instances_val2017.json
    train2017/*.jpg
    val2017/*.jpg"""


class DetectionTask(PredictionTask):
    name = "detector"
    published_layouts = dict.fromkeys(
        ["instances_train2017.json", "instances_val2017.json"], _COCO_LAYOUT
    )

    def hooks(self) -> list[Hook]:
        return [LargeImagesHook()]

    def saving_memory(self, model: BaseModel) -> AbstractContextManager[None]:
        return predict_rle_masks(model, MAX_BITMAP_BYTES)

    def check_training(self, cfg: Config) -> None:
        """Refuse the image-mixing transforms in places where mmdet cannot run them."""
        for dataset in _walk_datasets(cfg.train_dataloader):
            has_masks = any(
                step.get("with_mask")
                for nested in _walk_datasets(dataset)
                for step in _walk_transforms(nested.get("pipeline"))
            )
            for name in map(step_name, _walk_transforms(dataset.get("pipeline"))):
                if name in _BOX_ONLY_TRANSFORMS and has_masks:
                    raise ConfigError(
                        f"{name} does not support masks, and this model trains on them. Use "
                        f"Cached{name} instead, directly in the dataset's own pipeline."
                    )
                if name in (*_BOX_ONLY_TRANSFORMS, "CopyPaste") and "Mix" not in str(
                    dataset.get("type")
                ):
                    raise ConfigError(
                        f"{name} needs other images. Wrap the dataset in a MultiImageMixDataset, "
                        f"and put {name} in the wrapper's pipeline."
                    )

    def enable_tta(self, cfg: Config) -> None:
        """Test with horizontal flips and merge the boxes, unless the config has its own TTA."""
        if "tta_model" not in cfg:
            if cfg.model.get("mask_head") or cfg.model.get("roi_head", {}).get("mask_head"):
                raise ConfigError(
                    "mmdet's test-time augmentation merges boxes only, and this model "
                    "predicts masks. Leave out --tta."
                )
            tta_cfg = dict(nms=dict(type="nms", iou_threshold=0.5), max_per_img=100)
            cfg.tta_model = dict(type="DetTTAModel", tta_cfg=tta_cfg)
        if "tta_pipeline" not in cfg:
            *loading, _ = next(leaf_datasets(cfg.test_dataloader)).pipeline
            flips = [dict(type="RandomFlip", prob=prob) for prob in (0.0, 1.0)]
            pack = [dict(type="PackDetInputs", meta_keys=_META_KEYS)]
            cfg.tta_pipeline = [*loading, dict(type="TestTimeAug", transforms=[flips, pack])]
        super().enable_tta(cfg)

    def find_splits(
        self, data: Path, label_format: str | None, **options: Any
    ) -> dict[str, DatasetSource]:
        from ..data.formats import registry  # Training on COCO needs no other format's reader.

        return registry.find_splits(data, label_format, **options)

    def predict(
        self,
        model: BaseModel,
        batch: Batch,
        images: Sequence[np.ndarray],
        classes: Sequence[str],
        score_threshold: float,
        top_k: int,
    ) -> list[Prediction]:
        with predict_rle_masks(model):
            samples = model.test_step(batch)
        if "pred_instances" not in samples[0]:
            raise ConfigError(
                "predict needs objects, but this model returns none, as a panoptic one does. For "
                "MaskFormer or Mask2Former, give --cfg-options model.test_cfg.instance_on=True."
            )
        results = [sample.pred_instances for sample in samples]
        return [
            detection_prediction(
                image, classes, _to_detections(instances, score_threshold), "masks" in instances
            )
            for image, instances in zip(images, results, strict=True)
        ]

    def record_prediction(self, sample: DetDataSample, prediction: Prediction) -> None:
        objects = prediction.objects
        boxes = torch.tensor([obj["bbox"] for obj in objects]).view(-1, 4)
        sample.pred_instances = InstanceData(
            bboxes=torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1),
            scores=torch.tensor([obj["score"] for obj in objects]),
            labels=torch.tensor([obj["category_id"] for obj in objects], dtype=torch.long),
        )
        if prediction.labels is not None:
            sample.pred_instances.masks = [obj["segmentation"] for obj in objects]

    def draw_sample(
        self, sample: DetDataSample, image: np.ndarray, classes: Sequence[str]
    ) -> dict[str, Image.Image]:
        parts = {"labels": sample.get("gt_instances"), "prediction": sample.pred_instances}
        drawings = {}
        for title, instances in parts.items():
            if instances is not None and "labels" in instances:
                objects = [
                    DrawnObject(*obj[:3], f"{obj.score:.2f}" if "scores" in instances else "")
                    for obj in _to_detections(instances, _MIN_DRAWN_SCORE)
                ]
                drawings[title] = draw_objects(image, classes, objects)
        return drawings

    def evaluator(
        self, datasets: Sequence[BaseDataset], classes: Sequence[str]
    ) -> DetectionEvaluator:
        return DetectionEvaluator(datasets, classes)

    def export_module(self, model: BaseModel) -> tuple[nn.Module, list[str]]:
        return export.export_module(model)

    def export_metadata(self, model: BaseModel) -> dict[str, Any]:
        return export.export_metadata(model)

    def check_graph(self, graph: bytes, model: BaseModel, pixels: np.ndarray) -> float:
        return export.check_graph(graph, model, pixels)

    def dummy_sample(self, height: int, width: int) -> DetDataSample:
        return dummy.dummy_sample(height, width)

    def dummy_batches(self, model: BaseModel, shape: tuple[int, int, int]) -> tuple[Batch, Batch]:
        return dummy.dummy_batches(model, shape)


def _to_detections(instances: InstanceData, score_threshold: float) -> list[Detection]:
    """Return the instances that reach the threshold, best first. Ground truth scores 1."""
    scores = instances.scores.tolist() if "scores" in instances else [1.0] * len(instances.labels)
    boxes = getattr(instances.bboxes, "tensor", instances.bboxes).tolist()
    masks = instances.get("masks")
    if isinstance(masks, RunLengthMasks) and not masks.is_decoded:
        masks = masks.rles
    masks = masks.to_ndarray() if hasattr(masks, "to_ndarray") else masks
    return [
        Detection(
            int(instances.labels[i]),
            boxes[i],
            None if masks is None else encode_mask(masks[i]),
            scores[i],
        )
        for i in sorted(range(len(scores)), key=lambda i: -scores[i])
        if scores[i] >= score_threshold
    ]


def _walk_transforms(pipeline: Any) -> Iterator[Mapping[str, Any]]:
    for step in pipeline or ():
        if isinstance(step, list | tuple):
            yield from _walk_transforms(step)
        elif isinstance(step, Mapping):
            yield step
            yield from _walk_transforms(step.get("transforms"))


def _walk_datasets(node: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield node
    children = [node["dataset"]] if "dataset" in node else node.get("datasets") or ()
    for child in children:
        yield from _walk_datasets(child)
