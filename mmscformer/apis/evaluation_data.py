"""Points a config's test dataset at other data, without the images that the model trained on."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope

from ..checkpoint.reading import Checkpoint
from ..checkpoint.records import value_at
from ..console import warn
from ..data.duplicates import copies_of, thumbnails
from ..data.fingerprints import fingerprint, identify_set, were_trained_on
from ..data.layout import split_of
from ..data.source import LOCATING_KEYS
from ..data.validation import CheckedDataset
from ..engine.datasets import (
    build_dataset,
    configured_classes,
    data_paths,
    image_paths,
    is_dataset_of,
    leaf_datasets,
    metric_configs,
)
from ..errors import ConfigError, DataError
from ..fileio import PathLike
from ..inference.load_model import quiet_log
from ..tasks import PredictionTask, task_of


@dataclass(frozen=True)
class OtherData:
    """What ``test`` was asked to score in place of the config's test data. See its arguments."""

    data: PathLike | None = None
    split: str | None = None
    label_format: str | None = None
    columns: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if (self.label_format or self.columns) and not self.is_given:
            raise ConfigError("--format and --columns say how to read --data. Give that too.")

    @property
    def is_given(self) -> bool:
        return self.data is not None or self.split is not None


def choose_test_data(cfg: Config, original: Config, model: Checkpoint, other: OtherData) -> None:
    """Change the test dataset of ``cfg`` to the images that should be scored.

    Args:
        cfg: The config to test with.
        original: The same before any option moved its data.
        model: The checkpoint or ONNX file, of which only the metadata is needed.
        other: Another dataset or split.
    """
    datasets = list(leaf_datasets(cfg.test_dataloader))
    if other.is_given:
        split = _relocate(cfg, datasets, other)
        if split == "train" and other.data is None:
            warn("These are the training images, so the score says nothing about new ones.")
            return
    elif len(datasets) != 1 or not _is_ours(cfg, datasets[0]):
        return
    elif cfg.get("data_root") != original.get("data_root") and datasets[0].get("holdout"):
        if _is_same_dataset(cfg, original, model):
            return
        datasets[0]["holdout"] = None  # It chose among the images of another dataset.
    elif not _may_overlap_training(cfg, original, model, datasets[0]):
        return
    _leave_out_training_images(cfg, original, model, datasets[0])


def dataset_images(cfg: Config, dataset: ConfigDict) -> list[str]:
    """Return the paths of the images of one of the config's datasets."""
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")), quiet_log():
        return image_paths(build_dataset(copy.deepcopy(dataset)))


def _is_ours(cfg: Config, dataset: ConfigDict) -> bool:
    is_checked = is_dataset_of(CheckedDataset, dataset, cfg.get("default_scope"))
    return is_checked and isinstance(task_of(cfg), PredictionTask)


def _relocate(cfg: Config, datasets: list[ConfigDict], other: OtherData) -> str:
    """Point the dataset at a split of other data, or of its own export. Return the split's name."""
    task, dataset = task_of(cfg), datasets[0]
    if not (isinstance(task, PredictionTask) and _is_ours(cfg, dataset) and len(datasets) == 1):
        raise ConfigError(
            "--data and --split need a config with one test dataset of ours, as init writes. Set "
            "its paths with --cfg-options instead."
        )
    wanted = other.split and (split_of(other.split) or other.split)
    data, label_format, columns = other.data, other.label_format, other.columns
    if data is None:
        training = next(leaf_datasets(cfg.get("train_dataloader")), ConfigDict())
        if wanted == "val" or (wanted == "train" and training):  # These are the config's own.
            own = training if wanted == "train" else dataset
            _replace_location(dataset, {key: own[key] for key in LOCATING_KEYS if key in own})
            return str(wanted)
        label_format = label_format or dataset.get("label_format")
        columns = columns or dataset.get("columns")
        data = (
            data_paths(dataset)[0] if "label_format" in dataset else dataset.get("data_root", ".")
        )
    folder = Path(data).absolute()
    classes = configured_classes(dataset, cfg.get("default_scope"))
    found = task.find_splits(folder, label_format, classes=classes, columns=columns or {})
    name = wanted or next((name for name in ("test", "val", "train") if name in found), "test")
    if name not in found:
        raise DataError(
            f"{data} has no labelled {name} split. It has: {', '.join(found) or 'none'}."
        )
    _replace_location(dataset, found[name].location())
    task.adapt_dataset(dataset, found[name], folder)
    for metric in metric_configs(cfg.test_evaluator):
        metric.pop("ann_file", None)  # The metric then reads the dataset's.
    return name


def _replace_location(dataset: ConfigDict, location: dict[str, Any]) -> None:
    for key in LOCATING_KEYS:
        dataset.pop(key, None)
    dataset.update(location)


def _original_training_images(original: Config) -> list[str] | None:
    """Return the config's training images, or None if they are not on this machine."""
    datasets = list(leaf_datasets(original.get("train_dataloader")))
    if not (datasets and all(path.exists() for d in datasets for path in data_paths(d))):
        return None
    return [path for dataset in datasets for path in dataset_images(original, dataset)]


def _is_same_dataset(cfg: Config, original: Config, model: Checkpoint) -> bool:
    """Return whether the new root holds the training data, so that its hold-out still applies."""
    dataset = next(leaf_datasets(cfg.test_dataloader))
    if model.trained_on.validation:
        with suppress(DataError):  # The hold-out may leave nothing of another dataset.
            if identify_set(dataset_images(cfg, dataset)) == model.trained_on.validation:
                return True
        return False
    paths = dataset_images(cfg, ConfigDict({**dataset, "holdout": None}))
    known = model.trained_on.files
    if not known:
        training = _original_training_images(original)
        if training is None:  # The old folder is gone, so it has probably been moved here.
            samples = value_at(model.run, "samples")
            return not samples or sum(samples.values()) == len(paths)
        known = frozenset(map(fingerprint, training))
    return len(known & set(map(fingerprint, paths))) > len(known) / 2


def _may_overlap_training(
    cfg: Config, original: Config, model: Checkpoint, dataset: ConfigDict
) -> bool:
    """Return whether the config's own test images have to be checked against the model's record.

    Those that the run validated on are scored whole, as is a submission to a benchmark. Published
    splits share a few images, and their scores must stay comparable.
    """
    validation = model.trained_on.validation
    is_submission = any(metric.get("format_only") for metric in metric_configs(cfg.test_evaluator))
    if is_submission or not model.trained_on:
        return False
    paths = dataset_images(cfg, ConfigDict({**dataset, "indices": None}))
    if validation:
        return identify_set(paths) != validation
    # The model is from an earlier release, or from a run without validation.
    if cfg.get("auto_scale_lr"):  # The config is a recipe, with a published split.
        return False
    is_moved = cfg.get("data_root") != original.get("data_root")
    return is_moved or len(paths) != value_at(model.run, "samples.val")


def _leave_out_training_images(
    cfg: Config, original: Config, model: Checkpoint, dataset: ConfigDict
) -> None:
    paths = dataset_images(cfg, dataset)
    is_trained = were_trained_on(model.trained_on, paths)
    if not model.trained_on.hashes:  # Its record is not complete, so the config has to say.
        training = _original_training_images(original)
        if training:
            is_copy = copies_of(training, paths, thumbnails([*training, *paths]))
            is_trained = [known or copy for known, copy in zip(is_trained, is_copy, strict=True)]
        elif not model.trained_on:
            warn(
                f"{model.name} does not record its training images, and the config's are not "
                "here, so any that it trained on are scored too."
            )
    indices = dataset.get("indices")
    positions = indices if isinstance(indices, list | tuple) else range(len(paths))
    kept = [index for index, trained in zip(positions, is_trained, strict=True) if not trained]
    if not kept:
        raise DataError(
            f"The model has trained on all these {len(paths):,} images, so their score would say "
            "nothing. To score the config's training images anyway, give --split train alone."
        )
    if len(kept) < len(paths):
        dataset["indices"] = kept
        warn(
            f"{len(paths) - len(kept):,} of the {len(paths):,} images were trained on, or are "
            "copies of such images, and are left out of the score."
        )
