"""Predicts on a run's validation images, and writes its report."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.registry import DefaultScope

from ..checkpoint.reading import Checkpoint
from ..console import with_progress
from ..data.drawing import mark_boxes
from ..data.duplicates import describe_overlap
from ..data.evaluation import EvalResult, Evaluator
from ..data.images import read_as_dataset
from ..data.tree import listing_once
from ..engine.config import ConfigSource, load_config
from ..engine.datasets import build_dataset, image_paths, leaf_datasets
from ..engine.run_record import START_NAME
from ..engine.work_dir import read_folder_metadata
from ..errors import CheckpointError, ConfigError, DataError
from ..fileio import (
    PathLike,
    atomic_write,
    check_overwrite,
    expands_home,
    json_matching,
    write_json,
)
from ..inference.backend import REPORT_JSON, file_sha256
from ..inference.load_model import quiet_log
from ..inference.predictor import Predictor, scoring_predictor
from ..tasks import PredictionTask, task_of
from ..text import format_list, shell_command
from .report_page import SIGNATURE, Curves, Example, image_url, render

_MAX_EXAMPLES = 12
_MAX_CLASSES_DRAWN = 3
_MAX_MATRIX_CLASSES = 1000  # For report.json, where the matrix grows with their square.
_MIN_CLASS_COUNT = 10
_SCORE_NAME = re.compile(r"coco/(bbox|segm)_mAP(_50)?|pascal_voc/mAP|mIoU|aAcc|accuracy/top\d+")


@dataclass(frozen=True)
class Report:
    """The path of report.html, and the ``figures`` that were written to report.json."""

    path: Path
    figures: dict[str, Any]


@expands_home
@listing_once()
def report(
    work_dir: PathLike,
    *,
    config: ConfigSource | None = None,
    checkpoint: PathLike | None = None,
    data_root: PathLike | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Report:
    """Write report.html and report.json into a run's work directory.

    Args:
        work_dir: The folder that ``train`` wrote.
        config: By default the config that the run saved.
        checkpoint: A file. By default the run's best checkpoint, or else its last.
        data_root: Replaces the config's data folder.
        device: By default a GPU if there is one, else the CPU.
        cfg_options: Config overrides, by dotted key.
    """
    folder = Path(work_dir)
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. Give one that train wrote, in work_dirs.")
    html_path = folder / "report.html"
    json_path = folder / REPORT_JSON
    check_overwrite(html_path, lambda path: SIGNATURE in path.read_text("utf-8"))
    check_overwrite(json_path, json_matching(lambda figures: "checkpoint_sha256" in figures))
    cfg = load_config(config or _find_config(folder), cfg_options, data_root)
    task = task_of(cfg)
    if not isinstance(task, PredictionTask) or not cfg.get("val_dataloader"):
        raise ConfigError("report needs a detector, segmentor or classifier with a val_dataloader.")
    weights = Path(checkpoint) if checkpoint else _find_checkpoint(folder)
    task.resolve_classes(cfg, Checkpoint.read_metadata(weights))
    cfg.test_dataloader = cfg.val_dataloader
    predictor = scoring_predictor(cfg, weights, device=device)
    classes = predictor.classes

    with quiet_log(), DefaultScope.overwrite_default_scope(cfg.default_scope):
        settings = list(leaf_datasets(cfg.val_dataloader))
        datasets = list(map(build_dataset, settings))
        evaluator = task.evaluator(datasets, classes)
        notes = _overlap_notes(cfg, evaluator.paths)
    images = _ImageReader(evaluator.paths, settings, datasets)
    for index in with_progress(range(len(evaluator.paths)), "Predicting for the report"):
        evaluator.add(predictor(images.read(index)[..., ::-1]))
    eval_result = evaluator.evaluate()
    notes += _rare_class_notes(eval_result, classes)

    predictor.score_threshold = eval_result.threshold or 0
    predictor.top_k = _MAX_CLASSES_DRAWN
    model = shell_command([Path(cfg.filename or "CONFIG").name, weights.name])
    text = render(
        eval_result,
        classes,
        read_curves(folder),
        title=folder.resolve().name,
        checkpoint=weights.name,
        notes=notes,
        command=f"mmscformer predict {model} IMAGES --out-dir predictions "
        f"--score-threshold {eval_result.threshold}",
        examples=_worst_examples(eval_result, evaluator, images, predictor),
    )
    figures = _figures(eval_result, classes, weights, notes)
    figures["images"] = [
        {"file_name": images.name(index), **errors.figures}
        for index, errors in eval_result.worst_first
    ]
    with atomic_write(html_path) as file:
        file.write(text)
    write_json(json_path, figures)
    return Report(html_path, figures)


class _ImageReader:
    """Reads each image as its own dataset does."""

    def __init__(
        self,
        paths: list[str],
        settings: Sequence[Mapping[str, Any]],
        datasets: Sequence[BaseDataset],
    ) -> None:
        self._paths = paths
        self._root = os.path.commonpath([Path(path).absolute().parent for path in paths])
        self._settings: list[Mapping[str, Any]] = []  # One dataset config per image.
        for dataset_cfg, dataset in zip(settings, datasets, strict=True):
            self._settings += [dataset_cfg] * len(dataset)

    def name(self, index: int) -> str:
        return Path(self._paths[index]).absolute().relative_to(self._root).as_posix()

    def read(self, index: int) -> np.ndarray:
        return read_as_dataset(self._settings[index], self._paths[index])


def _overlap_notes(cfg: Config, paths: list[str]) -> list[str]:
    with suppress(DataError, OSError):  # The training images may be on another machine.
        datasets = map(build_dataset, leaf_datasets(cfg.get("train_dataloader")))
        train_paths = [path for dataset in datasets for path in image_paths(dataset)]
        note = describe_overlap(train_paths, paths)
        return [note] if note else []
    return []


def _rare_class_notes(eval_result: EvalResult, classes: Sequence[str]) -> list[str]:
    counts = zip(classes, eval_result.counts, strict=True)
    rare = [name for name, count in counts if count < _MIN_CLASS_COUNT]
    if not rare:
        return []
    return [
        f"Scores are unreliable for classes with fewer than {_MIN_CLASS_COUNT} validation "
        f"{eval_result.unit}: {format_list(rare, 10)}."
    ]


def _worst_examples(
    eval_result: EvalResult, evaluator: Evaluator, images: _ImageReader, predictor: Predictor
) -> list[Example]:
    examples = []
    for index, mistake in eval_result.worst_first[:_MAX_EXAMPLES]:
        if mistake.severity:
            pixels = images.read(index)
            drawings = evaluator.draw_truth(index, pixels), predictor(pixels[..., ::-1]).draw()
            truth = image_url(mark_boxes(drawings[0], pixels.shape[1], mistake.missed, "missed"))
            prediction = image_url(mark_boxes(drawings[1], pixels.shape[1], mistake.false, "false"))
            examples.append(Example(images.name(index), mistake.description, truth, prediction))
    return examples


def _figures(
    eval_result: EvalResult, classes: Sequence[str], weights: Path, notes: list[str]
) -> dict[str, Any]:
    def rounded(value: float) -> float | None:
        return None if math.isnan(value) else round(float(value), 6)

    columns = {
        "precision": eval_result.precision,
        "recall": eval_result.recall,
        **eval_result.scores,
    }
    counts = eval_result.counts.tolist()
    return {
        "checkpoint": weights.name,
        "checkpoint_sha256": file_sha256(weights),
        "overall": {name: rounded(value) for name, value in eval_result.overall.items()},
        "score_threshold": eval_result.threshold,
        "notes": notes,
        "classes": [
            {"name": name, "count": count, **{key: rounded(columns[key][i]) for key in columns}}
            for i, (name, count) in enumerate(zip(classes, counts, strict=True))
        ],
        "confusion": eval_result.confusion.tolist()
        if len(classes) <= _MAX_MATRIX_CLASSES
        else None,
    }


def _find_config(work_dir: Path) -> Path:
    """Return the newest config that training saved. It has the command's options applied."""
    # Our Runner saves one in each log folder. Other Runners save one only in the work directory.
    copies = list(work_dir.glob("[0-9]*/*.py")) or list(work_dir.glob("*.py"))
    if not copies:
        raise ConfigError(
            f"{work_dir} holds no run's config. Give the folder that train wrote, such as "
            "work_dirs/<config name>, or add --config."
        )
    return max(copies, key=lambda path: path.stat().st_mtime)


def _find_checkpoint(work_dir: Path) -> Path:
    """Return the run's best checkpoint if it kept one, or else its last."""
    checkpoints = read_folder_metadata(work_dir)
    steps = {path: checkpoint.meta.get("iter") for path, checkpoint in checkpoints.items()}
    saved = {path: step for path, step in steps.items() if step is not None}
    if not saved:
        raise CheckpointError(f"{work_dir} holds no run's checkpoint. Name one with --checkpoint.")
    return max(saved, key=lambda path: (path.name.startswith("best_"), saved[path]))


def read_curves(work_dir: Path) -> tuple[Curves, Curves]:
    """Return the loss curves and the score curves of the latest run, across all its resumes."""
    losses: Curves = defaultdict(dict)
    scores: Curves = defaultdict(dict)
    for file in sorted(work_dir.glob("*/vis_data/scalars.json")):
        records = _read_records(file)
        step = _first_step(file.parents[1], records)
        if step is None:
            continue
        # Resuming or restarting at this step discards whatever was logged after it.
        for curve in (*losses.values(), *scores.values()):
            for discarded in [logged for logged in curve if logged > step]:
                del curve[discarded]
        for record in records:
            is_training = "loss" in record
            # The "step" of a validation record may be an epoch number.
            step = max(step, int(record.get("step", 0)))
            for name, value in record.items():
                if is_training and "loss" in name:
                    losses[name][step] = value
                elif not is_training and _SCORE_NAME.fullmatch(name):
                    scores[name][step] = value
    return {k: v for k, v in losses.items() if v}, {k: v for k, v in scores.items() if v}


def _first_step(log_dir: Path, records: list[dict[str, float]]) -> int | None:
    """Return the step at which this log's training began, or None if it is a test's log."""
    if (log_dir / START_NAME).is_file():
        return json.loads((log_dir / START_NAME).read_bytes())["iter"]
    # mmengine's Runner leaves no such file.
    return next((int(record["step"]) - 1 for record in records if "loss" in record), None)


def _read_records(file: Path) -> list[dict[str, float]]:
    records = []
    for line in file.read_bytes().splitlines():
        with suppress(ValueError):  # A killed run's last line may be truncated.
            records.append(json.loads(line))
    return records
