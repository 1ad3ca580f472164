"""Reads ``<root>/<class>/<picture>``."""

from collections.abc import Sequence
from pathlib import Path

from ..class_names import normal_name
from .findings import Fault, Findings, Severity
from .layout import split_of
from .pictures import PICTURE_SUFFIXES, find_pictures

NO_FOLDER = Fault(Severity.FATAL, "there is no such folder", "Check the path.")
NO_CLASSES = Fault(
    Severity.FATAL,
    "there are no class folders with pictures",
    "Sort the pictures into one folder a class.",
)
LOOSE = Fault(Severity.RECORD, "pictures outside any class folder", "Move each into its class.")
UNKNOWN_CLASS = Fault(
    Severity.FATAL,
    "folders that are not among the classes",
    "Name each folder exactly as its class is named, or remove it.",
)


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "__MACOSX"


def folder_names(root: Path) -> list[str]:
    """The classes under ``root``, sorted as torchvision and mmpretrain sort them."""
    if not root.is_dir():
        return []
    return sorted(path.name for path in root.iterdir() if path.is_dir() and _is_visible(path))


def split_folders(root: Path) -> dict[str, Path]:
    """Each split's folder of class folders. Without a training split, ``root`` is that."""
    names = folder_names(root)
    if len(names) == 1 and folder_names(root / names[0]) and not split_of(names[0]):
        return split_folders(root / names[0])  # As an archive unpacks.
    splits = {split: root / n for n in names if (split := split_of(n)) and folder_names(root / n)}
    return splits if "train" in splits else {"train": root}


def labelled_pictures(
    root: Path, classes: Sequence[str], findings: Findings
) -> list[tuple[str, int]]:
    """Each picture and its label, which goes by the folder's name: a split may lack classes."""
    if not root.is_dir():
        findings.add(NO_FOLDER)
        return []
    label_of = {normal_name(name): label for label, name in enumerate(classes)}
    samples = []
    for name in folder_names(root):
        paths = find_pictures(root / name)
        if (label := label_of.get(normal_name(name))) is not None:
            samples += [(str(path), label) for path in paths]
        elif paths:
            findings.add(UNKNOWN_CLASS, repr(name))
    if not samples and not findings.count(UNKNOWN_CLASS):
        findings.add(NO_CLASSES)
        return []
    for path in sorted(root.iterdir()):
        if path.suffix.lower() in PICTURE_SUFFIXES and _is_visible(path) and path.is_file():
            findings.add(LOOSE, path.name)
    return samples
