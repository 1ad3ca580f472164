"""The classification task: how its models get their classes, predict and are exported."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.logging import print_log
from mmengine.model import BaseModel
from mmpretrain.models import MultiLabelClsHead
from mmpretrain.structures import DataSample
from PIL import Image
from torch import Tensor, nn

from ..checkpoint.reading import Checkpoint, CheckpointSource
from ..data.class_labels import class_names_in, find_class_splits
from ..data.classes import NUM_IMAGENET_CLASSES, check_class_names, is_imagenet, wnids
from ..data.predictions import Prediction, classification_prediction, top_k_scores
from ..data.source import CLASSES, DatasetSource
from ..engine.datasets import SPLITS, is_dataset_of, leaf_datasets, metric_configs
from ..errors import CheckpointError, ConfigError, DataError
from ..tasks import Batch, PredictionTask
from .dataset import CheckedClassFolders, draw_classes, readable_names
from .evaluator import ClassificationEvaluator

_LAYOUT = """\
The data is read from class folders. ImageNet is published at https://image-net.org; its
validation images have to be sorted into folders too:
  {root}/
    train/<class>/*.jpg
    val/<class>/*.jpg"""
_PARTS = ("backbone.", "neck.", "head.")


class ClassificationTask(PredictionTask):
    name = "classifier"
    published_layouts = {"CheckedClassFolders": _LAYOUT}

    def resolve_classes(self, cfg: Config, checkpoint: CheckpointSource | None) -> None:
        """Give every split, and the head, the same classes.

        They come from the config if it names any, then from the checkpoint, then from the folders.
        """
        datasets = [
            dataset for split in SPLITS for dataset in leaf_datasets(cfg.get(f"{split}_dataloader"))
        ]
        scope = cfg.get("default_scope")
        if not datasets or not all(
            is_dataset_of(CheckedClassFolders, dataset, scope) for dataset in datasets
        ):
            return
        named = ((dataset.get("metainfo") or {}).get("classes") for dataset in datasets)
        classes = next((check_class_names(names) for names in named if names is not None), None)
        if checkpoint is not None and not classes:
            classes = Checkpoint.read_metadata(checkpoint).classes
        for dataset in datasets:
            folder = Path(dataset.get("data_root", ""), dataset.get("data_prefix", ""))
            source = DatasetSource(
                str(folder),
                label_format=CLASSES,
                split=dataset.get("split"),
                columns=dataset.get("columns") or {},
            )
            classes = classes or class_names_in(source)
            if classes and len(classes) == 1:
                raise DataError(
                    f"{folder} holds only one class, {classes[0]!r}. Give the folder that holds "
                    "one folder per class."
                )
        if not classes:
            return
        for dataset in datasets:
            dataset["metainfo"] = {"classes": classes, **(dataset.get("metainfo") or {})}
        if cfg.model.head.num_classes != len(classes):
            print_log(f"The head is sized for the {len(classes)} classes found.", "current")
        cfg.model.head.num_classes = len(classes)
        for preprocessor in (cfg.get("data_preprocessor"), cfg.model.get("data_preprocessor")):
            if preprocessor:
                preprocessor["num_classes"] = len(classes)
        for split in ("val", "test"):
            for metric in metric_configs(cfg.get(f"{split}_evaluator")):
                if isinstance(metric.get("topk"), list | tuple):
                    metric["topk"] = tuple(k for k in metric["topk"] if k < len(classes))
        uses_teacher = cfg.model.get("teacher") and checkpoint is None
        has_imagenet_size = len(classes) == NUM_IMAGENET_CLASSES
        if uses_teacher and has_imagenet_size and not is_imagenet(classes, len(classes)):
            print_log(
                "The folders are not named by ImageNet's WordNet ids, so an ImageNet teacher may "
                "order its classes differently and teach wrong labels. If so, rename the folders.",
                "current",
                logging.WARNING,
            )

    def model_from_warm_start(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the file's classifier, with the keys and class names of an ImageNet config's."""
        weight = checkpoint.state.get("head.fc.weight")
        if weight is None:
            raise CheckpointError(
                f"{checkpoint.name} holds a pre-trained backbone, but no classifier. Train one "
                "with `mmscformer train CONFIG --pretrained FILE`, and give a checkpoint of that "
                "run."
            )
        # The classifier reads the last feature map before its output norm.
        state = {
            key: tensor
            for key, tensor in checkpoint.state.items()
            if key.startswith(_PARTS) and not key.startswith("backbone.out_norms.")
        }
        classes = checkpoint.classes
        if classes is None and len(weight) == NUM_IMAGENET_CLASSES:
            classes = wnids()  # Otherwise a dataset's folders would decide the outputs' meaning.
        meta = {**checkpoint.meta, "classes": classes}
        return Checkpoint(checkpoint.name, {"meta": meta, "state_dict": state})

    def find_splits(
        self, data: Path, label_format: str | None, **options: Any
    ) -> dict[str, DatasetSource]:
        if label_format:
            raise ConfigError("--format is for labelled objects. Leave it out for a classifier.")
        return find_class_splits(data, **options)

    def predict(
        self,
        model: BaseModel,
        batch: Batch,
        images: Sequence[np.ndarray],
        classes: Sequence[str],
        score_threshold: float,
        top_k: int,
    ) -> list[Prediction]:
        return [
            classification_prediction(image, readable_names(classes), _scores(sample), top_k)
            for image, sample in zip(images, model.test_step(batch), strict=True)
        ]

    def record_prediction(self, sample: DataSample, prediction: Prediction) -> None:
        by_label = sorted(prediction.objects, key=lambda record: record["category_id"])
        sample.set_pred_score([record["score"] for record in by_label])
        sample.set_pred_label(prediction.objects[0]["category_id"])

    def draw_sample(
        self, sample: DataSample, image: np.ndarray, classes: Sequence[str]
    ) -> dict[str, Image.Image]:
        """Draw a tested sample's label, and its top three predicted classes."""
        return {
            "label": draw_classes(image, classes, dict.fromkeys(sample.gt_label.tolist())),
            "prediction": draw_classes(image, classes, {**top_k_scores(_scores(sample), 3)}),
        }

    def evaluator(
        self, datasets: Sequence[BaseDataset], classes: Sequence[str]
    ) -> ClassificationEvaluator:
        return ClassificationEvaluator(datasets, classes)

    def display_names(self, classes: Sequence[str]) -> Sequence[str]:
        return readable_names(classes)

    def export_module(self, model: nn.Module) -> tuple[nn.Module, list[str]]:
        return _Logits(model), ["logits"]

    def export_metadata(self, model: nn.Module) -> dict[str, Any]:
        is_multi_label = isinstance(model.head, MultiLabelClsHead)
        return {"activation": "sigmoid" if is_multi_label else "softmax"}

    def dummy_sample(self, height: int, width: int) -> DataSample:
        return DataSample().set_gt_label(0)


def _scores(sample: DataSample) -> np.ndarray:
    return sample.pred_score.float().cpu().numpy()


class _Logits(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.classifier(x),)
