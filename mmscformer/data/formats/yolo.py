"""YOLO: one text file per image, with one line of normalised coordinates per object."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from ...text import format_list, normalize_name
from ..class_lists import ClassEntry, read_class_list
from ..classes import MAX_CLASSES
from ..layout import base_of, fold_name, folder_of, read_text, split_of
from ..pairing import (
    NO_IMAGE,
    ImageFinder,
    Pairs,
    Splits,
    pair_files,
    split_lists,
    stem_of,
)
from ..polygons import joined
from ..predictions import Prediction
from ..tree import Tree, list_folder
from ..validation import BadSample
from . import export_issues
from .export import Export
from .records import Records
from .writing import Writer, shapes_of
from .yolo_layout import DataFile, data_files

_NAME_FILES = ("classes.txt", "labels.txt", "classes.names", "obj.names", "_darknet.labels")
_BASIC_LISTS = ("train.txt", "val.txt", "valid.txt", "validation.txt", "test.txt")
_ROW = re.compile(rb"(?m)^(\xef\xbb\xbf)?[ \t]*\d+([ \t]+[\d.,eE+-]+){4,}\s*(#.*)?$")
_SLACK = 0.5  # Objects may reach a little beyond their image.
# If more of the images than this seem to have lost their label files, the names have changed.
_MAX_UNPAIRED_FRACTION = 0.02


class Row(NamedTuple):
    location: str
    label: int
    values: list[float]


class Yolo(Export):
    title = "YOLO"

    @classmethod
    def is_in(cls, tree: Tree) -> bool:
        texts = tree.ending_in(".txt")
        sample = [tree.root / name for name in texts[:: len(texts) // 200 + 1]]
        return bool(data_files(tree)) or any(map(_has_rows, sample))

    @cached_property
    def data_file(self) -> DataFile | None:
        files = [self.path.name] if self.path.is_file() else data_files(self.tree)
        if len(files) > 1:
            raise BadSample(export_issues.BAD_YAML, f"give one of {' and '.join(files)} as --data")
        return DataFile(self.tree, files[0], self.finder, self.issues) if files else None

    @cached_property
    def _declared(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        is_declared = self.data_file and self.data_file.settings.get("train")
        return self.data_file.splits() if self.data_file and is_declared else ({}, {})

    @cached_property
    def _trees(self) -> dict[str, Tree]:
        """The export, and any dataset outside it that the data file names, by their path prefix."""
        folders = {folder_of(image) for images in self._declared[0].values() for image in images}
        roots = {
            folder.rpartition("/images/")[0] or folder.rstrip("/")
            for folder in (f"{folder}/" for folder in folders if Path(folder).is_absolute())
        }
        return {"": self.tree} | {f"{root}/": list_folder(Path(root)) for root in sorted(roots)}

    @cached_property
    def pairs(self) -> Pairs:
        pairs = Pairs({}, {})
        for prefix, tree in self._trees.items():
            finder = ImageFinder(tree.images) if prefix else self.finder
            label_of, unmatched = pair_files(tree.ending_in(".txt"), finder)
            pairs.label_of.update({prefix + image: prefix + f for image, f in label_of.items()})
            lists = split_lists(tree)
            for file, error in unmatched.items():
                if file not in lists and fold_name(base_of(file)) not in _NAME_FILES:
                    pairs.unmatched[prefix + file] = error
        return pairs

    def labelled_images(self) -> dict[str, str | None]:
        """An image without a label file counts too, as background, if its folder has labels."""
        label_of = self.pairs.label_of
        folders = set(map(folder_of, label_of))
        return {
            image: split_of(folder_of(image)) or split_of(folder_of(label_of.get(image, "")))
            for image in self.tree.images
            if folder_of(image) in folders or not folders
        }

    def is_basic_list(self, file: str) -> bool:
        return fold_name(base_of(file)) in _BASIC_LISTS

    @cached_property
    def splits(self) -> Splits:
        declared, missing = self._declared
        splits = Splits(dict(declared), missing, [], False) if declared else super().splits
        images = splits.images
        if images.get("val") and set(images["val"]) == set(images.get("train", ())):
            self.issues.add(export_issues.SAME_SPLITS)
            del images["val"]
        if declared.get("train"):
            images.update(self._undeclared_splits(declared))
        return splits._replace(
            images={
                s: found for s, found in images.items() if found or missing.get(s) or s == "train"
            }
        )

    def _undeclared_splits(self, declared: dict[str, list[str]]) -> dict[str, list[str]]:
        """Return the labelled val or test folder of the training set, if the data file omits it."""
        taken = {image for images in declared.values() for image in images}
        prefix = max(filter(declared["train"][0].startswith, self._trees), key=len)
        folders = set(map(folder_of, self.pairs.label_of))
        splits: dict[str, list[str]] = {}
        for name in self._trees[prefix].images:
            split, image = split_of(folder_of(name)), prefix + name
            if (
                split
                and split not in declared
                and image not in taken
                and folder_of(image) in folders
            ):
                splits.setdefault(split, []).append(image)
        return splits

    def class_names(self, images: list[str]) -> Sequence[str]:
        self._rows = {image: self._read_rows(image) for image in images}
        rows = [row for image_rows in self._rows.values() for row in image_rows or ()]
        self._is_pose = self._are_poses(rows)
        if self._is_pose:
            self.issues.add(export_issues.POSE)
        self._names = self._declared_names() or dict(
            enumerate(self.source.classes or self._numbered_names(rows))
        )
        self._check_unpaired(images)
        return list(self._names.values())

    def _declared_names(self) -> dict[int, str]:
        """Return the names from data.yaml, or else from classes.txt. Raise if files conflict."""
        names = {self.data_file.file: self.data_file.names()} if self.data_file else {}
        names = {file: listed for file, listed in names.items() if listed}
        used = (image for images in self.splits.images.values() for image in images)
        folders = {folder_of(self.pairs.label_of.get(image, image)) or "." for image in used}
        # Name files count in those folders and above them. Others may belong to another dataset.
        folders |= {parent.as_posix() for folder in folders for parent in Path(folder).parents}
        for prefix, tree in self._trees.items():
            for name in tree.ending_in(".txt", ".names", ".labels"):
                if fold_name(base_of(name)) not in _NAME_FILES:
                    continue
                is_label_file = fold_name(stem_of(name)) in tree.images_by_name
                is_near = (folder_of(prefix + name) or ".") in folders
                if not is_label_file and (is_near or not self._declared[0]):
                    entries = read_class_list(tree.root / name, self.source.classes)
                    names[prefix + name] = _by_label(entries)
        first, longest = max(names.items(), key=lambda item: len(item[1]), default=("", {}))
        for file, listed in names.items():  # labelImg lists only the classes used so far.
            if any(normalize_name(n) != normalize_name(longest.get(i)) for i, n in listed.items()):
                raise BadSample(export_issues.NAMES_DIFFER, f"{first} and {file}")
        return (self.data_file and names.get(self.data_file.file)) or longest

    def _numbered_names(self, rows: list[Row]) -> list[str]:
        self.issues.add(export_issues.NO_NAMES)
        last = max((row.label for row in rows if row.label < MAX_CLASSES), default=0)
        return [f"class_{label}" for label in range(last + 1)]

    def _check_unpaired(self, images: list[str]) -> None:
        """Report label files without an image. Many, beside as many bare images, are an error."""
        label_of, unmatched = self.pairs
        folders = {folder_of(label_of[image]) for image in images if image in label_of}
        strays, ambiguous = [], set()
        for file, error in unmatched.items():
            if folders and folder_of(file) not in folders:
                continue
            if error.issue is not NO_IMAGE:
                self.issues.add_error(error, file)
                ambiguous.add(stem_of(file))
            elif _has_rows(self.tree.root / file):
                strays.append(file)
        unpaired = [image for image in images if image not in label_of]
        self._rows.update((image, None) for image in unpaired if stem_of(image) in ambiguous)
        bare = [image for image in unpaired if stem_of(image) not in ambiguous]
        count = min(len(strays), len(bare))
        if count > max(1, _MAX_UNPAIRED_FRACTION * len(images)) or 0 < count >= len(images) / 2:
            detail = (
                f"{len(strays):,} label files ({format_list(strays)}) and {len(bare):,} images "
                f"({format_list(bare)})"
            )
            self.issues.add(export_issues.NAMES_DO_NOT_MATCH, detail)
            self._rows.update(dict.fromkeys(bare))
            return
        for file in strays:
            self.issues.add(export_issues.STRAY_LABELS, file)
        for image in bare:
            self.issues.add(export_issues.NO_LABEL_FILE, image)

    def note_unlabelled(self, images: list[str]) -> None:
        """Do nothing: images without labels are background, and ``_check_unpaired`` says so."""

    def _read_rows(self, image: str) -> list[Row] | None:
        """Return the rows of an image's label file, or None if that file is faulty."""
        file = self.pairs.label_of.get(image)
        if file is None:
            return []
        try:
            rows = list(self._parse(file))
        except BadSample as error:
            self.issues.add_error(error, file)
            return None
        if not rows:
            self.issues.add(export_issues.EMPTY_FILE, image)
        return rows

    def _parse(self, file: str) -> Iterator[Row]:
        for number, line in enumerate(read_text(self.tree.root / file).splitlines(), 1):
            words = line.partition("#")[0].split()
            if not words:
                continue
            try:
                label, *values = map(float, words)
                if not (label.is_integer() and len(values) >= 4 and math.isfinite(sum(values))):
                    raise ValueError
            except ValueError:
                raise BadSample(export_issues.BAD_ROW, f"line {number}: {line:.60}") from None
            yield Row(f"{file} line {number}", int(label), values)

    def _are_poses(self, rows: list[Row]) -> bool:
        """Return whether each row is a box and its keypoints, rather than a polygon."""
        settings = self.data_file.settings if self.data_file else {}
        if "kpt_shape" in settings or settings.get("task") in ("segment", "obb"):
            return "kpt_shape" in settings
        lengths = {len(row.values) for row in rows}
        extra = lengths.pop() - 4 if len(lengths) == 1 else 0
        if extra < 2 or extra == 4:  # Four corners are an oriented box.
            return False
        if extra % 3 == 0:  # Keypoints may be (x, y, visibility), or else (x, y).
            flags = {flag for row in rows for flag in row.values[6::3]}
            if flags <= {0, 1, 2} and (2 in flags or extra % 2 or len(rows) > 2):
                return True
        if (
            extra % 2 == 0
            and len(rows) > 2
            and all(_box_contains_keypoints(r.values) for r in rows)
        ):
            raise BadSample(export_issues.POSE_OR_POLYGON, rows[0].location)
        return False

    def add_labels(self, records: Records, image: str) -> None:
        size = records.add_image_file(self.tree.root, image, self.source.ignore_exif)
        rows = self._rows.pop(image)
        if rows is None:
            records.faulty_ids.add(len(records.images))
        if rows is None or size is None:
            return
        for row in rows:
            try:
                self._add_object(records, row, size)
            except BadSample as error:
                records.reject_image(error, row.location)

    def _add_object(self, records: Records, row: Row, size: Sequence[int]) -> None:
        values = row.values[:4] if self._is_pose else row.values
        if row.label not in self._names:
            detail = f"class {row.label:.6g}, with {len(self._names)} names"
            raise BadSample(export_issues.CLASS_OUT_OF_RANGE, detail)
        if len(values) % 2:
            raise BadSample(export_issues.BAD_ROW, f"{len(values)} numbers after the class")
        if not -_SLACK <= min(values) <= max(values) <= 1 + _SLACK:
            raise BadSample(export_issues.NOT_FRACTIONS, f"{max(values, key=abs):g}")
        pixels = [value * size[i % 2] for i, value in enumerate(values)]
        name = self._names[row.label]
        if len(pixels) > 4:
            records.add_object(row.location, name, segmentation=[pixels])
        else:
            x, y, width, height = pixels
            records.add_box(row.location, name, [x - width / 2, y - height / 2, width, height])


def _by_label(entries: list[ClassEntry]) -> dict[int, str]:
    """YOLO's labels count from 0, so the numbers of a list that has no 0 are not its labels."""
    by_value = {entry.value: entry.name for entry in entries if entry.value is not None}
    if 0 in by_value:
        return dict(sorted(by_value.items()))
    return dict(enumerate(entry.name for entry in entries))


def _has_rows(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return bool(_ROW.search(file.read(2**14)))
    except OSError:
        return False


def _box_contains_keypoints(values: list[float]) -> bool:
    x, y, width, height = values[:4]
    is_box = 0.49 * width <= min(x, 1 - x) and 0.49 * height <= min(y, 1 - y)
    return is_box and all(
        px == py == 0 or (abs(px - x) <= 0.55 * width and abs(py - y) <= 0.55 * height)
        for px, py in zip(values[4::2], values[5::2], strict=True)
    )


class YoloWriter(Writer):
    image_folder = "images/train"
    outputs = ("images", "labels", "data.yaml", "classes.txt")
    _task = "detect"

    def add_labels(self, image: Path, prediction: Prediction) -> None:
        if prediction.labels is not None:
            self._task = "segment"
        lines = []
        for shape in shapes_of(prediction):
            start, end = np.reshape(shape.corners, (2, 2))
            points = (
                joined(shape.rings) if shape.rings else np.array([(start + end) / 2, end - start])
            )
            fractions = (points / (prediction.width, prediction.height)).ravel()
            lines.append(f"{shape.label} {' '.join(f'{value:.6f}' for value in fractions)}\n")
        self.write(f"labels/train/{image.stem}.txt", "".join(lines))

    def finish(self) -> None:
        # Ultralytics requires `val`. Where it equals `train`, init holds images out.
        folders = dict(train=self.image_folder, val=self.image_folder)
        settings = dict(folders, task=self._task, names=dict(enumerate(self.classes)))
        self.write("data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))
        self.write("classes.txt", "".join(f"{name}\n" for name in self.classes))
