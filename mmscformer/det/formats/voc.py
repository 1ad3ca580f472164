"""Pascal VOC: one XML file per image."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ...console import with_progress
from ...data.layout import Tree, base_of, by_split, fold_name, folder_of, read_text, stem_and_suffix
from ...data.validation import BadSample, IssueLog
from . import export_issues
from .pairing import ImageFinder, note_unlabelled
from .records import Records

_SPLIT_LIST = re.compile(r"(.*/|)imagesets/(?:main/)?(train|trainval|val|valid|test)\.txt")


def parse(path: Path) -> Element:
    try:
        return ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise BadSample(export_issues.BAD_XML, str(error)) from error


class Voc:
    def __init__(self, tree: Tree, export: Path, issues: IssueLog) -> None:
        self.tree, self.issues = tree, issues
        self.files = tree.ending_in(".xml")
        self._missing: dict[str, list[str]] = {}

    @cached_property
    def splits(self) -> dict[str, list[str]]:
        lists = self._read_split_lists()
        if "train" not in lists and "trainval" in lists:
            val_files = set(lists.get("val", ()))
            lists["train"] = [name for name in lists["trainval"] if name not in val_files]
        splits = lists if lists.get("train") else by_split(self.files)
        splits = {key: splits[key] for key in ("train", "val", "test") if splits.get(key)}
        assigned = {name for names in splits.values() for name in names}
        for name in self.files:
            if name not in assigned:
                self.issues.add(export_issues.IN_NO_SPLIT, name)
        return splits

    def _read_split_lists(self) -> dict[str, list[str]]:
        """Return each split's XML files. ImageSets/ refers to the Annotations/ beside it."""
        by_name: dict[tuple[str, str], str] = {}
        for file in self.files:
            stem = fold_name(stem_and_suffix(file)[0])
            parent, has_folder, name = f"/{stem}".rpartition("/annotations/")
            if has_folder:
                by_name[f"{parent}/"[1:], name] = file
            else:
                by_name["", base_of(stem)] = file
        lists: dict[str, list[str]] = {}
        for text_file in self.tree.ending_in(".txt"):
            match = _SPLIT_LIST.fullmatch(fold_name(text_file))
            if not match:
                continue
            split = match[2].replace("valid", "val")
            try:
                lines = read_text(self.tree.root / text_file).splitlines()
            except BadSample as error:
                raise BadSample(error.issue, f"{text_file}, {error.detail}") from error
            for line in dict.fromkeys(filter(None, map(str.strip, lines))):
                name = fold_name(line.replace("\\", "/"))
                spellings = (name, stem_and_suffix(name)[0], Path(name).stem)
                keys = [(parent, spelling) for parent in (match[1], "") for spelling in spellings]
                files = [by_name[key] for key in keys if key in by_name]
                if files:
                    lists.setdefault(split, []).append(files[0])
                else:
                    self._missing.setdefault(split, []).append(f"{line} in {text_file}")
        return lists

    def read(self, split: str, classes: Sequence[str] | None, ignore_exif: bool) -> Records:
        records = Records(self.issues)
        finder = ImageFinder(self.tree)
        files = self.splits[split]
        for example in self._missing.get(split, ()):
            self.issues.add(export_issues.LISTED_BUT_MISSING, example)
        for file in with_progress(files, "Reading labels"):
            try:
                root = parse(self.tree.root / file)
                if root.tag == "annotations":
                    raise BadSample(export_issues.CVAT_XML, f"<{root.tag}>")
                if root.tag != "annotation":
                    raise BadSample(export_issues.BAD_XML, f"<{root.tag}>")
                image = finder.find(file, root.findtext("filename"))
            except BadSample as error:
                self.issues.add_error(error, file)
                continue
            records.add_image(image, (root.findtext("size/width"), root.findtext("size/height")))
            is_one_based = bool(re.match(r"The VOC\d{4} ", root.findtext("source/database") or ""))
            self.issues.add(export_issues.ONE_BASED if is_one_based else export_issues.ZERO_BASED)
            for number, element in enumerate(root.findall("object"), 1):
                try:
                    self._add_object(records, f"{file} object {number}", element, is_one_based)
                except BadSample as error:
                    records.reject_image(error, f"{file} object {number}")
        used = (record["file_name"] for record in records.images)
        note_unlabelled(self.tree, used, self.files, self.issues)
        return records

    def _add_object(
        self, records: Records, location: str, element: Element, is_one_based: bool
    ) -> None:
        name = (element.findtext("name") or "").strip()
        if not name:
            raise BadSample(export_issues.BAD_OBJECT, "no name")
        x1, y1, x2, y2 = (_number(element, f"bndbox/{k}") for k in ("xmin", "ymin", "xmax", "ymax"))
        if is_one_based:
            x1, y1 = x1 - 1, y1 - 1
        if x1 == x2 or y1 == y2:
            self.issues.add(export_issues.EMPTY_BOX, location)
            return
        is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
        if is_difficult:
            self.issues.add(export_issues.DIFFICULT, location)
        # Roboflow writes masks as <polygon> with the children x1, y1, x2, y2 and so on.
        corners = range(1, len(element.findall("polygon/*")) // 2 + 1)
        try:
            ring = [_number(element, f"polygon/{axis}{i}") for i in corners for axis in "xy"]
        except BadSample:
            ring = []
        box = [x1, y1, x2 - x1, y2 - y1]
        mask = [ring] if ring else None
        records.add_object(location, name, bbox=box, segmentation=mask, iscrowd=is_difficult)


def _number(element: Element, path: str) -> float:
    text = element.findtext(path)
    try:
        value = float(text or "")
        if math.isfinite(value):
            return value
    except ValueError:
        pass
    raise BadSample(
        export_issues.BAD_OBJECT, f"{folder_of(path)}'s {Path(path).name} is {text!r:.30}"
    )
