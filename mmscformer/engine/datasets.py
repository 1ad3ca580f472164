"""Finds the datasets in a config, moves their root, and builds them."""

import os
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS

from ..data.source import path_entries
from ..errors import ConfigError, DataError, UserError
from ..text import format_list

SPLITS = ("train", "val", "test")


def leaf_datasets(node: ConfigDict | None) -> Iterator[ConfigDict]:
    """Yield the configs of the innermost datasets under a loader or dataset wrapper."""
    if not node:
        return
    inner = [node["dataset"]] if "dataset" in node else node.get("datasets")
    if inner is None:
        yield node
    for child in inner or ():
        yield from leaf_datasets(child)


def metric_configs(evaluator: ConfigDict | list[ConfigDict] | None) -> list[ConfigDict]:
    if isinstance(evaluator, Mapping):
        return metric_configs(evaluator["metrics"]) if "metrics" in evaluator else [evaluator]
    return list(evaluator or [])


def data_paths(dataset: Mapping[str, Any]) -> list[Path]:
    """Return the local files and folders that a dataset's config names."""
    names = [node[key] for node, key in path_entries(dataset)]
    root = dataset.get("data_root") or ""
    if dataset.get("backend_args") or "://" in f"{root}{names}":
        return []
    return [Path(root, name) for name in names]


def dataset_class(dataset: Mapping[str, Any], scope: str | None) -> type | None:
    with DATASETS.switch_scope_and_registry(scope) as registry:
        return (
            registry.get(dataset["type"]) if isinstance(dataset["type"], str) else dataset["type"]
        )


def configured_classes(dataset: Mapping[str, Any], scope: str | None) -> list[str] | None:
    """Return the class names from a dataset's config or its type, without reading any file."""
    built_in = getattr(dataset_class(dataset, scope), "METAINFO", {})
    classes = {**built_in, **(dataset.get("metainfo") or {})}.get("classes")
    return [str(name) for name in classes] if isinstance(classes, list | tuple) else None


def set_data_root(cfg: Config, data_root: str | os.PathLike[str]) -> None:
    """Point every loader and evaluator at ``data_root``, in place of the config's own."""
    datasets = [
        dataset for split in SPLITS for dataset in leaf_datasets(cfg.get(f"{split}_dataloader"))
    ]
    configured = [dataset.get("data_root") or cfg.get("data_root") or "" for dataset in datasets]
    roots = {os.path.normpath(root) for root in configured}
    if len(roots) != 1 or not all(configured):
        raise ConfigError(
            "--data-root needs a config whose datasets share one data_root, but this one has "
            f"{sorted(roots)}. Set each path with --cfg-options instead."
        )
    old_root, new_root = Path(roots.pop()).absolute(), Path(data_root).absolute()

    def move(node: MutableMapping[str, Any], key: str) -> bool:
        """Move the path to the new root if it is under the old one, and return whether it was."""
        path = Path(os.path.normpath(node[key])).absolute()
        if path.is_relative_to(old_root):
            node[key] = str(new_root / path.relative_to(old_root))
        return path.is_relative_to(old_root)

    for dataset in datasets:
        for node, key in path_entries(dataset):
            if Path(node[key]).is_absolute() or not dataset.get("data_root"):
                move(node, key)
        if dataset.get("data_root"):
            dataset["data_root"] = str(new_root)
    for name in ("val_evaluator", "test_evaluator"):
        for metric in metric_configs(cfg.get(name)):
            for key in ("ann_file", "seg_prefix"):
                if metric.get(key) and not move(metric, key):
                    raise ConfigError(
                        f"--data-root cannot move {name}.{key}={metric[key]!r}, which is outside "
                        f"the config's data root {old_root}. Set the paths with --cfg-options."
                    )
    cfg.data_root = str(new_root)


def is_dataset_of(kind: type, dataset: Mapping[str, Any], scope: str | None) -> bool:
    """Return whether the config's dataset type is ``kind`` or a subclass of it."""
    found = dataset_class(dataset, scope)
    return isinstance(found, type) and issubclass(found, kind)


def build_dataset(dataset_cfg: Mapping[str, Any]) -> BaseDataset:
    """Build a dataset, and refuse an empty one, on which mmengine fails obscurely or hangs."""
    try:
        dataset = _build_and_init(dataset_cfg)
    except ValueError as error:
        if isinstance(error, UserError) or not any(map(_is_empty, leaf_datasets(dataset_cfg))):
            raise
        dataset = ()
    if len(dataset) == 0:
        described = "\n".join(map(_describe, leaf_datasets(dataset_cfg)))
        raise DataError(
            f"The dataset has no samples.\n{described}\nCheck that the folders hold files with "
            "that suffix, and that the classes are spelt as in the annotations."
        )
    return dataset


def image_paths(dataset: BaseDataset) -> list[str]:
    """Return the path of each sample's image, in order."""
    listed = getattr(dataset, "image_files", ())  # Unpickling COCO's samples would take seconds.
    if len(listed) == len(dataset):
        return list(listed)
    return [dataset.get_data_info(index)["img_path"] for index in range(len(dataset))]


def _build_and_init(dataset_cfg: Mapping[str, Any]) -> BaseDataset:
    dataset = DATASETS.build(dataset_cfg)
    if hasattr(dataset, "full_init"):
        dataset.full_init()
    return dataset


def _is_empty(dataset_cfg: Mapping[str, Any]) -> bool:
    """Check for an empty dataset with serialisation off, as mmengine cannot serialise one."""
    with suppress(TypeError, ValueError):
        return len(_build_and_init({**dataset_cfg, "serialize_data": False})) == 0
    return False


def _describe(dataset_cfg: Mapping[str, Any]) -> str:
    lines = [f"  reads: {', '.join(map(str, data_paths(dataset_cfg)))}"]
    try:
        dataset = DATASETS.build({**dataset_cfg, "lazy_init": True})
    except TypeError:  # Only a BaseDataset accepts lazy_init.
        return lines[0]
    suffix = getattr(dataset, "img_suffix", None)
    if suffix:
        lines.append(f"  image suffix: {suffix}")
    classes = dataset.metainfo.get("classes")
    if classes:
        lines.append(f"  classes: {format_list(map(repr, classes), 10)}")
    if dataset_cfg.get("filter_cfg"):
        lines.append(f"  filter: {dict(dataset_cfg['filter_cfg'])}")
    return "\n".join(lines)
