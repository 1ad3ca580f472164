"""Fits a class-folder config to its classes, so that one config serves any data."""

import logging
from pathlib import Path

from mmengine.config import Config
from mmengine.logging import print_log

from ..config.datasets import SPLITS, is_dataset_of, leaf_datasets, metric_configs
from ..data import imagenet
from ..data.class_folders import folder_names
from ..data.classes import checked_classes
from ..errors import DataError
from ..weights import Checkpoint, CheckpointSource
from .dataset import CheckedClassFolders


def settle_classes(cfg: Config, checkpoint: CheckpointSource | None) -> None:
    """Give every split, and the head, the same classes.

    They are those that the config names, else the checkpoint's, else the training folders'.
    """
    datasets = [each for split in SPLITS for each in leaf_datasets(cfg.get(f"{split}_dataloader"))]
    scope = cfg.get("default_scope")
    if not datasets or not all(
        is_dataset_of(CheckedClassFolders, each, scope) for each in datasets
    ):
        return
    named = ((each.get("metainfo") or {}).get("classes") for each in datasets)
    classes = next((checked_classes(each) for each in named if each is not None), None)
    if checkpoint is not None and not classes:
        classes = Checkpoint.outline(checkpoint).classes
    for dataset in datasets:
        folder = Path(dataset.get("data_root", ""), dataset.get("data_prefix", ""))
        classes = classes or folder_names(folder)
        if classes and len(classes) == 1:
            raise DataError(
                f"{folder} holds the one class {classes[0]!r}. Give the folder that holds one "
                "folder for each class."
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
    is_taught = cfg.model.get("teacher") and checkpoint is None
    if (
        is_taught
        and len(classes) == imagenet.NUM_CLASSES
        and not imagenet.is_imagenet(classes, len(classes))
    ):
        print_log(
            "The folders are not ImageNet's WordNet ids, so an ImageNet teacher's classes may be "
            "in another order, and would then teach wrong labels. If so, rename the folders.",
            "current",
            logging.WARNING,
        )
