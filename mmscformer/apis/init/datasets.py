"""The steps of ``init`` that are the same for every task: from sources to two datasets' configs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...data.classes import parse_class_names
from ...data.source import SWITCHES, DatasetSource
from ...data.validation import IssueLog, raise_errors
from ...engine.config import Variable
from ...errors import DataError
from .data_rules import choose_flip, plan_white
from .plan import Setup
from .validation_split import Sample, plan_split


class ReadSplit(NamedTuple):
    """A split that a task has read: its source, its usable images, and what was wrong."""

    source: DatasetSource
    samples: list[Sample]
    issues: IssueLog


@dataclass(frozen=True)
class DatasetsPlan:
    """The training and validation datasets that ``init`` has settled on.

    Attributes:
        sources: Those of the two datasets.
        train: The images that train.
        val: The images that validate.
        is_from_training_set: Whether validation reads the training split's files.
        flip: Whether training flips its images.
        flip_choice: That choice and its reason, in words.
        notes: What was noticed in the data.
    """

    sources: tuple[DatasetSource, DatasetSource]
    train: list[Sample]
    val: list[Sample]
    is_from_training_set: bool
    flip: bool
    flip_choice: str
    notes: list[str]

    @property
    def data_root(self) -> str:
        """The folder that holds both splits."""
        paths = [path for source in self.sources for path in source.paths]
        if self.sources[0].split and paths[0].is_dir():  # It holds all the splits.
            return os.path.commonpath(paths)
        return os.path.commonpath([path.parent for path in paths])

    def configs(
        self, dataset_type: str, pipelines: Sequence[object], **options: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the two datasets' configs, each with its pipeline and both with ``options``."""
        training, validation = (
            dict(
                type=dataset_type,
                data_root=Variable("data_root"),
                **source.location(Path(self.data_root)),
                metainfo=dict(classes=Variable("classes")),
                **options,
                **source.reading_options(),
                pipeline=pipeline,
            )
            for source, pipeline in zip(self.sources, pipelines, strict=True)
        )
        return training, validation


def reading_options(data: Any) -> dict[str, Any]:
    """Return those fields of a ``DetectionData`` or its like that a ``DatasetSource`` has too."""
    options = {name: getattr(data, name) for name in SWITCHES if hasattr(data, name)}
    if getattr(data, "columns", None):
        options["columns"] = dict(data.columns)
    if data.classes:
        options["classes"] = parse_class_names(data.classes)
    return options


def training_sources(found: Mapping[str, DatasetSource], data: object) -> list[DatasetSource]:
    """Return the training split and any validation split. A test split never validates."""
    if "train" not in found:
        others = f", only {' and '.join(found)}" if found else ""
        raise DataError(
            f"{data} has no labelled training images{others}. Give the folder that holds the "
            "whole dataset or, if that is all, the folder that holds those images."
        )
    return [found[split] for split in ("train", "val") if split in found]


def plan_datasets(
    splits: Sequence[ReadSplit], found: Iterable[str], classes: Sequence[str], setup: Setup
) -> DatasetsPlan:
    """Choose the validation images, the white level and the flip.

    Args:
        splits: The training split, and any validation split.
        found: The names of all the dataset's splits.
        classes: In label order.
        setup: What the user chose.

    Raises:
        DataError: With every error in the splits' issues.
    """
    raise_errors(*(split.issues for split in splits))
    given = splits[1].samples if splits[1:] else None
    chosen = plan_split(splits[0].samples, given, classes, setup)
    white, white_notes = plan_white(chosen.train, chosen.val)
    train_source = replace(splits[0].source, white=white)
    val_source = train_source
    if not chosen.is_from_training_set:
        exclude = [*splits[1].source.exclude, *chosen.left_out]
        val_source = replace(splits[1].source, white=white, exclude=exclude)
    if chosen.holdout:
        train_source = replace(train_source, holdout=chosen.holdout)
        val_source = replace(val_source, holdout={**chosen.holdout, "part": "val"})
    notes = list(dict.fromkeys(note for split in splits for note in split.issues.notes))
    if "test" in found:
        notes.append(
            "The test split is not used in training. `mmscformer test --split test` scores it."
        )
    flip, flip_choice = choose_flip(classes, setup.flip)
    return DatasetsPlan(
        (train_source, val_source),
        chosen.train,
        chosen.val,
        chosen.is_from_training_set,
        flip,
        flip_choice,
        [*notes, *chosen.notes, *white_notes],
    )
