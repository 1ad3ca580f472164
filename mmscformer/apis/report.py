"""Predicts on a run's validation images, and writes its report."""

import json
import math
import os
import re
import shlex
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
from ..data.evaluation import EvalResult, Evaluator
from ..data.images import read_as_dataset
from ..data.splits import describe_overlap
from ..engine.config import ConfigSource, load_config
from ..engine.datasets import build_dataset, leaf_datasets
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
from ..inference.backend import FIGURES_NAME, digest_of
from ..inference.load_model import quiet_log
from ..inference.predictor import Predictor
from ..tasks import PredictionTask, task_of
from ..text import format_list
from .report_page import SIGNATURE, Curves, Example, image, render

_WORST_IMAGES, _CLASSES_DRAWN, _FEW = 12, 3, 10
_SCORE = re.compile(r"coco/(bbox|segm)_mAP(_50)?|pascal_voc/mAP|mIoU|aAcc|accuracy/top\d+")


@dataclass(frozen=True)
class Report:
    """The page's path, and the ``figures`` that report.json beside it holds."""

    path: Path
    figures: dict[str, Any]


@expands_home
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
        config: By default the copy there.
        checkpoint: A file; by default the best one there, or else the last.
        data_root: Replaces the config's data folder.
        device: By default a GPU if there is one, else the CPU.
        cfg_options: Values by dotted key.
    """
    folder = Path(work_dir)
    if not folder.is_dir():
        raise ConfigError(f"{folder} is no folder. Give one that train wrote, in work_dirs.")
    html, numbers = folder / "report.html", folder / FIGURES_NAME
    check_overwrite(html, lambda path: SIGNATURE in path.read_text("utf-8"))
    check_overwrite(numbers, json_matching(lambda figures: "checkpoint_sha256" in figures))
    cfg = load_config(config or config_in(folder), cfg_options, data_root)
    task = task_of(cfg)
    if not isinstance(task, PredictionTask) or not cfg.get("val_dataloader"):
        raise ConfigError("report needs a detector, segmentor or classifier with a val_dataloader.")
    weights = Path(checkpoint) if checkpoint else checkpoint_in(folder)
    task.resolve_classes(cfg, Checkpoint.outline(weights))
    cfg.test_dataloader = cfg.val_dataloader
    # A threshold of 1 leaves the config's own floor in place, as validation has it.
    predictor = Predictor(cfg, weights, device=device, score_threshold=1)
    predictor.warns_of_shrinking = False
    predictor.score_threshold, predictor.top_k = 0, len(classes := predictor.classes)

    with quiet_log(), DefaultScope.overwrite_default_scope(cfg.default_scope):
        settings = list(leaf_datasets(cfg.val_dataloader))
        datasets = list(map(build_dataset, settings))
        evaluator = task.evaluator(datasets, classes)
        notes = _overlap(cfg, evaluator.paths)
    images = _Images(evaluator.paths, settings, datasets)
    for index in with_progress(range(len(evaluator.paths)), "Predicting for the report"):
        evaluator.add(predictor(images.read(index)[..., ::-1]))
    eval_result = evaluator.evaluate()
    notes += _too_few(eval_result, classes)

    predictor.score_threshold, predictor.top_k = eval_result.threshold or 0, _CLASSES_DRAWN
    model = shlex.join([cfg.filename or "CONFIG", str(weights)])
    text = render(
        eval_result,
        classes,
        history_of(folder),
        title=folder.resolve().name,
        checkpoint=weights.name,
        notes=notes,
        command=f"mmscformer predict {model} IMAGES --out-dir predictions "
        f"--score-threshold {eval_result.threshold}",
        examples=_worst(eval_result, evaluator, images, predictor),
    )
    figures = _figures(eval_result, classes, weights, notes)
    with atomic_write(html) as file:
        file.write(text)
    write_json(numbers, figures)
    return Report(html, figures)


class _Images:
    """Reads each image as its own dataset does."""

    def __init__(
        self, paths: list[str], settings: Sequence[Mapping[str, Any]], sets: Sequence[BaseDataset]
    ) -> None:
        self._paths = paths
        self._root = os.path.commonpath([Path(path).absolute().parent for path in paths])
        self._settings = [
            each for each, dataset in zip(settings, sets, strict=True) for _ in range(len(dataset))
        ]

    def name(self, index: int) -> str:
        return Path(self._paths[index]).absolute().relative_to(self._root).as_posix()

    def read(self, index: int) -> np.ndarray:
        return read_as_dataset(self._settings[index], self._paths[index])


def _overlap(cfg: Config, paths: list[str]) -> list[str]:
    with suppress(DataError, OSError):  # The training images may be on another machine.
        datasets = map(build_dataset, leaf_datasets(cfg.get("train_dataloader")))
        trained = [each.get_data_info(i)["img_path"] for each in datasets for i in range(len(each))]
        return list(filter(None, [describe_overlap(trained, paths)]))
    return []


def _too_few(eval_result: EvalResult, classes: Sequence[str]) -> list[str]:
    rare = [name for name, count in zip(classes, eval_result.counts, strict=True) if count < _FEW]
    note = f"Under {_FEW} validation {eval_result.unit} are too few to judge a class by"
    return [f"{note}: {format_list(rare, 10)}."] if rare else []


def _worst(
    eval_result: EvalResult, evaluator: Evaluator, images: _Images, predictor: Predictor
) -> list[Example]:
    ranked = sorted(enumerate(eval_result.mistakes), key=lambda item: -item[1].badness)
    examples = []
    for index, mistake in ranked[:_WORST_IMAGES]:
        if mistake.badness:
            pixels = images.read(index)
            drawn = evaluator.draw_truth(index, pixels), predictor(pixels[..., ::-1]).draw()
            name = images.name(index)
            examples.append(Example(name, mistake.words, *map(image, drawn)))
    return examples


def _figures(
    eval_result: EvalResult, classes: Sequence[str], weights: Path, notes: list[str]
) -> dict[str, Any]:
    def plain(value: float) -> float | None:
        return None if math.isnan(value) else round(float(value), 6)

    columns = {
        "precision": eval_result.precision,
        "recall": eval_result.recall,
        **eval_result.scores,
    }
    return {
        "checkpoint": weights.name,
        "checkpoint_sha256": digest_of(weights),
        "overall": {name: plain(value) for name, value in eval_result.overall.items()},
        "score_threshold": eval_result.threshold,
        "notes": notes,
        "classes": [
            {"name": name, "count": count, **{k: plain(each[i]) for k, each in columns.items()}}
            for i, (name, count) in enumerate(
                zip(classes, eval_result.counts.tolist(), strict=True)
            )
        ],
        "confusion": eval_result.confusion.tolist(),
    }


def config_in(work_dir: Path) -> Path:
    """The copy that training left, which has the options of its command applied."""
    # Each start keeps one in its log folder. Other Runners leave one in the work directory alone.
    copies = list(work_dir.glob("[0-9]*/*.py")) or list(work_dir.glob("*.py"))
    if not copies:
        raise ConfigError(
            f"{work_dir} holds no run's config. Give the folder that train wrote, such as "
            "work_dirs/<config name>, or add --config."
        )
    return max(copies, key=lambda path: path.stat().st_mtime)


def checkpoint_in(work_dir: Path) -> Path:
    """The best one, if the run kept that, and else the last."""
    steps = {path: each.meta.get("iter") for path, each in read_folder_metadata(work_dir).items()}
    saved = {path: step for path, step in steps.items() if step is not None}
    if not saved:
        raise CheckpointError(f"{work_dir} holds no run's checkpoint. Name one with --checkpoint.")
    return max(saved, key=lambda path: (path.name.startswith("best_"), saved[path]))


def history_of(work_dir: Path) -> tuple[Curves, Curves]:
    """The losses and the scores of the latest run, through all its resumptions."""
    losses: Curves = defaultdict(dict)
    scores: Curves = defaultdict(dict)
    for file in sorted(work_dir.glob("*/vis_data/scalars.json")):
        records = _records(file)
        if (step := _first_step(file.parents[1], records)) is None:
            continue
        for curve in (*losses.values(), *scores.values()):
            for undone in [each for each in curve if each > step]:
                del curve[undone]
        for record in records:
            is_training = "loss" in record
            # A validation's own step may be an epoch's number.
            step = max(step, int(record.get("step", 0)))
            for name, value in record.items():
                if is_training and "loss" in name:
                    losses[name][step] = value
                elif not is_training and _SCORE.fullmatch(name):
                    scores[name][step] = value
    return {k: v for k, v in losses.items() if v}, {k: v for k, v in scores.items() if v}


def _first_step(log_dir: Path, records: list[dict[str, float]]) -> int | None:
    """The step at which this start of the run began, or None if it was a test."""
    if (log_dir / START_NAME).is_file():
        return json.loads((log_dir / START_NAME).read_bytes())["iter"]
    # mmengine's Runner leaves no such file.
    return next((int(record["step"]) - 1 for record in records if "loss" in record), None)


def _records(file: Path) -> list[dict[str, float]]:
    records = []
    for line in file.read_bytes().splitlines():
        with suppress(ValueError):  # A killed run's last line may be cut.
            records.append(json.loads(line))
    return records
