"""Recognises the folders that our commands have written, so that they are never read as data."""

import json
from collections.abc import Iterable
from pathlib import Path

from ..fileio import LOCK_NAME

PREDICTIONS_INFO = {"description": "Predictions by mmscformer"}
SUMMARY = "predictions.json"
JOURNAL = "predictions.unfinished.jsonl"
DRAWINGS_MARKER = ".mmscformer_drawings"  # In a folder that holds nothing but our drawings.
DATASET_MARKER = ".mmscformer_dataset"  # Lists what `predict --save-labels` wrote beside it.
_FILE_START = json.dumps({"info": PREDICTIONS_INFO}).removesuffix("}}").encode()


def is_predictions_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_FILE_START)) == _FILE_START


def holds_predictions(folder: Path) -> bool:
    return is_predictions_file(folder / SUMMARY) or is_predictions_file(folder / JOURNAL)


def is_predicted_dataset(folder: Path) -> bool:
    return (folder / DATASET_MARKER).is_file() and holds_predictions(folder)


def dataset_outputs(folder: Path) -> list[Path]:
    """Return the files and folders that ``predict --save-labels`` has written."""
    if not is_predicted_dataset(folder):
        return []
    names = {DATASET_MARKER, *(folder / DATASET_MARKER).read_text().split()}
    return [path for path in folder.iterdir() if path.name in names]


def prediction_folders(folder: Path) -> list[Path]:
    """Return the subfolders that ``predict`` has written. The user may have a videos/ too."""
    if not holds_predictions(folder):
        return []
    videos = [path for path in (folder / "videos").rglob("*") if path.is_file()]
    are_ours = all(path.with_suffix(".jsonl").is_file() for path in videos)
    names = ["overlays", "videos"] if are_ours else ["overlays"]
    if not is_predicted_dataset(folder):  # There, labels/ is part of the dataset.
        names.append("labels")
    return [folder / name for name in names if (folder / name).is_dir()]


def mark_as_drawings(folder: Path) -> None:
    """Create the folder that a command draws into, and mark it unless it holds other files."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / DRAWINGS_MARKER).touch()


def without_outputs(parent: Path, folders: Iterable[str]) -> list[str]:
    """Return the subfolders that are not our predictions, drawings or work directories."""
    folders = list(folders)
    predicted = prediction_folders(parent) if folders else []

    def is_ours(folder: Path) -> bool:
        is_work_dir = (folder / LOCK_NAME).exists() and (folder / "run.json").exists()
        has_drawings = folder in predicted or (folder / DRAWINGS_MARKER).exists()
        return is_work_dir or has_drawings or is_predicted_dataset(folder)

    return [name for name in folders if not is_ours(parent / name)]
