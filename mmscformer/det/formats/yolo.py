"""YOLO: one text file for each image, with a line of fractions for each object."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ...console import with_progress
from ...data.images import find_images, read_header
from ...data.layout import (
    Tree,
    base_of,
    by_split,
    folded,
    folder_of,
    read_text,
    split_of,
    stem_and_suffix,
)
from ...data.validation import BadSample, IssueLog
from . import export_issues
from .records import Records

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "labels.txt", "classes.names", "obj.names", "_darknet.labels")
_LISTS = ("train.txt", "val.txt", "valid.txt", "validation.txt", "test.txt")
_KEYS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
_IMAGE_FOLDER = re.compile(r"(?<![^/])(images|jpegimages)(?![^/])(?!.*/(images|jpegimages)/)")
_MOST_UNNAMED_CLASSES = 10_000
_SLACK = 0.5  # Objects may reach a little beyond their image.


def is_label_file(name: str) -> bool:
    base = folded(base_of(name))
    return base not in (*_NAME_FILES, *_LISTS) and not base.startswith(("readme", "license"))


def label_names(image: str) -> tuple[str, str]:
    """Folded: in the labels folder that mirrors its own, or else beside it."""
    beside = f"{folded(stem_and_suffix(image)[0])}.txt"
    return _IMAGE_FOLDER.sub("labels", beside), beside


def read_yaml(path: Path) -> dict[str, Any]:
    """With every value as text, or a class called `no` would become False."""
    try:
        contents = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise BadSample(
            export_issues.BAD_YAML, f"{path.name}: {' '.join(str(error).split()):.300}"
        ) from error
    if not isinstance(contents, dict) or not {"train", "names"} & set(map(folded, contents)):
        raise BadSample(export_issues.BAD_YAML, path.name)
    return {folded(key): value for key, value in contents.items()}


def data_files(tree: Tree) -> list[str]:
    """The YAML files nearest to the top that are YOLO's, or are named so."""
    found = []
    for name in tree.ending_in(*YAML_SUFFIXES):
        try:
            read_yaml(tree.root / name)
        except BadSample:
            if Path(name).stem.lower() not in ("data", "dataset"):
                continue
        found.append(name)
    least = min((name.count("/") for name in found), default=0)
    return [name for name in found if name.count("/") == least]


class YoloLayout:
    """Images are named from the tree's root, or in full if they lie outside it."""

    def __init__(self, tree: Tree, given: Path, issues: IssueLog) -> None:
        self.tree, self.issues = tree, issues
        files = [given.name] if given.is_file() else data_files(tree)
        if len(files) > 1:
            raise BadSample(export_issues.BAD_YAML, f"give one of {' and '.join(files)} as --data")
        self.home = (tree.root / files[0]).parent if files else tree.root
        self.settings = read_yaml(tree.root / files[0]) if files else {}
        self.missing: dict[str, list[str]] = {}

    @cached_property
    def names(self) -> dict[int, str]:
        listed = self.settings.get("names") or self._names_from_a_file()
        try:
            numbered = listed.items() if isinstance(listed, dict) else enumerate(listed)
            names = dict(sorted((int(number), name) for number, name in numbered))
            if isinstance(listed, str) or not all(isinstance(n, str) for n in names.values()):
                raise ValueError
        except (TypeError, ValueError):
            raise BadSample(export_issues.BAD_YAML, "`names` is not a list of names") from None
        if names and self.settings.get("nc", str(len(names))) != str(len(names)):
            self.issues.add(export_issues.WRONG_COUNT, f"{len(names)} names")
        return names

    def _names_from_a_file(self) -> list[str]:
        files = self.tree.ending_in(".txt", ".names", ".labels")
        files = [name for name in files if folded(base_of(name)) in _NAME_FILES]
        lists = {tuple(self._text(self.tree.root / name).rstrip().splitlines()) for name in files}
        if len(lists) > 1:
            raise BadSample(export_issues.NAMES_DIFFER, " and ".join(files[:5]))
        return list(lists.pop()) if lists else []

    def _text(self, path: Path) -> str:
        try:
            return read_text(path)
        except BadSample as error:
            raise BadSample(error.fault, f"{path.name}, {error.detail}") from error

    @cached_property
    def splits(self) -> dict[str, list[str]]:
        splits = self._declared() if self.settings.get("train") else self._discovered()
        if splits.get("val") and set(splits["val"]) == set(splits.get("train", ())):
            self.issues.add(export_issues.SAME_SPLITS)
            del splits["val"]
        return {split: images for split, images in splits.items() if images}

    def _declared(self) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {}
        for split, keys in _KEYS.items():
            entries: object = next(filter(None, map(self.settings.get, keys)), [])
            for entry in entries if isinstance(entries, list) else [entries]:
                if not isinstance(entry, str):
                    raise BadSample(export_issues.BAD_YAML, f"`{split}` is not a path")
                if entry.lower() in ("null", "none", "~"):
                    continue
                if (path := self._locate(entry, split)) is None:
                    if split == "test":  # Roboflow names one whether or not it is there.
                        continue
                    raise BadSample(export_issues.PATH_LOST, f"{split}: {entry}")
                found = self._listed(path, split) if path.is_file() else self._inside(path)
                splits[split] = list(dict.fromkeys([*splits.get(split, ()), *found]))
        return splits

    def _locate(self, entry: str, split: str) -> Path | None:
        """What lies beside the file comes first: a copy's paths may lead to the original."""
        entry = entry.strip().replace("\\", "/")
        parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
        top = str(self.settings.get("path") or "").replace("\\", "/")
        as_written = [Path(os.path.normpath(self.home / base / entry)) for base in (top, "")]
        nearby = [path for path in as_written if path.is_relative_to(self.home)]
        for start in range(len(parts)):
            if (
                start
                and split_of("/".join(parts[:start]))
                and not split_of("/".join(parts[start:]))
            ):
                break  # What is left would be every split's folder.
            for word in ("", *_KEYS[split]):
                ending = [
                    word if word and split_of(p) == p[:3] == "val" else p for p in parts[start:]
                ]
                nearby += [self.home.joinpath(*ending), self.home.joinpath(base_of(top), *ending)]
        found = next((path for path in [*nearby, *as_written] if os.path.exists(path)), None)  # noqa: PTH110
        if found and found not in as_written:
            self.issues.add(export_issues.PATH_MOVED, f"{split}: {entry} is {self._name(found)}")
        return found

    def _name(self, path: Path) -> str:
        is_inside = path.is_relative_to(self.tree.root)
        return (path.relative_to(self.tree.root) if is_inside else path).as_posix()

    def _inside(self, folder: Path) -> list[str]:
        folder = folder / "images" if (folder / "images").is_dir() else folder
        if not folder.is_relative_to(self.tree.root):
            return [path.as_posix() for path in find_images(folder)]
        prefix = f"{self._name(folder)}/".removeprefix("./")
        return [name for name in self.tree.images if name.startswith(prefix)]

    def _listed(self, file: Path, split: str) -> list[str]:
        """Each line's image: here by the longest ending that fits one, or else where it says."""
        found = []
        for line in filter(None, map(str.strip, self._text(file).splitlines())):
            parts = folded(line.replace("\\", "/")).split("/")
            fitting = self.tree.images_by_name.get(parts[-1], [])
            for length in range(2, len(parts) + 1):
                ending = f"/{'/'.join(parts[-length:])}"
                fitting = [n for n in fitting if folded(f"/{n}").endswith(ending)] or fitting
            said = split_of("/".join(parts[-3:-1]))
            if len(fitting) == 1 and (not said or split_of(folder_of(fitting[0])) in (None, said)):
                found += fitting
            elif os.path.isfile(path := Path(os.path.normpath(file.parent / line))):  # noqa: PTH113
                found.append(self._name(path))
            else:
                self.missing.setdefault(split, []).append(f"{line:.200} in {file.name}")
        return found

    def _discovered(self) -> dict[str, list[str]]:
        texts = self.tree.ending_in(".txt")
        lists = {split_of(base_of(n)): n for n in texts if folded(base_of(n)) in _LISTS}
        if "train" in lists:
            return {str(s): self._listed(self.tree.root / n, str(s)) for s, n in lists.items()}
        labelled = {folded(folder_of(name)) for name in filter(is_label_file, texts)}
        splits = by_split(
            image
            for image in self.tree.images
            if labelled & set(map(folder_of, label_names(image)))
        )
        for name in splits.pop("", ()):
            self.issues.add(export_issues.IN_NO_SPLIT, name)
        return splits


class Row(NamedTuple):
    where: str
    label: int
    values: list[float]


class Yolo:
    def __init__(self, tree: Tree, given: Path, issues: IssueLog) -> None:
        self.tree, self.issues = tree, issues
        self.layout = YoloLayout(tree, given, issues)
        self._files = {folded(name): name for name in filter(is_label_file, tree.ending_in(".txt"))}

    @property
    def splits(self) -> dict[str, list[str]]:
        return self.layout.splits

    def read(self, split: str, classes: Sequence[str] | None, ignore_exif: bool) -> Records:
        images = self.splits[split]
        for example in self.layout.missing.get(split, ()):
            self.issues.add(export_issues.LISTED_BUT_MISSING, example)
        labels = [self._rows_of(each) for each in with_progress(images, "Reading labels")]
        rows = [row for each in labels for row in each or ()]
        names = self.layout.names or dict(enumerate(classes or self._numbered(rows)))
        if is_pose := "kpt_shape" in self.layout.settings or _are_poses(rows):
            self.issues.add(export_issues.POSE)
        records = Records(self.issues, list(names.values()))
        for image, of_image in zip(images, labels, strict=True):
            try:
                size = read_header(self.tree.root / image).size(ignore_exif)
            except BadSample:  # The checks will say so.
                records.add_image(image)
                continue
            records.add_image(image, size)
            if of_image is None:
                records.faulty.add(len(records.images))
            for row in of_image or ():
                try:
                    self._add(records, row, names, size, is_pose)
                except BadSample as error:
                    records.spoil_image(error, row.where)
        self._note_stray_labels(images)
        return records

    def _label_file(self, image: str) -> str | None:
        if not Path(image).is_absolute():
            return next(filter(None, map(self._files.get, label_names(image))), None)
        beside = Path(image).with_suffix(".txt")
        mirrored = Path("/labels/".join(beside.as_posix().rsplit("/images/", 1)))
        return next((path.as_posix() for path in (mirrored, beside) if path.is_file()), None)

    def _rows_of(self, image: str) -> list[Row] | None:
        """None if its file is faulty."""
        if (file := self._label_file(image)) is None:
            self.issues.add(export_issues.NO_LABEL_FILE, image)
            return []
        try:
            rows = list(self._parse(file))
        except BadSample as error:
            self.issues.file(error, file)
            return None
        if not rows:
            self.issues.add(export_issues.EMPTY_FILE, image)
        return rows

    def _parse(self, file: str) -> Iterator[Row]:
        seen = set()
        for number, line in enumerate(read_text(self.tree.root / file).splitlines(), 1):
            if not (words := line.partition("#")[0].split()):
                continue
            try:
                label, *values = numbers = tuple(map(float, words))
                if not (label.is_integer() and len(values) >= 4 and math.isfinite(sum(values))):
                    raise ValueError
            except ValueError:
                raise BadSample(export_issues.BAD_ROW, f"line {number}: {line:.60}") from None
            if numbers in seen:
                self.issues.add(export_issues.REPEATED_ROW, f"{file} line {number}")
            else:
                seen.add(numbers)
                yield Row(f"{file} line {number}", int(label), values)

    def _numbered(self, rows: list[Row]) -> list[str]:
        self.issues.add(export_issues.NO_NAMES)
        last = max((row.label for row in rows if row.label < _MOST_UNNAMED_CLASSES), default=0)
        return [f"class_{label}" for label in range(last + 1)]

    def _add(
        self, records: Records, row: Row, names: dict[int, str], size: Sequence[int], is_pose: bool
    ) -> None:
        values = row.values[:4] if is_pose else row.values
        if row.label not in names:
            raise BadSample(
                export_issues.BEYOND_NAMES, f"class {row.label:.6g}, with {len(names)} names"
            )
        if len(values) % 2:
            raise BadSample(export_issues.BAD_ROW, f"{len(values)} numbers after the class")
        if not -_SLACK <= min(values) <= max(values) <= 1 + _SLACK:
            raise BadSample(export_issues.NOT_FRACTIONS, f"{max(values, key=abs):g}")
        pixels = [value * size[i % 2] for i, value in enumerate(values)]
        if len(pixels) > 4:
            return records.add_object(row.where, names[row.label], segmentation=[pixels])
        x, y, width, height = pixels
        if not (width and height):
            return self.issues.add(export_issues.NO_EXTENT, row.where)
        box = [x - width / 2, y - height / 2, width, height]
        return records.add_object(row.where, names[row.label], bbox=box)

    def _note_stray_labels(self, images: list[str]) -> None:
        folders = {folder_of(file) for file in map(self._label_file, images) if file}
        claimed = {name for image in self.tree.images for name in label_names(image)}
        for key, file in self._files.items():
            if key not in claimed and folder_of(file) in folders:
                self.issues.add(export_issues.STRAY_LABELS, file)


def _are_poses(rows: list[Row]) -> bool:
    """Without a ``kpt_shape``: all rows are as long, and hold a box and then its keypoints."""
    lengths = {len(row.values) for row in rows}
    if len(lengths) != 1 or (extra := lengths.pop() - 4) < 2:
        return False
    if extra % 3 == 0:
        flags = {flag for row in rows for flag in row.values[6::3]}
        if flags <= {0, 1, 2} and (2 in flags or extra % 2 or len(rows) > 2):
            return True
    return extra % 2 == 0 and len(rows) > 2 and all(_holds_its_points(row.values) for row in rows)


def _holds_its_points(values: list[float]) -> bool:
    x, y, width, height = values[:4]
    is_box = 0.49 * width <= min(x, 1 - x) and 0.49 * height <= min(y, 1 - y)
    return is_box and all(
        px == py == 0 or (abs(px - x) <= 0.55 * width and abs(py - y) <= 0.55 * height)
        for px, py in zip(values[4::2], values[5::2], strict=True)
    )
