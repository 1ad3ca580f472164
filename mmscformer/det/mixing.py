"""Refuses the ways of mixing pictures that mmdet would fail on at some later step."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.config import Config

from ..data.transforms import step_name
from ..errors import ConfigError

_WITHOUT_MASKS = ("Mosaic", "MixUp")


def _steps(pipeline: Any) -> Iterator[Mapping[str, Any]]:
    for step in pipeline or ():
        if isinstance(step, list | tuple):
            yield from _steps(step)
        elif isinstance(step, Mapping):
            yield step
            yield from _steps(step.get("transforms"))


def _datasets(node: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield node
    for child in [node["dataset"]] if "dataset" in node else node.get("datasets") or ():
        yield from _datasets(child)


def check_mixing(cfg: Config) -> None:
    for dataset in _datasets(cfg.train_dataloader):
        loading = (step for each in _datasets(dataset) for step in _steps(each.get("pipeline")))
        has_masks = any(step.get("with_mask") for step in loading)
        for name in map(step_name, _steps(dataset.get("pipeline"))):
            if name in _WITHOUT_MASKS and has_masks:
                raise ConfigError(
                    f"{name} does not carry masks, and this model trains on them. Put Cached{name} "
                    "in its place, straight into the data set's own pipeline."
                )
            if name in (*_WITHOUT_MASKS, "CopyPaste") and "Mix" not in str(dataset.get("type")):
                raise ConfigError(
                    f"{name} needs other pictures, so its pipeline must be that of a "
                    "MultiImageMixDataset around the data set."
                )
