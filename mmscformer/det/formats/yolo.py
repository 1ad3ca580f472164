"""YOLO: one text file per image, with one line of normalised coordinates per object."""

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
    fold_name,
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
_SPLIT_LISTS = ("train.txt", "val.txt", "valid.txt", "validation.txt", "test.txt")
_SPLIT_KEYS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
# Matches the last folder in a path that is called images or jpegimages.
_IMAGE_FOLDER = re.compile(r"(?<![^/])(images|jpegimages)(?![^/])(?!.*/(images|jpegimages)/)")
_MAX_UNNAMED_CLASSES = 10_000
_SLACK = 0.5  # Objects may reach a little beyond their image.


def is_label_file(name: str) -> bool:
    base = fold_name(base_of(name))
    return base not in (*_NAME_FILES, *_SPLIT_LISTS) and not base.startswith(("readme", "license"))


def label_names(image: str) -> tuple[str, str]:
    """Return an image's possible label files, case-folded: under labels/, then beside it."""
    beside = f"{fold_name(stem_and_suffix(image)[0])}.txt"
    return _IMAGE_FOLDER.sub("labels", beside), beside


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a data file with all values as strings, so that a class called `no` is not False."""
    try:
        contents = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise BadSample(
            export_issues.BAD_YAML, f"{path.name}: {' '.join(str(error).split()):.300}"
        ) from error
    if not isinstance(contents, dict) or not {"train", "names"} & set(map(fold_name, contents)):
        raise BadSample(export_issues.BAD_YAML, path.name)
    return {fold_name(key): value for key, value in contents.items()}


def data_files(tree: Tree) -> list[str]:
    """Return the topmost YAML files that are YOLO data files, or are named like one."""
    found = []
    for name in tree.ending_in(*YAML_SUFFIXES):
        try:
            read_yaml(tree.root / name)
        except BadSample:
            if Path(name).stem.lower() not in ("data", "dataset"):
                continue
        found.append(name)
    min_depth = min((name.count("/") for name in found), default=0)
    return [name for name in found if name.count("/") == min_depth]


class YoloLayout:
    """Finds a YOLO export's class names and the images of its splits.

    Image paths are relative to the tree's root, or absolute if they lie outside it.
    """

    def __init__(self, tree: Tree, export: Path, issues: IssueLog) -> None:
        self.tree, self.issues = tree, issues
        files = [export.name] if export.is_file() else data_files(tree)
        if len(files) > 1:
            raise BadSample(export_issues.BAD_YAML, f"give one of {' and '.join(files)} as --data")
        self.yaml_dir = (tree.root / files[0]).parent if files else tree.root
        self.settings = read_yaml(tree.root / files[0]) if files else {}
        self.missing: dict[str, list[str]] = {}

    @cached_property
    def names(self) -> dict[int, str]:
        listed = self.settings.get("names") or self._names_from_text_file()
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

    def _names_from_text_file(self) -> list[str]:
        files = self.tree.ending_in(".txt", ".names", ".labels")
        files = [name for name in files if fold_name(base_of(name)) in _NAME_FILES]
        lists = {
            tuple(self._read_text(self.tree.root / name).rstrip().splitlines()) for name in files
        }
        if len(lists) > 1:
            raise BadSample(export_issues.NAMES_DIFFER, " and ".join(files[:5]))
        return list(lists.pop()) if lists else []

    def _read_text(self, path: Path) -> str:
        try:
            return read_text(path)
        except BadSample as error:
            raise BadSample(error.issue, f"{path.name}, {error.detail}") from error

    @cached_property
    def splits(self) -> dict[str, list[str]]:
        splits = (
            self._splits_from_yaml() if self.settings.get("train") else self._splits_from_files()
        )
        if splits.get("val") and set(splits["val"]) == set(splits.get("train", ())):
            self.issues.add(export_issues.SAME_SPLITS)
            del splits["val"]
        return {split: images for split, images in splits.items() if images}

    def _splits_from_yaml(self) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {}
        for split, keys in _SPLIT_KEYS.items():
            entries: object = next(filter(None, map(self.settings.get, keys)), [])
            for entry in entries if isinstance(entries, list) else [entries]:
                if not isinstance(entry, str):
                    raise BadSample(export_issues.BAD_YAML, f"`{split}` is not a path")
                if entry.lower() in ("null", "none", "~"):
                    continue
                path = self._locate(entry, split)
                if path is None:
                    if split == "test":  # Roboflow lists a test split even if there is none.
                        continue
                    raise BadSample(export_issues.PATH_MISSING, f"{split}: {entry}")
                found = (
                    self._images_in_list(path, split)
                    if path.is_file()
                    else self._images_in_folder(path)
                )
                splits[split] = list(dict.fromkeys([*splits.get(split, ()), *found]))
        return splits

    def _locate(self, entry: str, split: str) -> Path | None:
        """Return the file or folder that a split's entry in the YAML file means, or None.

        Paths beside the YAML file come first, as a copied export may still point to the original.
        """
        entry = entry.strip().replace("\\", "/")
        parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
        yaml_root = str(self.settings.get("path") or "").replace("\\", "/")
        as_written = [
            Path(os.path.normpath(self.yaml_dir / base / entry)) for base in (yaml_root, "")
        ]
        nearby = [path for path in as_written if path.is_relative_to(self.yaml_dir)]
        for start in range(len(parts)):
            # Try ever shorter endings of the path, but never cut off the part that names the split.
            if split_of("/".join(parts[:start])) and not split_of("/".join(parts[start:])):
                break
            for alias in ("", *_SPLIT_KEYS[split]):  # val, valid and validation are all the same.
                ending = [
                    alias if alias and split_of(part) == part[:3] == "val" else part
                    for part in parts[start:]
                ]
                nearby.append(self.yaml_dir.joinpath(*ending))
                nearby.append(self.yaml_dir.joinpath(base_of(yaml_root), *ending))
        found = next((path for path in [*nearby, *as_written] if os.path.exists(path)), None)  # noqa: PTH110
        if found and found not in as_written:
            self.issues.add(
                export_issues.PATH_MOVED, f"{split}: {entry} is {self._relative_name(found)}"
            )
        return found

    def _relative_name(self, path: Path) -> str:
        is_inside = path.is_relative_to(self.tree.root)
        return (path.relative_to(self.tree.root) if is_inside else path).as_posix()

    def _images_in_folder(self, folder: Path) -> list[str]:
        folder = folder / "images" if (folder / "images").is_dir() else folder
        if not folder.is_relative_to(self.tree.root):
            return [path.as_posix() for path in find_images(folder)]
        prefix = f"{self._relative_name(folder)}/".removeprefix("./")
        return [name for name in self.tree.images if name.startswith(prefix)]

    def _images_in_list(self, file: Path, split: str) -> list[str]:
        """Return the images that a list file names.

        A line is matched within the export by its longest ending, or else taken as written.
        """
        found = []
        for line in filter(None, map(str.strip, self._read_text(file).splitlines())):
            parts = fold_name(line.replace("\\", "/")).split("/")
            matches = self.tree.images_by_name.get(parts[-1], [])
            for length in range(2, len(parts) + 1):
                ending = f"/{'/'.join(parts[-length:])}"
                matches = [n for n in matches if fold_name(f"/{n}").endswith(ending)] or matches
            stated_split = split_of("/".join(parts[-3:-1]))
            if len(matches) == 1 and (
                not stated_split or split_of(folder_of(matches[0])) in (None, stated_split)
            ):
                found += matches
                continue
            path = Path(os.path.normpath(file.parent / line))
            if os.path.isfile(path):  # noqa: PTH113
                found.append(self._relative_name(path))
            else:
                self.missing.setdefault(split, []).append(f"{line:.200} in {file.name}")
        return found

    def _splits_from_files(self) -> dict[str, list[str]]:
        texts = self.tree.ending_in(".txt")
        lists = {
            str(split_of(base_of(name))): self.tree.root / name
            for name in texts
            if fold_name(base_of(name)) in _SPLIT_LISTS
        }
        if "train" in lists:
            return {split: self._images_in_list(path, split) for split, path in lists.items()}
        labelled = {fold_name(folder_of(name)) for name in filter(is_label_file, texts)}
        splits = by_split(
            image
            for image in self.tree.images
            if labelled & set(map(folder_of, label_names(image)))
        )
        for name in splits.pop("", ()):
            self.issues.add(export_issues.IN_NO_SPLIT, name)
        return splits


class Row(NamedTuple):
    location: str
    label: int
    values: list[float]


class Yolo:
    def __init__(self, tree: Tree, export: Path, issues: IssueLog) -> None:
        self.tree, self.issues = tree, issues
        self.layout = YoloLayout(tree, export, issues)
        self._files = {
            fold_name(name): name for name in filter(is_label_file, tree.ending_in(".txt"))
        }

    @property
    def splits(self) -> dict[str, list[str]]:
        return self.layout.splits

    def read(self, split: str, classes: Sequence[str] | None, ignore_exif: bool) -> Records:
        images = self.splits[split]
        for example in self.layout.missing.get(split, ()):
            self.issues.add(export_issues.LISTED_BUT_MISSING, example)
        labels = [self._read_rows(image) for image in with_progress(images, "Reading labels")]
        rows = [row for image_rows in labels for row in image_rows or ()]
        names = self.layout.names or dict(enumerate(classes or self._numbered_names(rows)))
        is_pose = "kpt_shape" in self.layout.settings or _are_poses(rows)
        if is_pose:
            self.issues.add(export_issues.POSE)
        records = Records(self.issues, list(names.values()))
        for image, image_rows in zip(images, labels, strict=True):
            try:
                size = read_header(self.tree.root / image).size(ignore_exif)
            except BadSample:  # read_images reports the unreadable image later.
                records.add_image(image)
                continue
            records.add_image(image, size)
            if image_rows is None:
                records.faulty_ids.add(len(records.images))
            for row in image_rows or ():
                try:
                    self._add_object(records, row, names, size, is_pose)
                except BadSample as error:
                    records.reject_image(error, row.location)
        self._note_stray_labels(images)
        return records

    def _label_file(self, image: str) -> str | None:
        if not Path(image).is_absolute():
            return next(filter(None, map(self._files.get, label_names(image))), None)
        beside = Path(image).with_suffix(".txt")
        mirrored = Path("/labels/".join(beside.as_posix().rsplit("/images/", 1)))
        return next((path.as_posix() for path in (mirrored, beside) if path.is_file()), None)

    def _read_rows(self, image: str) -> list[Row] | None:
        """Return the rows of an image's label file, or None if that file is faulty."""
        file = self._label_file(image)
        if file is None:
            self.issues.add(export_issues.NO_LABEL_FILE, image)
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
        seen = set()
        for number, line in enumerate(read_text(self.tree.root / file).splitlines(), 1):
            words = line.partition("#")[0].split()
            if not words:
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

    def _numbered_names(self, rows: list[Row]) -> list[str]:
        self.issues.add(export_issues.NO_NAMES)
        last = max((row.label for row in rows if row.label < _MAX_UNNAMED_CLASSES), default=0)
        return [f"class_{label}" for label in range(last + 1)]

    def _add_object(
        self, records: Records, row: Row, names: dict[int, str], size: Sequence[int], is_pose: bool
    ) -> None:
        values = row.values[:4] if is_pose else row.values
        if row.label not in names:
            raise BadSample(
                export_issues.CLASS_OUT_OF_RANGE, f"class {row.label:.6g}, with {len(names)} names"
            )
        if len(values) % 2:
            raise BadSample(export_issues.BAD_ROW, f"{len(values)} numbers after the class")
        if not -_SLACK <= min(values) <= max(values) <= 1 + _SLACK:
            raise BadSample(export_issues.NOT_FRACTIONS, f"{max(values, key=abs):g}")
        pixels = [value * size[i % 2] for i, value in enumerate(values)]
        if len(pixels) > 4:
            records.add_object(row.location, names[row.label], segmentation=[pixels])
            return
        x, y, width, height = pixels
        if width and height:
            box = [x - width / 2, y - height / 2, width, height]
            records.add_object(row.location, names[row.label], bbox=box)
        else:
            self.issues.add(export_issues.EMPTY_BOX, row.location)

    def _note_stray_labels(self, images: list[str]) -> None:
        folders = {folder_of(file) for file in map(self._label_file, images) if file}
        claimed = {name for image in self.tree.images for name in label_names(image)}
        for key, file in self._files.items():
            if key not in claimed and folder_of(file) in folders:
                self.issues.add(export_issues.STRAY_LABELS, file)


def _are_poses(rows: list[Row]) -> bool:
    """Guess whether the rows are poses: all equally long, with a box and then its keypoints."""
    lengths = {len(row.values) for row in rows}
    if len(lengths) != 1:
        return False
    extra = lengths.pop() - 4
    if extra < 2:
        return False
    if extra % 3 == 0:  # Keypoints may be (x, y, visibility), or else (x, y).
        flags = {flag for row in rows for flag in row.values[6::3]}
        if flags <= {0, 1, 2} and (2 in flags or extra % 2 or len(rows) > 2):
            return True
    return (
        extra % 2 == 0
        and len(rows) > 2
        and all(_box_contains_keypoints(row.values) for row in rows)
    )


def _box_contains_keypoints(values: list[float]) -> bool:
    x, y, width, height = values[:4]
    is_box = 0.49 * width <= min(x, 1 - x) and 0.49 * height <= min(y, 1 - y)
    return is_box and all(
        px == py == 0 or (abs(px - x) <= 0.55 * width and abs(py - y) <= 0.55 * height)
        for px, py in zip(values[4::2], values[5::2], strict=True)
    )
