"""The types of the metadata in our checkpoints. docs/internals.md explains each key."""

from collections.abc import Mapping
from typing import Any, TypedDict

ArchRecord = dict[str, Any]  # ``type``, the variant's ``name``, and that family's fields.


class InitialWeights(TypedDict):
    source: str
    run: "RunRecord | None"


class RunRecord(TypedDict, total=False):
    arch: ArchRecord | None
    recipe: dict[str, Any]
    samples: dict[str, int]
    data_digest: str
    total_batch: int
    accumulate: int
    iterations: int
    changed_on_resume: bool
    initial_weights: InitialWeights | None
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
    best: Best
    run: RunRecord | None
    warm_start: dict[str, object]
    cfg: str
    for_predicting: bool
    best_threshold: float | None


def value_at(record: object, dotted_key: str) -> Any:
    """Return the value at a dotted key in nested dicts, or None if it is missing."""
    for key in dotted_key.split("."):
        record = record.get(key) if isinstance(record, Mapping) else None
    return record
