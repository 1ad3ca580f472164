"""Builds a data set, and explains an empty one."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS

from ..config.datasets import data_paths, leaf_datasets
from ..errors import DataError, UserError, some_of


def build_dataset(dataset_cfg: Mapping[str, Any]) -> BaseDataset:
    """Build a data set, and refuse an empty one, on which mmengine fails obscurely or hangs."""
    try:
        dataset = _built(dataset_cfg)
    except ValueError as error:
        if isinstance(error, UserError) or not any(map(_is_empty, leaf_datasets(dataset_cfg))):
            raise
        dataset = ()
    if len(dataset) == 0:
        described = "\n".join(map(_describe, leaf_datasets(dataset_cfg)))
        raise DataError(
            f"The data set has no samples.\n{described}\nCheck that the folders hold files with "
            "that suffix, and that the classes are spelt as in the annotations."
        )
    return dataset


def _built(dataset_cfg: Mapping[str, Any]) -> BaseDataset:
    dataset = DATASETS.build(dataset_cfg)
    if hasattr(dataset, "full_init"):
        dataset.full_init()
    return dataset


def _is_empty(dataset_cfg: Mapping[str, Any]) -> bool:
    """It is in packing no samples that mmengine fails."""
    with suppress(TypeError, ValueError):
        return len(_built({**dataset_cfg, "serialize_data": False})) == 0
    return False


def _describe(dataset_cfg: Mapping[str, Any]) -> str:
    lines = [f"  reads: {', '.join(map(str, data_paths(dataset_cfg)))}"]
    try:
        dataset = DATASETS.build({**dataset_cfg, "lazy_init": True})
    except TypeError:  # It is no BaseDataset.
        return lines[0]
    if suffix := getattr(dataset, "img_suffix", None):
        lines.append(f"  picture suffix: {suffix}")
    if classes := dataset.metainfo.get("classes"):
        lines.append(f"  classes: {some_of(map(repr, classes), 10)}")
    if dataset_cfg.get("filter_cfg"):
        lines.append(f"  filter: {dict(dataset_cfg['filter_cfg'])}")
    return "\n".join(lines)
