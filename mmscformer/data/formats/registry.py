"""Detects an export's label format, and finds its splits."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...console import warn
from ...errors import ConfigError, DataError
from ...text import format_list
from ..columns import check_roles
from ..layout import base_of, folder_of, split_of, stem_and_suffix
from ..pairing import ImageFinder, read_list, split_lists
from ..source import DatasetSource
from ..tree import Tree, list_folder
from ..validation import BadSample, IssueLog, raising_data_errors
from .coco import CocoWriter, coco_files, coco_splits, image_names
from .csv_boxes import CsvBoxes
from .cvat import Cvat
from .export import Export, FilePerSplit
from .label_studio import LabelStudio
from .labelme import LabelMe, LabelMeWriter
from .voc import Voc, VocWriter
from .writing import Writer
from .yolo import Yolo, YoloWriter
from .yolo_layout import YAML_SUFFIXES

READERS: dict[str, type[Export]] = {
    "yolo": Yolo,
    "voc": Voc,
    "labelme": LabelMe,
    "cvat": Cvat,
    "label-studio": LabelStudio,
    "csv": CsvBoxes,
}
WRITERS: dict[str, type[Writer]] = {
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "voc": VocWriter,
    "labelme": LabelMeWriter,
}
FORMAT_NAMES = {"coco": "COCO", **{name: reader.title for name, reader in READERS.items()}}
_READABLE = f"Export them as {', '.join(FORMAT_NAMES.values())}."

# Formats that we do not read, by a pattern in the first bytes of one of their files.
_OTHER_FORMATS = {
    "VIA (VGG Image Annotator)": rb"shape_attributes|_via_",
    "DOTA": rb"(?m)^imagesource:|^(-?[\d.]+ +){8}[^\d\s.-]",
    "KITTI": rb"(?m)^[A-Za-z_]+( +-?[\d.]+){14}",
    "CreateML": rb'"coordinates"\s*:\s*\{',
    "Supervisely": rb'"classTitle"',
    "CVAT's XML for video": rb"<track ",
    "Label Studio's JSON-MIN": rb'"original_width"',
}
_LABEL_SUFFIXES = (
    *(".json", ".jsonl", ".ndjson", ".geojson", ".manifest", ".xml", ".txt", ".csv", ".tsv"),
    *(".xls", ".xlsx", ".parquet", ".tfrecord", ".record", ".mat", ".npy", ".npz", ".h5", ".pkl"),
)
_NOT_LABELS = re.compile(r"(readme|licen[cs]e|classes|requirements)\b", re.I)


def list_export(export: Path) -> Tree:
    """List an export's files. ``export`` is its folder, or one label file in that folder."""
    if export.is_dir():
        return list_folder(export)
    if not export.exists():
        raise DataError(f"{export} does not exist. Check the path.")
    if export.suffix.lower() not in (*YAML_SUFFIXES, ".json", ".xml", *CsvBoxes.suffixes):
        raise DataError(
            f"{export} is a single file. Give the export's folder, unpacked if it is an archive, "
            "or its data.yaml."
        )
    return list_folder(export.parent)


def open_export(source: DatasetSource, issues: IssueLog) -> Export:
    """Return the reader of a source in any format but COCO."""
    if source.label_format not in READERS:
        names = " or ".join(FORMAT_NAMES)
        raise ConfigError(f"The format must be {names}, not {source.label_format!r}.")
    tree = list_export(Path(source.labels).absolute())
    return READERS[source.label_format](tree, source, issues)


def formats_in(tree: Tree) -> list[str]:
    found = [name for name, reader in READERS.items() if reader.is_in(tree)]
    return ["coco", *found] if coco_files(tree) else found


def label_files(tree: Tree) -> list[str]:
    """Return the files that may hold labels, in any format."""
    return [f for f in tree.ending_in(*_LABEL_SUFFIXES) if not _NOT_LABELS.match(base_of(f))]


def detect_format(export: Path) -> str:
    tree = list_export(export)
    if export.is_file():
        return _format_of_file(export)
    formats = formats_in(tree)
    if len(formats) > 1:
        names = " and ".join(FORMAT_NAMES[name] for name in formats)
        raise DataError(f"{export} holds {names} labels. Choose with --format {'|'.join(formats)}.")
    if formats:
        return formats[0]
    files = label_files(tree)
    for file in files[:: len(files) // 20 + 1]:
        _refuse_other_format(tree.root / file)
    if coco_files(tree, include_malformed=True):
        return "coco"  # Its reader says what is wrong with the file.
    for file in files[:20]:  # The same goes for these.
        for reader in (Cvat, CsvBoxes):
            if stem_and_suffix(file)[1] in reader.suffixes:
                with raising_data_errors(tree.root / file):
                    reader.is_format_of(tree.root, file)
    if files:
        raise DataError(
            f"{export} holds {len(tree.images):,} images, and {format_list(files)}, which are not "
            f"labelled objects in a format that we read. {_READABLE} If a CSV file has boxes "
            "under other titles, name its columns with --columns."
        )
    raise DataError(
        f"{export} holds {len(tree.images):,} images, and no labels. Give the folder that holds "
        "both. For class folders use `init classes`, and for masks `init semantic`."
    )


def _format_of_file(file: Path) -> str:
    suffix = file.suffix.lower()
    if suffix in YAML_SUFFIXES:
        return "yolo"
    for name, reader in READERS.items():
        if issubclass(reader, FilePerSplit) and suffix in reader.suffixes:
            try:
                if reader.is_format_of(file.parent, file.name):
                    return name
            except BadSample as error:
                if suffix != ".json":
                    raise DataError(f"{file}: {error}") from error
    _refuse_other_format(file)
    if suffix != ".json":
        raise DataError(f"{file} does not label a whole dataset. Give the export's folder.")
    return "coco"


def _refuse_other_format(file: Path) -> None:
    with file.open("rb") as stream:
        start = stream.read(2**14)
    for name, pattern in _OTHER_FORMATS.items():
        if re.search(pattern, start) and b'"images"' not in start:
            raise DataError(
                f"{file} has labels in {name} format, which we do not read. {_READABLE}"
            )


def find_splits(
    export: Path, label_format: str | None = None, **options: Any
) -> dict[str, DatasetSource]:
    """Return each split of an export, as a source with these reading ``options``."""
    tree = list_export(export)
    for folder in tree.predicted_datasets:
        warn(
            f"{folder} was labelled by predict, and is not read. Once its labels are corrected, "
            "delete its predictions.json."
        )
    if options.get("columns"):
        check_roles(options["columns"])
        if label_format not in (None, "csv"):
            raise ConfigError(f"--columns is for CSV files, and not for {label_format} labels.")
        label_format = "csv"
    label_format = label_format or detect_format(export)
    whole = DatasetSource(str(export), label_format=label_format, **options)
    if label_format != "coco":
        with raising_data_errors(export):
            names = open_export(whole, IssueLog(export)).split_names()
        return {split: replace(whole, split=split) for split in names}
    splits = {}
    for split, (file, folder) in coco_splits(tree, export).items():
        splits[split] = replace(whole, labels=str(file), images=str(folder))
    return _split_one_file(tree, splits["train"]) if list(splits) == ["train"] else splits


def _split_one_file(tree: Tree, whole: DatasetSource) -> dict[str, DatasetSource]:
    """Return the splits of a single COCO file: by the export's lists, or by its images' folders."""
    lists = {split: file for file, split in split_lists(tree).items() if split != "trainval"}
    splits = {}
    for split, file in lists.items():
        splits[split] = replace(whole, image_list=str(tree.root / file))
    if "train" in lists:
        return splits
    names = image_names(Path(whole.labels))
    if lists:
        find = partial(ImageFinder(names).find, folder="")
        listed = []
        with raising_data_errors(tree.root):
            for file in lists.values():
                listed += read_list(tree.root, file, find)[0]
        return {"train": replace(whole, exclude=listed), **splits} if listed else {"train": whole}
    split_by_folder = {f"{folder}/": split_of(folder) for folder in sorted(map(folder_of, names))}
    found = set(split_by_folder.values())
    if None in found or len(found) < 2:
        return {"train": whole}
    for split in map(str, found):
        other_folders = [folder for folder, other in split_by_folder.items() if other != split]
        splits[split] = replace(whole, exclude=other_folders)
    return splits
