"""Predicts on a run's validation pictures, and writes its report."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.registry import DefaultScope

from ..config.datasets import leaf_datasets
from ..config.reading import ConfigSource, load_config
from ..data.copies import overlap_note
from ..data.pictures import read_as_dataset
from ..data.progress import with_progress
from ..engine.datasets import build_dataset
from ..errors import ConfigError, DataError, some_of
from ..files import PathLike, atomic_write, json_that, refuse_foreign, write_json
from ..inference.best_threshold import FIGURES_NAME, digest_of
from ..inference.predictor import Predictor
from ..loading.from_config import quiet_log
from ..tasks import task_of
from ..tasks.interface import Judge
from ..tasks.verdict import Verdict
from ..weights import Checkpoint
from . import charts, page, run_folder

_WORST_PICTURES, _CLASSES_DRAWN, _FEW = 12, 3, 10


@dataclass(frozen=True)
class Report:
    """The page's path, and the ``figures`` that report.json beside it holds."""

    path: Path
    figures: dict[str, Any]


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
    folder = Path(work_dir).expanduser()
    if not folder.is_dir():
        raise ConfigError(f"{folder} is no folder. Give one that train wrote, in work_dirs.")
    html, numbers = folder / "report.html", folder / FIGURES_NAME
    refuse_foreign(html, lambda path: page.SIGNATURE in path.read_text("utf-8"))
    refuse_foreign(numbers, json_that(lambda figures: "checkpoint_sha256" in figures))
    cfg = load_config(config or run_folder.config_in(folder), cfg_options, data_root)
    task = task_of(cfg)
    if task.judge is None or not cfg.get("val_dataloader"):
        raise ConfigError("report needs a detector, segmentor or classifier with a val_dataloader.")
    weights = Path(checkpoint).expanduser() if checkpoint else run_folder.checkpoint_in(folder)
    task.settle_classes(cfg, Checkpoint.outline(weights))
    cfg.test_dataloader = cfg.val_dataloader
    # A threshold of 1 leaves the config's own floor in place, as validation has it.
    predictor = Predictor(cfg, weights, device=device, score_threshold=1)
    predictor.warns_of_shrinking = False
    predictor.score_threshold, predictor.top_k = 0, len(classes := predictor.classes)

    with quiet_log(), DefaultScope.overwrite_default_scope(cfg.default_scope):
        settings = list(leaf_datasets(cfg.val_dataloader))
        datasets = list(map(build_dataset, settings))
        judge = task.judge(datasets, classes)
        notes = _overlap(cfg, judge.paths)
    pictures = _Pictures(judge.paths, settings, datasets)
    for index in with_progress(range(len(judge.paths)), "Predicting for the report"):
        judge.add(predictor(pictures.read(index)[..., ::-1]))
    verdict = judge.verdict()
    notes += _too_few(verdict, classes)

    predictor.score_threshold, predictor.top_k = verdict.threshold or 0, _CLASSES_DRAWN
    model = shlex.join([cfg.filename or "CONFIG", str(weights)])
    text = page.render(
        verdict,
        classes,
        run_folder.history_of(folder),
        title=folder.resolve().name,
        checkpoint=weights.name,
        notes=notes,
        command=f"mmscformer predict {model} PICTURES --out-dir predictions "
        f"--score-threshold {verdict.threshold}",
        examples=_worst(verdict, judge, pictures, predictor),
    )
    figures = _figures(verdict, classes, weights, notes)
    with atomic_write(html) as file:
        file.write(text)
    write_json(numbers, figures)
    return Report(html, figures)


class _Pictures:
    """Reads each picture as its own data set does."""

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
    with suppress(DataError, OSError):  # The training pictures may be on another machine.
        datasets = map(build_dataset, leaf_datasets(cfg.get("train_dataloader")))
        trained = [each.get_data_info(i)["img_path"] for each in datasets for i in range(len(each))]
        return list(filter(None, [overlap_note(trained, paths)]))
    return []


def _too_few(verdict: Verdict, classes: Sequence[str]) -> list[str]:
    rare = [name for name, count in zip(classes, verdict.counts, strict=True) if count < _FEW]
    note = f"Under {_FEW} validation {verdict.unit} are too few to judge a class by"
    return [f"{note}: {some_of(rare, 10)}."] if rare else []


def _worst(
    verdict: Verdict, judge: Judge, pictures: _Pictures, predictor: Predictor
) -> list[page.Example]:
    ranked = sorted(enumerate(verdict.mistakes), key=lambda item: -item[1].badness)
    examples = []
    for index, mistake in ranked[:_WORST_PICTURES]:
        if mistake.badness:
            pixels = pictures.read(index)
            drawn = judge.draw_truth(index, pixels), predictor(pixels[..., ::-1]).draw()
            name = pictures.name(index)
            examples.append(page.Example(name, mistake.words, *map(charts.picture, drawn)))
    return examples


def _figures(
    verdict: Verdict, classes: Sequence[str], weights: Path, notes: list[str]
) -> dict[str, Any]:
    def plain(value: float) -> float | None:
        return None if math.isnan(value) else round(float(value), 6)

    columns = {"precision": verdict.precision, "recall": verdict.recall, **verdict.scores}
    return {
        "checkpoint": weights.name,
        "checkpoint_sha256": digest_of(weights),
        "overall": {name: plain(value) for name, value in verdict.overall.items()},
        "score_threshold": verdict.threshold,
        "notes": [note.encode(errors="replace").decode() for note in notes],
        "classes": [
            {"name": name, "count": count, **{k: plain(each[i]) for k, each in columns.items()}}
            for i, (name, count) in enumerate(zip(classes, verdict.counts.tolist(), strict=True))
        ],
        "confusion": verdict.confusion.tolist(),
    }
