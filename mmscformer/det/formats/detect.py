"""Tells an export's format, and opens it."""

from collections.abc import Callable
from pathlib import Path

from ...data.layout import Tree, base_of, folded, stem_and_suffix
from ...data.validation import BadSample, IssueLog
from ...errors import ConfigError, DataError
from . import export_issues, labelme, voc
from .coco import coco_files
from .records import Format
from .yolo import YAML_SUFFIXES, Yolo, data_files, is_label_file

_READERS: dict[str, type[Format]] = {"yolo": Yolo, "voc": voc.Voc, "labelme": labelme.LabelMe}
FORMAT_NAMES = {"coco": "COCO", "yolo": "YOLO", "voc": "Pascal VOC", "labelme": "LabelMe"}
_SAMPLED = 20


def tree_of(export: Path) -> Tree:
    if export.is_dir():
        return Tree(export)
    if not export.exists():
        raise DataError(f"There is nothing at {export}. Check the path.")
    if export.suffix.lower() not in (*YAML_SUFFIXES, ".json"):
        raise DataError(
            f"{export} is a single file. Give the export's folder, unpacked if it is an archive, "
            "or its data.yaml."
        )
    return Tree(export.parent)


def open_export(export: Path, label_format: str, issues: IssueLog) -> Format:
    if label_format not in _READERS:
        raise ConfigError(f"The format must be {' or '.join(FORMAT_NAMES)}, not {label_format!r}.")
    return _READERS[label_format](tree_of(export), export, issues)


def format_of(export: Path) -> str:
    tree = tree_of(export)
    if export.is_file():
        return "coco" if export.suffix.lower() == ".json" else "yolo"
    found = [name for name, is_there in _SIGNS.items() if is_there(tree)]
    if not found and coco_files(tree, or_malformed=True):
        return "coco"
    if len(found) > 1:
        kinds = " and ".join(FORMAT_NAMES[name] for name in found)
        raise DataError(f"{export} holds {kinds} labels. Choose with --format {'|'.join(found)}.")
    if not found:
        raise DataError(
            f"{export} holds {len(tree.images):,} images, and no labels for them as YOLO, "
            "Pascal VOC, LabelMe or COCO. Give the folder that holds both. For class folders use "
            "`init classes`, and for masks `init semantic`."
        )
    return found[0]


def _spread(names: list[str]) -> list[str]:
    return names[:: len(names) // _SAMPLED + 1]


def _is_of_a_image(tree: Tree, name: str) -> bool:
    return folded(stem_and_suffix(base_of(name))[0]) in tree.images_by_name


def _has_yolo(tree: Tree) -> bool:
    texts = filter(is_label_file, tree.ending_in(".txt"))
    return bool(data_files(tree)) or any(_is_of_a_image(tree, name) for name in texts)


def _has_voc(tree: Tree) -> bool:
    for name in _spread(tree.ending_in(".xml")):
        try:
            tag = voc.parse(tree.root / name).tag
        except BadSample:
            tag = "annotation" if _is_of_a_image(tree, name) else ""
        if tag == "annotation":
            return True
        if tag == "annotations" and not tree.ending_in(".json", ".txt"):
            raise DataError(f"{tree.root / name}: {BadSample(export_issues.CVAT_XML)}")
    return False


def _has_labelme(tree: Tree) -> bool:
    for name in _spread(tree.ending_in(".json")):
        is_paired = _is_of_a_image(tree, name)
        try:
            is_small = (tree.root / name).stat().st_size < 2**24
            if (is_paired or is_small) and labelme.parse(tree.root / name) is not None:
                return True
        except (BadSample, OSError):
            if is_paired:
                return True
    return False


_SIGNS: dict[str, Callable[[Tree], object]] = {
    "coco": coco_files,
    "yolo": _has_yolo,
    "voc": _has_voc,
    "labelme": _has_labelme,
}
