"""``check-data``: reads all of a config's data, and reports its problems and class counts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.registry import DATASETS, DefaultScope

from ..data.classes import check_head_sizes
from ..data.drawing import check_overwrite_images, draw_sheet, save_drawing
from ..data.duplicates import describe_overlap
from ..data.tree import listing_once
from ..data.validation import CheckedDataset, DatasetStats
from ..engine.config import ConfigSource, default_work_dir, load_config
from ..engine.datasets import SPLITS, is_dataset_of, leaf_datasets
from ..errors import ConfigError
from ..fileio import PathLike, expands_home, output_file
from ..tasks import task_of
from ..text import format_list, format_table

_TILES_PER_SPLIT = 8
_COLUMNS = 4
_TILE_SIDE = 540


@dataclass
class DataReport:
    """What ``check_data`` found. ``str()`` formats it as the command prints it.

    Attributes:
        errors: Problems that stop training.
        notes: Automatic repairs, and warnings.
        surveys: Each split's images, classes and counts.
        sheet: The contact sheet, if there was anything to draw.
    """

    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    surveys: dict[str, DatasetStats] = field(default_factory=dict)
    sheet: Path | None = None

    def __str__(self) -> str:
        parts = []
        for split, survey in self.surveys.items():
            rows = zip(survey.classes, *survey.counts.values(), strict=True)
            table = format_table(["class", *survey.counts], rows)
            parts.append(f"{split}: {len(survey.paths):,} usable images\n{table}\n")
        parts += [f"note: {note}" for note in self.notes]
        parts += [f"error: {error}" for error in self.errors]
        if self.sheet:
            parts.append(f"The labels are drawn in {self.sheet}")
        return "\n".join([*parts, f"{len(self.errors)} errors, {len(self.notes)} notes."])


@expands_home
@listing_once()
def check_data(
    config: ConfigSource,
    *,
    data_root: PathLike | None = None,
    sheet: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> DataReport:
    """Read every image and label of every split, and list all that is wrong.

    Args:
        config: A path, a bundled config's name, or a Config.
        data_root: Replaces the config's data folder.
        sheet: The contact sheet's file. By default labels.jpg in the config's work directory.
        cfg_options: Config overrides, by dotted key.
    """
    cfg = load_config(config, cfg_options, data_root)
    task_of(cfg).resolve_classes(cfg, None)
    sheet = output_file(
        sheet or default_work_dir(cfg) / "labels.jpg",
        ".jpg",
        ".jpeg",
        ".png",
        rule="The contact sheet must be a .jpg or .png file",
    )
    check_overwrite_images([sheet])
    report = DataReport()
    seen = []
    scope = cfg.get("default_scope")
    with DefaultScope.overwrite_default_scope(scope):
        for split in SPLITS:
            for number, dataset_cfg in enumerate(leaf_datasets(cfg.get(f"{split}_dataloader")), 1):
                files = {**dataset_cfg, "pipeline": None}
                if files not in seen:  # Validation and test often read the same files.
                    seen.append(files)
                    name = split if number == 1 else f"{split} {number}"
                    report.surveys[name] = _survey(dataset_cfg, scope)
    if not report.surveys:
        raise ConfigError(f"{cfg.filename or 'The config'} names no dataset.")

    for survey in report.surveys.values():
        report.errors += survey.issues.errors
        report.notes += survey.issues.notes
        try:
            check_head_sizes(cfg.get("model"), survey.classes)
        except ConfigError as error:
            report.errors.append(str(error))
    _compare_splits(report)
    report.errors = list(dict.fromkeys(report.errors))
    report.notes = list(dict.fromkeys(report.notes))
    _draw(report, sheet)
    return report


def _survey(dataset_cfg: Mapping[str, Any], scope: str | None) -> DatasetStats:
    if not is_dataset_of(CheckedDataset, dataset_cfg, scope):
        raise ConfigError(
            f"check-data cannot check how {dataset_cfg['type']} reads its files. Use "
            "type='CheckedCocoDataset', 'CheckedSegDataset' or 'CheckedClassFolders'."
        )
    return DATASETS.build({**dataset_cfg, "lazy_init": True}).collect_stats()


def _compare_splits(report: DataReport) -> None:
    training = report.surveys.get("train")
    if training is None:
        return
    absent = [
        name for name, n in zip(training.classes, training.counts["images"], strict=True) if not n
    ]
    if absent and training.paths:
        report.notes.append(
            f"Classes with no training image: {format_list(map(repr, absent), 10)}."
        )
    for split, survey in report.surveys.items():
        if list(survey.classes) != list(training.classes):
            report.errors.append(f"{split} has other classes than train. Give both one metainfo.")
        if not split.startswith("train"):
            overlap = describe_overlap(training.paths, survey.paths, split, near=True)
            if overlap:
                report.notes.append(overlap)


def _draw(report: DataReport, sheet: Path) -> None:
    chosen = [
        (split, survey, index)
        for split, survey in report.surveys.items()
        for index in np.linspace(
            0, len(survey.paths) - 1, min(len(survey.paths), _TILES_PER_SPLIT), dtype=int
        )
    ]
    if chosen:
        tiles = (
            (f"{split}: {Path(survey.paths[index]).name}", survey.draw(index))
            for split, survey, index in chosen
        )
        save_drawing(draw_sheet(tiles, _COLUMNS, _TILE_SIDE), sheet)
        report.sheet = sheet
