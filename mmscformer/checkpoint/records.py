"""The types of the metadata in our checkpoints. docs/developing.md explains each key."""

import re
from collections.abc import Mapping
from typing import Any, TypedDict

ArchRecord = dict[str, Any]  # ``type``, the variant's ``name``, and that family's fields.
_IMAGE_LISTS = ("always_train", "always_val", "exclude")


class _WarmStartOrigin(TypedDict, total=False):
    """Recorded only for the starter weights and other ``warm-start`` files."""

    digest: str  # The starter weights keep their name from release to release.
    warm_start: dict[str, Any]


class InitialWeightsRecord(_WarmStartOrigin):
    source: str
    run: "RunRecord | None"


class RunRecord(TypedDict, total=False):
    arch: ArchRecord | None
    recipe: dict[str, Any]
    samples: dict[str, int]
    data_digest: str
    total_batch: int
    accumulate: int
    frozen_statistics: bool
    is_unfrozen: bool
    iterations: int
    changed_on_resume: bool
    initial_weights: InitialWeightsRecord | None
    finished: bool
    metrics: dict[str, float | None]


class Best(TypedDict):
    metric: str
    score: float


class Meta(TypedDict, total=False):
    """A checkpoint's ``meta``. Other programs' files have few of these keys, or none."""

    format_version: int
    mmscformer_version: str
    arch: ArchRecord | None
    classes: list[str] | None
    CLASSES: list[str]  # As OpenMMLab wrote them before mmengine.
    dataset_meta: dict[str, Any]
    epoch: int
    iter: int
    epoch_start_iter: int | None
    iters_per_epoch: int
    total_batch: int
    seed: int
    schedule: dict[str, Any] | None
    validation_pending: bool
    frozen_norms: list[str]  # The backbone's BatchNorms that the Runner keeps in eval mode.
    best: Best
    run: RunRecord | None
    trained_on: list[int]  # With the next two, a ``TrainedOn``. Earlier runs' images are included.
    trained_on_hashes: str
    validated_on: str | None
    warm_start: dict[str, object]
    cfg: str
    for_predicting: bool
    best_threshold: float | None


def value_at(record: object, dotted_key: str) -> Any:
    """Return the value at a dotted key in nested dicts, or None if it is missing."""
    for key in dotted_key.split("."):
        record = record.get(key) if isinstance(record, Mapping) else None
    return record


def without_paths(record: Any) -> Any:
    """Copy a record for publishing: paths lose their folders, and lists of images are dropped."""
    if isinstance(record, Mapping):
        return {k: without_paths(v) for k, v in record.items() if k not in _IMAGE_LISTS}
    if isinstance(record, list | tuple):
        return [without_paths(item) for item in record]
    if isinstance(record, str) and not record.startswith("hf://"):
        return re.sub(r"^(\w+=)?.*[/\\]", r"\1", record.partition("?")[0], flags=re.DOTALL)
    return record
