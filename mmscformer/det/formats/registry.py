"""Detects an export's label format, and opens it with that format's reader."""

from collections.abc import Callable
from pathlib import Path

from ...data.layout import Tree, base_of, fold_name, stem_and_suffix
from ...data.validation import BadSample, IssueLog
from ...errors import ConfigError, DataError
from . import export_issues, labelme, voc
from .coco import coco_files
from .records import Format
from .yolo import YAML_SUFFIXES, Yolo, data_files, is_label_file

_READERS: dict[str, type[Format]] = {"yolo": Yolo, "voc": voc.Voc, "labelme": labelme.LabelMe}
FORMAT_NAMES = {"coco": "COCO", "yolo": "YOLO", "voc": "Pascal VOC", "labelme": "LabelMe"}
_MAX_SAMPLED_FILES = 20


def list_export(export: Path) -> Tree:
    """List an export's files. ``export`` is its folder, or a YAML or JSON file in that folder."""
    if export.is_dir():
        return Tree(export)
    if not export.exists():
        raise DataError(f"{export} does not exist. Check the path.")
    if export.suffix.lower() not in (*YAML_SUFFIXES, ".json"):
        raise DataError(
            f"{export} is a single file. Give the export's folder, unpacked if it is an archive, "
            "or its data.yaml."
        )
    return Tree(export.parent)


def open_export(export: Path, label_format: str, issues: IssueLog) -> Format:
    if label_format not in _READERS:
        raise ConfigError(f"The format must be {' or '.join(FORMAT_NAMES)}, not {label_format!r}.")
    return _READERS[label_format](list_export(export), export, issues)


def detect_format(export: Path) -> str:
    tree = list_export(export)
    if export.is_file():
        return "coco" if export.suffix.lower() == ".json" else "yolo"
    formats = [name for name, detect in _DETECTORS.items() if detect(tree)]
    if not formats and coco_files(tree, include_malformed=True):
        return "coco"
    if len(formats) > 1:
        names = " and ".join(FORMAT_NAMES[name] for name in formats)
        raise DataError(f"{export} holds {names} labels. Choose with --format {'|'.join(formats)}.")
    if not formats:
        raise DataError(
            f"{export} holds {len(tree.images):,} images, and no labels in YOLO, "
            "Pascal VOC, LabelMe or COCO format. Give the folder that holds both. "
            "For class folders use `init classes`, and for masks `init semantic`."
        )
    return formats[0]


def _sample_evenly(names: list[str]) -> list[str]:
    return names[:: len(names) // _MAX_SAMPLED_FILES + 1]


def _has_matching_image(tree: Tree, name: str) -> bool:
    return fold_name(stem_and_suffix(base_of(name))[0]) in tree.images_by_name


def _has_yolo(tree: Tree) -> bool:
    texts = filter(is_label_file, tree.ending_in(".txt"))
    return bool(data_files(tree)) or any(_has_matching_image(tree, name) for name in texts)


def _has_voc(tree: Tree) -> bool:
    for name in _sample_evenly(tree.ending_in(".xml")):
        try:
            tag = voc.parse(tree.root / name).tag
        except BadSample:
            tag = "annotation" if _has_matching_image(tree, name) else ""
        if tag == "annotation":
            return True
        if tag == "annotations" and not tree.ending_in(".json", ".txt"):
            raise DataError(f"{tree.root / name}: {BadSample(export_issues.CVAT_XML)}")
    return False


def _has_labelme(tree: Tree) -> bool:
    for name in _sample_evenly(tree.ending_in(".json")):
        is_paired = _has_matching_image(tree, name)
        try:
            is_small = (tree.root / name).stat().st_size < 2**24
            if (is_paired or is_small) and labelme.parse(tree.root / name) is not None:
                return True
        except (BadSample, OSError):
            if is_paired:
                return True
    return False


_DETECTORS: dict[str, Callable[[Tree], object]] = {
    "coco": coco_files,
    "yolo": _has_yolo,
    "voc": _has_voc,
    "labelme": _has_labelme,
}
