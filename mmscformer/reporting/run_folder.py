"""Finds a run's config, best checkpoint and curves in its work directory."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ..engine.checkpoint_folder import outline_folder
from ..engine.run_record import START_NAME
from ..errors import CheckpointError, ConfigError

Curves = dict[str, dict[int, float]]  # By name, then by step.
_SCORE = re.compile(r"coco/(bbox|segm)_mAP(_50)?|pascal_voc/mAP|mIoU|aAcc|accuracy/top\d+")


def config_in(work_dir: Path) -> Path:
    """The copy that training left, which has the options of its command applied."""
    files = [*work_dir.glob("*.py"), *work_dir.glob("[0-9]*/*.py")]
    copies = [each for each in files if re.search(rb"^work_dir ?=", each.read_bytes(), re.M)]
    if not copies:
        raise ConfigError(
            f"{work_dir} holds no run's config. Give the folder that train wrote, such as "
            "work_dirs/<config name>, or add --config."
        )
    return max(copies, key=lambda path: path.stat().st_mtime)


def checkpoint_in(work_dir: Path) -> Path:
    """The best one, if the run kept that, and else the last."""
    steps = {path: each.meta.get("iter") for path, each in outline_folder(work_dir).items()}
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
