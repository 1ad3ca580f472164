"""From what a user names, an export or COCO files, to each split's source."""

from pathlib import Path
from typing import Any, NamedTuple

from ..data.findings import Findings, faults_as_errors
from ..data.layout import validation_split
from ..det.formats.coco_layout import coco_splits
from ..det.formats.exports import FORMAT_NAMES, format_of, open_export, tree_of
from ..errors import ConfigError, DataError
from ..files import PathLike
from . import planning


class Files(NamedTuple):
    """Where one split is: the fields of a CocoSource."""

    ann_file: str
    images: str | None
    label_format: str = "coco"
    split: str = "train"


class Splits(NamedTuple):
    train: Files
    val: Files | None  # None: hold a share out.
    notes: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        return f"{FORMAT_NAMES[self.train.label_format]} labels, which are read in place"

    def settings(self) -> tuple[str, list[dict[str, Any]]]:
        """The data root, and each data set's keys that say where it is from there."""
        both = [self.train, self.val or self.train]
        if self.train.label_format == "coco":
            root, below = planning.under_one_root(*(str(p) for each in both for p in each[:2]))
            return root, [
                dict(ann_file=below[i], data_prefix=dict(img=below[i + 1])) for i in (0, 2)
            ]
        export = Path(self.train.ann_file)
        folder, name = (export, ".") if export.is_dir() else (export.parent, export.name)
        shared = dict(ann_file=name, label_format=self.train.label_format)
        return str(folder), [dict(shared, split=each.split) for each in both]


def named_files(
    train_ann: PathLike,
    train_images: PathLike,
    val_ann: PathLike | None,
    val_images: PathLike | None,
) -> Splits:
    if val_images is not None and val_ann is None:
        raise ConfigError("--val-images needs --val-ann.")
    for flag, given in (("--train-ann", train_ann), ("--val-ann", val_ann)):
        path = Path(planning.absolute(given or "-"))
        if path.is_dir() or path.suffix.lower() in (".yaml", ".yml", ".xml"):
            raise ConfigError(
                f"{flag} takes a COCO file, and {given} is none. Give a YOLO, VOC or LabelMe "
                "export as --data, in place of these flags."
            )
    train = Files(planning.absolute(train_ann), planning.absolute(train_images))
    if val_ann is None:
        return Splits(train, None)
    return Splits(train, Files(*map(planning.absolute, (val_ann, val_images or train_images))))


def files_of_export(data: PathLike, label_format: str | None) -> Splits:
    export = Path(planning.absolute(data))
    label_format = label_format or format_of(export)
    if label_format == "coco":
        found = coco_splits(tree_of(export), export)
        files = {split: Files(str(file), str(folder)) for split, (file, folder) in found.items()}
    else:
        with faults_as_errors(export):
            splits = open_export(export, label_format, Findings(export)).splits
        files = {split: Files(str(export), None, label_format, split) for split in splits}
    if "train" not in files:
        others = f", only {' and '.join(files)}" if files else ""
        raise DataError(
            f"{export} has no training pictures with {FORMAT_NAMES[label_format]} labels{others}. "
            "Give the folder that holds the whole export."
        )
    other, notes = validation_split(files)
    return Splits(files["train"], files[other] if other else None, tuple(notes))
