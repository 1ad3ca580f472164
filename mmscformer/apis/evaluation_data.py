"""Points a config's test dataset at other data, without the images that the model trained on."""

import copy
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope

from ..checkpoint.reading import Checkpoint
from ..checkpoint.records import value_at
from ..console import warn
from ..data.duplicates import copies_of, thumbnails
from ..data.layout import split_of
from ..data.validation import CheckedDataset
from ..engine.datasets import (
    build_dataset,
    data_paths,
    image_paths,
    is_dataset_of,
    leaf_datasets,
    metric_configs,
)
from ..errors import ConfigError, DataError
from ..fileio import PathLike, fingerprint
from ..inference.backend import is_onnx
from ..inference.load_model import quiet_log
from ..tasks import PredictionTask, task_of

# The arguments that say which images a dataset has. All others say how to read them.
_LOCATING_KEYS = (
    *("ann_file", "data_prefix", "label_format", "split", "image_list"),
    *("holdout", "exclude", "indices"),
)


def choose_test_data(
    cfg: Config,
    original: Config,
    checkpoint: PathLike,
    data: PathLike | None,
    split: str | None,
) -> None:
    """Change the test dataset of ``cfg``. ``original`` is the config before any --data-root."""
    datasets = list(leaf_datasets(cfg.test_dataloader))
    is_moved = cfg.get("data_root") != original.get("data_root")
    if data is None and split is None:
        if not (is_moved and len(datasets) == 1 and datasets[0].get("holdout")):
            return
        if _is_same_dataset(cfg, original, checkpoint):
            return
        datasets[0]["holdout"] = None  # It chose among the images of another dataset.
    else:
        split = _relocate(cfg, datasets, data, split)
    if split == "train" and data is None:
        warn("These are the training images, so the score says nothing about new ones.")
    else:
        _leave_out_training_images(cfg, original, checkpoint, datasets[0])


def _relocate(
    cfg: Config, datasets: list[ConfigDict], data: PathLike | None, split: str | None
) -> str:
    """Point the dataset at a split of ``data``, or of its own export. Return the split's name."""
    task, dataset = task_of(cfg), datasets[0]
    is_ours = is_dataset_of(CheckedDataset, dataset, cfg.get("default_scope"))
    if not (isinstance(task, PredictionTask) and is_ours and len(datasets) == 1):
        raise ConfigError(
            "--data and --split need a config with one test dataset of ours, as init writes. Set "
            "its paths with --cfg-options instead."
        )
    wanted = split and (split_of(split) or split)
    label_format = None
    if data is None:
        training = next(leaf_datasets(cfg.get("train_dataloader")), ConfigDict())
        if wanted == "val" or (wanted == "train" and training):  # These are the config's own.
            source = training if wanted == "train" else dataset
            _replace_location(dataset, {k: source[k] for k in _LOCATING_KEYS if k in source})
            return str(wanted)
        label_format = dataset.get("label_format")
        data = data_paths(dataset)[0] if label_format else dataset.get("data_root", ".")
    found = task.find_splits(Path(data).absolute(), label_format)
    name = wanted or next((name for name in ("test", "val", "train") if name in found), "test")
    if name not in found:
        raise DataError(
            f"{data} has no labelled {name} split. It has: {', '.join(found) or 'none'}."
        )
    _replace_location(dataset, found[name])
    task.match_classes(dataset, Path(data).absolute())
    for metric in metric_configs(cfg.test_evaluator):
        metric.pop("ann_file", None)  # The metric then reads the dataset's.
    return name


def _replace_location(dataset: ConfigDict, location: dict[str, Any]) -> None:
    for key in _LOCATING_KEYS:
        dataset.pop(key, None)
    if location.get("type", dataset["type"]) == "CheckedPolygonDataset":
        for key in ("values", "colours", "reduce_zero_label", "ignored", "threshold", "alpha"):
            dataset.pop(key, None)
    elif dataset["type"] != "CheckedPolygonDataset":  # A subclass stays, such as ADE20K's.
        location = {key: value for key, value in location.items() if key != "type"}
    dataset.update(location)


def _paths(cfg: Config, dataset: ConfigDict) -> list[str]:
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")), quiet_log():
        return image_paths(build_dataset(copy.deepcopy(dataset)))


def _original_training_images(original: Config) -> list[str] | None:
    datasets = list(leaf_datasets(original.get("train_dataloader")))
    if not (datasets and all(path.exists() for d in datasets for path in data_paths(d))):
        return None
    return [path for dataset in datasets for path in _paths(original, dataset)]


def _recorded(checkpoint: PathLike) -> Checkpoint:
    if is_onnx(checkpoint):
        return Checkpoint(str(checkpoint), {})
    return Checkpoint.read_metadata(checkpoint)


def _is_same_dataset(cfg: Config, original: Config, checkpoint: PathLike) -> bool:
    """Return whether the new root holds the training data, so that its hold-out still applies."""
    dataset, record = next(leaf_datasets(cfg.test_dataloader)), _recorded(checkpoint)
    paths = _paths(cfg, ConfigDict({**dataset, "holdout": None}))
    known = record.trained_on
    if not known:
        training = _original_training_images(original)
        if training is None:  # The old folder is gone, so it has probably been moved here.
            samples = value_at(record.run, "samples")
            return not samples or sum(samples.values()) == len(paths)
        known = set(map(fingerprint, training))
    return len(known & set(map(fingerprint, paths))) > len(known) / 2


def _leave_out_training_images(
    cfg: Config, original: Config, checkpoint: PathLike, dataset: ConfigDict
) -> None:
    paths = _paths(cfg, dataset)
    known = _recorded(checkpoint).trained_on
    training = _original_training_images(original) or []
    is_copy = copies_of(training, paths, thumbnails([*training, *paths]))
    kept = [
        index
        for index, path in enumerate(paths)
        if not is_copy[index] and not (known and fingerprint(path) in known)
    ]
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
